"""The manual is true: its specs are valid, its commands run, and its reference is the schema's."""

import argparse
import glob
import importlib
import os
import re
import shlex
import shutil
import subprocess

import pytest
import yaml

from enginebuild import spec
from enginebuild.cli import dispatch
from enginebuild.cli.schema import json_schema
from tests.project import REPO, Project

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]
MARK = "<!-- Written from the schema by `UPDATE_DOCS=1 pytest tests/test_docs.py`. -->\n"
SECTIONS = {
    "A model": "Model",
    "A target": "Target",
    "`torch`": "Torch",
    "`huggingface`": "_Hub",
    "`timm`": "_Timm",
    "A file by URL": "_File",
    "`call`": "Call",
    "`export`": "Export",
    "An input": "_Input",
    "`graph`": "GraphEdits",
    "`detect`": "Detect",
    "`convert`": "Convert",
    "`samples` and `calibration`": "_Data",
    "`preprocess`": "_Preprocess",
    "`preprocess.image`": "_Image",
    "`options`": "Options",
    "`tune`": "Tune",
    "`budget`": "Budget",
    "`triton`": "_Triton",
}
ACTIONLINT = shutil.which("actionlint", path=os.pathsep.join([str(REPO / ".tools/conda/bin"), os.environ["PATH"]]))


def blocks(language, pages=PAGES):
    found = ((page, re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)) for page in pages)
    return [pytest.param(block, id=f"{page.stem}-{i}") for page, each in found for i, block in enumerate(each)]


def commands(block):
    return [shlex.split(line, comments=True)[1:] for line in re.findall(r"^(?:\$ )?(enginebuild .*)", block, re.M)]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    return Project(REPO / "examples", folder / "cache").clone(folder / "project")


@pytest.mark.parametrize("block", blocks("yaml"))
def test_specs_are_valid(block, tmp_path):
    document = yaml.safe_load(block)
    if "apiVersion" in document:  # for Kubernetes
        pod = document["spec"]["template"]["spec"]
        mounted = {mount["name"] for container in pod["containers"] for mount in container["volumeMounts"]}
        assert mounted == {volume["name"] for volume in pod["volumes"] if "reference" in volume["image"]}
        return
    if "jobs" in document:
        if not ACTIONLINT:
            pytest.skip("needs actionlint, which .ci/run installs")
        labels = tmp_path / "actionlint.yaml"
        labels.write_text("self-hosted-runner: {labels: [ada, h100]}")
        done = subprocess.run([ACTIONLINT, "-config-file", labels, "-"], input=block, text=True, capture_output=True)
        assert done.returncode == 0, done.stdout
        return
    if "models" not in document:  # a part of one
        top = {key: document.pop(key) for key in ("targets", "defaults") if key in document}
        block = yaml.safe_dump({**top, "models": {"m": {"onnx": "m.onnx", "precisions": "fp16", **document}}})
    (tmp_path / "engines.yaml").write_text(block, "utf-8")
    assert spec.load(tmp_path / "engines.yaml").models


@pytest.mark.plain
def test_the_example_builds(example):
    assert len([name for name in example.make().built if name.startswith("engine:")]) == 6
    assert example.manifest["digits/digits.fp16.default.engine"]["check"]["inputs"] == "real"
    example.write("readme.yaml", blocks("yaml", PAGES[:1])[0].values[0])
    assert "engine:digits:fp16:default" in example.make("-f", "readme.yaml", "--no-check").built


@pytest.mark.parametrize("block", blocks("sh", [REPO / "docs/commands.md", REPO / "docs/deployment.md"]))
def test_walkthroughs_run(block, example, tmp_path):
    project = example.clone(tmp_path / "project")
    assert commands(block)
    for words in commands(block):
        project.run(*words)


def test_the_python_walkthrough_runs(example):
    (block,) = blocks("python", [REPO / "docs/commands.md"])
    assert "linear.fp16.default.engine" in example.python(block.values[0])


def test_every_other_command_line_parses():
    lines = [words for block in blocks(r"\w+") for words in commands(block.values[0])]
    assert {words[0] for words in lines} >= {"init", "make", "lock", "pull"}
    for words in lines:
        assert dispatch.parse(words).run


def test_every_command_and_flag_of_make_is_described():
    page, parser = (REPO / "docs/commands.md").read_text("utf-8"), argparse.ArgumentParser(add_help=False)
    importlib.import_module("enginebuild.cli.make").configure(parser)
    flags = [action.option_strings[0] for action in parser._actions if action.option_strings]
    assert [name for name in (*dispatch.COMMANDS, *flags) if not re.search(rf"`{name}[` ]", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert glob.glob(str(target)), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_reference_is_the_schemas():
    schema, page, lines = json_schema(), REPO / "docs/spec.md", []
    assert set(schema["$defs"]) - set(SECTIONS.values()) == {"PerTarget"}  # whose keys are a model's too
    for title, section in {
        "The top level": schema,
        **{t: schema["$defs"][name] for t, name in SECTIONS.items()},
    }.items():
        lines += ["", f"### {title}", "", "| key | |", "| --- | --- |"]
        for key, about in section["properties"].items():
            default = about.get("default")
            shown = f" Default: `{yaml.safe_dump([default], default_flow_style=True)[1:-2]}`." * bool(default)
            stated = "default" in about["description"].lower() or isinstance(default, dict)
            lines.append(f"| `{key}` | {about['description']}{shown * (not stated)} |")
    prose, _, reference = page.read_text("utf-8").partition(MARK)
    expected = "\n".join([*lines, ""])
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(prose + MARK + expected, "utf-8")
    assert reference == expected
