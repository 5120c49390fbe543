"""The commands that look, and `clean`."""

import errno
import json
import re
import signal
from html.parser import HTMLParser

import pytest

from enginebuild.cli import failures, summary
from enginebuild.commands import doctor
from enginebuild.commands.make import Outcome
from enginebuild.commands.report import colours
from enginebuild.common import precisions
from enginebuild.common.gpu import Gpu
from enginebuild.core.report import Report
from enginebuild.core.step import Name
from enginebuild.core.toolchain import Python
from tests.models import ADA, hooked, linear, onnx_model
from tests.project import linux_only, wait_until

HOSTILE = '<script>alert(1)</script> ``` | \x1b[2J "'


@pytest.fixture(scope="module")
def built(shared):
    shared.write("m.onnx", linear())
    shared.write("hook.py", f"def edit(graph):\n    raise ValueError({HOSTILE!r})")
    models = {"good": onnx_model(precisions=["fp32", "fp16"]), "bad": onnx_model(graph={"surgery": "hook.py:edit"})}
    shared.spec(models, targets={"ada": ADA})
    shared.first = shared.run("make", "-k", code=1)
    return shared


def test_status(built):
    def states():
        return {each["path"]: each["status"] for each in built.run("status", "--json").json["artifacts"]}

    assert states()["build/good/good.fp16.ada.engine"] == "fresh"
    assert states()["build/bad/bad.fp32.ada.engine"] == "failed"
    with built.edited("m.onnx", linear(1)):
        assert re.search(r"good.fp16.ada.engine +stale .* m.onnx changed", built.run("status").out)


def test_explain_leads_with_the_cause(built):
    assert built.run("explain", "good").out.startswith("nothing to do")
    with built.edited("m.onnx", linear(1)):
        lines = built.run("explain", "good:fp16").out.splitlines()
    assert lines[:2] == ["m.onnx changed", "  -> prepare:good"]
    assert "  -> engine:good:fp16:ada" in lines


def test_graph(built):
    mermaid, dot = built.run("graph").out, built.run("graph", "--format", "dot").out
    assert mermaid.startswith("flowchart LR")
    assert '["prepare:bad"]:::failed' in mermaid
    assert '"check:good:fp16" -> "engine:good:fp16:ada";' in dot
    assert mermaid.count("-->") == dot.count("->")


def test_log(built):
    assert "alert(1)" in built.run("log").out
    assert "[TensorRT" in built.run("log", "engine:good:fp16").out
    assert "prepare:good" in built.run("log", "export", code=2).err


def test_what_a_model_says_stays_text(built):
    assert "\x1b" not in built.first.text + built.run("status").out + built.run("log").out
    built.run("report")
    tags, words = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), words.append
    parser.feed((built / "build/report.html").read_text())
    assert "svg" in tags
    assert not tags & {"script", "link", "img"}
    assert any("<script>alert(1)</script>" in each for each in words)
    assert "good:fp16:ada" in words
    markdown = built.run("report", "--markdown").out
    tables = [block.splitlines() for block in markdown.split("\n\n") if block.startswith("|")]
    assert [{len(re.split(r"(?<!\\)\|", line)) for line in table} for table in tables] == [{8}, {6}]
    assert "\n````text\n" in markdown


def test_the_report_shows_artifacts_that_left_the_spec(built, tmp_path):
    project = built.clone(tmp_path / "clone")
    project.make("good")
    project.spec({"other": onnx_model()}, targets={"ada": ADA})
    page = project.run("report", "-o", "-").out
    assert "it has left the spec" in page
    assert f'fill="{colours.of_precision("fp16")}"><title>good:fp16:ada<' in page


def test_a_new_precision_has_a_colour_of_its_own(monkeypatch):
    monkeypatch.setitem(precisions.PRECISIONS, "fp6", precisions.Precision("fp6", 0.2, "fp16"))
    names = [*precisions.PRECISIONS, "not in the table"]
    assert len({colours.of_precision(name) for name in names}) == len(names)


def test_a_report_replaces_no_file_of_the_users(built, tmp_path):
    project = built.clone(tmp_path / "clone")
    project.write("build/report.html", "<!doctype html>\n<p>mine</p>\n</html>\n")
    project.write("notes.md", "mine")
    for file, flags in {
        "build/report.html": [],
        "notes.md": ["-o", "new/../notes.md"],
        "engines.yaml": ["-o", "engines.yaml"],
    }.items():
        before = project.digest(file)
        assert file in project.run("report", *flags, code=1).err
        assert project.digest(file) == before


def test_a_report_replaces_no_input_even_an_empty_one_or_its_own(built, tmp_path):
    project = built.clone(tmp_path / "clone")
    project.write("empty.txt", "")
    project.write("old.md", "")
    project.run("report", "-o", "old.md")
    (project / "link.md").symlink_to("old.md")
    project.spec({"good": onnx_model(deps=["empty.txt", "old.md"])}, targets={"ada": ADA})
    for file in ("empty.txt", "link.md"):
        before = project.digest(file)
        assert "one of its inputs" in project.run("report", "-o", file, code=1).err
        assert project.digest(file) == before


def test_an_earlier_page_is_replaced_unless_it_was_edited(built, tmp_path):
    page = tmp_path / "page.html"
    first = built.run("report", "good:fp16", "-o", "-").out  # so the cache does not know it
    doctype, _checksum, *rest = first.splitlines(keepends=True)
    as_the_last_release_wrote_it = doctype + "".join(rest)
    for earlier in (first, as_the_last_release_wrote_it):
        page.write_text(earlier)
        built.run("report", "-o", page)
        assert "prepare:bad" in page.read_text()
    page.write_text(first.replace("<h1>", "<h1>Our "))
    assert "has been edited" in built.run("report", "-o", page, code=1).err


@linux_only
@pytest.mark.plain
def test_a_report_goes_to_a_device(built, tmp_path):
    summary_file = tmp_path / "summary.md"
    summary_file.write_text("earlier\n")
    with summary_file.open("a") as stdout:
        built.start("report", "--markdown", "-o", "/dev/stdout", stdout=stdout).communicate()
    assert summary_file.read_text().startswith("earlier\n## project/engines.yaml\n")
    full = built.run("report", "-o", "/dev/full", code=1).err
    assert full == "enginebuild: No space left on device: /dev/full. Free some space\n"


@pytest.mark.parametrize(
    ("file", "target", "is_blamed"),
    [
        ("cache/blobs/a", None, True),
        ("cache-2/a", None, False),
        ("cache/blobs/a", "build/a", False),
        (None, None, False),
    ],
)
def test_the_cache_is_blamed_only_for_its_own_full_disk(monkeypatch, tmp_path, file, target, is_blamed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINEBUILD_CACHE_DIR", "cache")
    message = failures.describe(OSError(errno.ENOSPC, "No space left on device", file, None, target))
    assert "Free some space" in message
    assert ("cache gc" in message) == is_blamed


@pytest.mark.parametrize("status", ["fresh", "stale", "built", "failed"])
def test_make_always_prints_its_notes(status):
    outcome = Outcome([Report(Name("prepare", "m"), status)], [], notes=["a note"])
    assert "a note" in summary.dry_run(outcome).splitlines()
    assert "a note" in summary.build(outcome, {}, 1.0).splitlines()


@linux_only
@pytest.mark.plain
def test_an_interrupted_make_lists_its_steps(project, tmp_path):
    started = tmp_path / "started"
    hooked(project, [f"os.mkdir({str(started)!r})", "time.sleep(1000)"])
    process = project.start("make", "--json")
    wait_until(started.exists)
    process.send_signal(signal.SIGINT)
    document = json.loads(process.communicate()[0])
    assert (process.returncode, document["ok"], document["error"]) == (130, False, "interrupted")
    statuses = {step["id"]: step["status"] for step in document["steps"]}
    assert statuses["prepare:m"] == statuses["engine:m:fp32:ada"] == "skipped"


def test_validate(built):
    assert built.run("validate").out == "engines.yaml is valid: 2 models, 3 engines\n"
    with built.edited("m.onnx", None), built.edited("other.yaml", "modles: {}"):
        assert "m.onnx is not here" in built.run("validate").err
        assert "other.yaml:1: modles: unknown key" in built.run("validate", "engines.yaml", "other.yaml", code=2).err


def test_clean_removes_only_ours_and_make_restores_it(built, tmp_path):
    project = built.clone(tmp_path / "clone")
    project.make("good")
    project.run("clean", "good:fp16")
    assert {entry["precision"] for entry in project.manifest.values()} == {"fp32"}
    project.write("build/good/mine.txt", "")
    project.run("clean")
    assert [path.name for path in (project / "build").rglob("*")] == ["good", "mine.txt"]
    assert not project.make("good").built


@pytest.mark.plain
def test_doctor(built):
    found = built.run("doctor", "--json", code=None).json
    assert found["targets"]["ada"]["build"]
    assert found["cache"]["size"] > 0
    assert "tensorrt-rtx" in found["versions"]


@pytest.mark.parametrize(("cache", "is_on_nfs"), [("my home/cache", True), ("my home/ssd/cache", False), ("c", False)])
def test_doctor_warns_of_a_cache_on_nfs(monkeypatch, tmp_path, cache, is_on_nfs):
    """The table of mounts is a fake."""
    mounts = tmp_path / "mounts"
    home = rf"{tmp_path}/my\040home"
    lines = ["/dev/a / ext4", f"auto {home} autofs", f"filer:/home {home} nfs4", f"/dev/b {home}/ssd xfs"]
    mounts.write_text("".join(f"{line} rw 0 0\n" for line in lines))
    monkeypatch.setattr(doctor, "MOUNT_TABLE", mounts)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINEBUILD_CACHE_DIR", cache)
    assert any("is on NFS" in problem for problem in doctor.examine(None)["problems"]) == is_on_nfs


@pytest.mark.parametrize(
    ("packages", "sm", "cuda", "expected"),
    [
        ("onnxruntime onnxruntime-gpu", 89, "13.0", "overwrite each other"),
        ("tensorrt tensorrt-cu13-libs", 89, "12.4", "install driver 580"),
        ("tensorrt", 61, "13.0", "needs sm75"),
        ("tensorrt-rtx", 90, "13.0", "does not list"),
    ],
)
def test_doctor_knows_bad_combinations(packages, sm, cuda, expected):
    """On a fake machine."""
    python = Python("python", "3.12", "linux-x86_64", [])
    python.packages = dict.fromkeys([*packages.split(), "cuda-bindings"], ("1", ""))
    (problem,) = doctor.installation_problems(python, [Gpu("GPU-0", "Card", sm, 1, 1, "550.54", cuda)])
    assert expected in problem
