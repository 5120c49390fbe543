"""Every way in which a worker can end badly is an ordinary failure that says what happened."""

import shutil
import signal
import subprocess
from pathlib import Path

import onnx
import pytest

from tests.models import ADA, hooked, linear, onnx_model, simple, torch_model
from tests.project import is_running, linux_only, wait_until

pytestmark = [linux_only, pytest.mark.plain]


def test_a_factory_that_segfaults(project):
    project.write("model.py", "import ctypes\n\ndef build():\n    print('about to crash')\n    ctypes.string_at(0)\n")
    project.write("m.onnx", linear())
    project.spec({"bad": torch_model(), "good": onnx_model()}, targets={"ada": ADA})
    run = project.make("-k", code=1)
    step = run.steps["export:bad"]
    for part in ("SIGSEGV", "last reached: loading the model", 'model.py", line 5 in build'):
        assert part in step["error"]
    assert Path(step["log"]).read_text().count("about to crash") == 2
    assert step["log"] in run.err
    assert "about to crash" in project.run("log", "export:bad").out
    assert "engine:good:fp32:ada" in run.built


def test_a_factory_that_hangs(project):
    project.write("model.py", "import time\n\ndef build():\n    print('hanging')\n    time.sleep(1000)\n")
    project.spec({"m": torch_model(timeout="3s")}, targets={"ada": ADA})
    step = project.make(code=1).steps["export:m"]
    assert "timed out after 3 s" in step["error"]
    assert "most recent call first" in step["error"]
    assert not step["warnings"]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_builder_that_dies_by_a_signal(project):
    project.write("crash.c", "#include <signal.h>\n__attribute__((constructor)) void crash(void) { raise(SIGFPE); }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "crash.so", "crash.c"], cwd=project.root, check=True)
    run = simple(project, options={"plugins": "crash.so"}).make(code=1)
    assert run.having("failed") == {"engine:m:fp32:ada"}
    assert "SIGFPE" in run.error
    assert list(project.manifest) == ["m/m.fp32.onnx"]


def test_a_none_from_the_real_builder(project):
    text = """
        <ir_version: 8, opset_import: ["": 18]>
        g (float[batch, 8] x, float[3, 8] other) => (float[3, 8] y) { y = Add(x, other) }"""
    simple(project).write("m.onnx", onnx.parser.parse_model(text))
    run = project.make("--no-check", code=1)
    assert run.having("failed") == {"engine:m:fp32:ada"}
    assert "returned no engine" in run.error
    assert "Add" in run.error.splitlines()[0]
    assert "Traceback" not in run.error


def test_a_crash_is_tried_once_more_and_reported_even_if_that_passes(project, tmp_path):
    marker = str(tmp_path / "crashed")
    run = hooked(project, [f"if os.system('test -e {marker} || ! touch {marker}'): os.abort()"]).make("--until", "onnx")
    assert "SIGABRT" in run.steps["prepare:m"]["warnings"][0]
    assert "SIGABRT" in run.err


def test_a_step_killed_for_memory_is_tried_again_alone(project, tmp_path):
    events = tmp_path / "events"
    project.write("hook.py", f"""
        import os, time

        def note(word):
            os.system(f"echo {{word}} >> {events}")

        def greedy(graph):
            if os.system("grep -q killed {events}"):
                while os.system("grep -qs started {events}"):
                    time.sleep(0.05)
                note("killed")
                os.kill(os.getpid(), 9)
            note("again")

        def slow(graph):
            note("started")
            while os.system("grep -q killed {events}"):
                time.sleep(0.05)
            time.sleep(2)
            note("ended")
    """)  # fmt: skip
    project.write("m.onnx", linear())
    project.spec({name: onnx_model(graph={"surgery": f"hook.py:{name}"}) for name in ("greedy", "slow")})
    run = project.make("-j2", "--until", "onnx", "--no-check")
    assert events.read_text().split() == ["started", "killed", "ended", "again"]
    assert "out of memory" in run.steps["prepare:greedy"]["warnings"][0]


@pytest.mark.parametrize(
    ("line", "expected"), [("raise KeyError('oops')", 'hook.py", line 5, in edit'), ("sys.exit(3)", "sys.exit(3)")]
)
def test_an_error_is_not_tried_again(project, line, expected):
    step = hooked(project, ["print('once')", line]).make(code=1).steps["prepare:m"]
    assert expected in step["error"]
    assert Path(step["log"]).read_text().startswith("once\n")
    assert not step["warnings"]


def test_what_a_model_prints_or_reads_never_breaks_the_json(project):
    noise = [
        "print('{\"facts\": 1}')",
        "os.write(1, b'\\xff\\x1b[2J\\n')",
        "os.system('echo child')",
        "sys.stdin.read()",
    ]
    assert hooked(project, noise).make("--until", "onnx").json["ok"]
    log = project.run("log", "prepare:m").out
    assert "child" in log
    assert "\x1b" not in log


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_parent(project, tmp_path, how, code):
    pids = tmp_path / "pids"
    body = [
        "import ctypes, subprocess",
        "child = subprocess.Popen(['sleep', '1000'])",
        f"os.system(f'echo {{os.getpid()}} {{child.pid}} > {pids}')",
        "ctypes.PyDLL(None).sleep(1000)",  # holding the interpreter's lock
    ]
    process = hooked(project, body).start("make")
    started = wait_until(lambda: pids.exists() and pids.read_text().split())
    process.send_signal(how)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == code
    wait_until(lambda: not any(map(is_running, started)), 10)


def test_torch_and_tensorrt_never_share_a_process(project, tmp_path):
    """Each process notes its heavy imports; the parent's are those of a process with the command line."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(f"""
import os, sys
class Spy:
    def find_spec(self, name, path=None, target=None):
        if name in ("torch._C", "onnx.helper", "onnxruntime.capi", "tensorrt_rtx", "enginebuild.cli"):
            os.system(f"echo {{name.split('.')[0]}} >> {tmp_path}/{{os.getpid()}}.imports")
sys.meta_path.insert(0, Spy())
""")
    project.write("model.py", "import torch\n\ndef build():\n    return torch.nn.Linear(8, 2)\n")
    project.write("mixed.py", "import tensorrt_rtx\n")
    project.spec({"m": torch_model(), "mixed": torch_model("mixed.py:build")}, targets={"ada": ADA})
    run = project.make("-k", code=1, env={"PYTHONPATH": f"{tmp_path}/site:{project.env['PYTHONPATH']}"})
    assert "engine:m:fp32:ada" in run.built
    assert "may not import tensorrt_rtx" in run.steps["export:mixed"]["error"]
    processes = [set(path.read_text().split()) for path in tmp_path.glob("*.imports")]
    assert [each for each in processes if "enginebuild" in each] == [{"enginebuild"}]
    assert {"torch", "tensorrt_rtx"} <= set().union(*processes)
    assert not any({"torch", "tensorrt_rtx"} <= each for each in processes)


def test_an_error_shows_the_users_frames_and_the_log_has_all(project):
    error = hooked(project, ["import missing_library"]).make(code=1).error
    assert [line.split('"')[1] for line in error.splitlines() if "File" in line] == [str(project / "hook.py")]
    assert "worker.py" in project.run("log").out
    project.write("missing_library.py", "x = 1\ny = (")
    assert "missing_library.py, line 2" in project.make(code=1).error
