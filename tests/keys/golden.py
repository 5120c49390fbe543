"""Work out the key of every step of engines.yaml, on a fake machine with fake workers.

The plan, the scheduler and the cache are real. Tool versions, the GPU and what steps return are fakes, so that the
keys are the same on every machine, and change only when our own code changes them. Every revision is held at 1 here:
revisions.json guards those.
"""

import json
import shutil
from pathlib import Path

from enginebuild.cli import dispatch
from enginebuild.common import gpu
from enginebuild.core import toolchain
from enginebuild.core.cache import Cache
from enginebuild.core.runner import Ran, Runner
from enginebuild.plan import kinds
from enginebuild.store.result import Result

GOLDEN = Path(__file__).with_name("golden.json")
COMMANDS = [
    ["lock"],
    ["bench", "plain", "--layers"],
    ["diagnose", "edited:int8"],
    ["make", "edited", "--from", "onnx"],
]

_PACKAGES = "torch transformers huggingface-hub onnx onnxscript onnx-ir onnx-graphsurgeon onnxruntime"
_VERSIONS = {
    **dict.fromkeys(_PACKAGES.split(), "1.0"),
    **dict.fromkeys(["tensorrt", "tensorrt-cu13-libs"], "11.0"),
    **dict.fromkeys(["tensorrt-rtx", "tensorrt-rtx-cu13-libs"], "1.7"),
}
_GPU = gpu.Gpu("GPU-golden", "NVIDIA H100", 90, 16896, 80, "580.0", "13.0")
_FILES = [
    "model.onnx",
    "weights.pt",
    "samples.npz",
    "texts.csv",
    "notes.txt",
    "plugin.so",
    "tactics.cache",
    "saved/config.json",
]
_SIGNATURE = {
    "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 8]}],
    "outputs": [{"name": "y", "dtype": "float32", "shape": ["batch", 8]}],
}
_LATENCY = {"online": {"sizes": {}, "median_ms": 1.0, "p99_ms": 1.0, "per_second": 1.0, "runs": 1, "memory": 1}}


def records(folder, monkeypatch):
    """The record of each step that COMMANDS take, by its key."""
    _write_project(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ENGINEBUILD_CACHE_DIR", str(folder / "cache"))
    monkeypatch.delenv("ENGINEBUILD_REMOTE", raising=False)
    monkeypatch.setattr(toolchain, "own", _fake_python)
    monkeypatch.setattr(gpu, "visible", lambda: [_GPU])
    monkeypatch.setattr(Runner, "run", _fake_run)
    for kind in kinds.KINDS.values():
        monkeypatch.setattr(kind, "revision", 1)
    monkeypatch.setattr(kinds, "TRACER_REVISION", 1)
    found = {}
    real_keyed = Cache.keyed

    def keyed(cache, step):
        result = real_keyed(cache, step)
        earlier_keys = list(result.every_key())[1:]
        found[result.key] = {**result.record, "earlier_keys": earlier_keys} if earlier_keys else result.record
        return result

    monkeypatch.setattr(Cache, "keyed", keyed)
    for words in COMMANDS:
        args = dispatch.parse(words)
        assert args.run(args) == 0
    return dict(sorted(found.items(), key=lambda item: (item[1]["function"], item[0])))


def write(found):
    """Replace golden.json. A line for each step keeps its diff readable."""
    lines = [f"{json.dumps(key)}: {json.dumps(record, sort_keys=True)}" for key, record in found.items()]
    GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def _write_project(folder):
    shutil.copy(Path(__file__).with_name("engines.yaml"), folder)
    (folder / "saved").mkdir()
    (folder / "model.py").write_text("width = 8\n")
    for name in _FILES:
        (folder / name).write_bytes(name.encode())


def _fake_python():
    python = toolchain.Python("python", "3.11", "linux-x86_64", [])
    python.packages = {name: (version, "") for name, version in _VERSIONS.items()}
    python.has_changed = lambda: False
    return python


def _fake_run(runner, step, log, listener, reads):
    """Each file holds only the names of its step and model, so a changed key changes no key after it."""
    kind = step.function.rpartition(".")[2]
    model = step.context.get("model")
    names, facts = _fake_result(kind, model, step, runner._store)
    files = {}
    with runner._store.scratch() as scratch:
        for name in names:
            (scratch / name).write_text(f"{kind} {model} {step.params.get('precision')} {name}")
            if kind == "engine" and model == "tuned":  # or its variants would all be one engine
                (scratch / name).write_text(step.name.id)
            files[name] = runner._store.add(scratch / name)
    return Ran(Result(files, facts), {})


def _fake_result(kind, model, step, store):
    """The names of a step's files, and its facts. `refused` is refused until adapted; `mended` misses until mended."""
    graph = step.inputs.get("model")
    made_by = store.need(graph.files["model.onnx"]).read_text().split()[0] if graph else None
    measured = {"errors": {"y": 0.0}, "worst": {"y": "batch=1"}, "problems": [], "cases": 1}
    if kind == "fetch" and "repo" in step.params:
        return [], {"commit": "c" * 40}
    if kind == "engine" and model == "refused" and made_by != "adapt":
        return [], {"refused": {"message": "no", "nodes": ["node"], "operators": ["Einsum"]}}
    if kind == "check" and model == "mended" and made_by != "mend":
        return [], {**measured, "errors": {"y": 0.9}}
    prepared = {"rewrites": [], "weights": 64, "adaptable": model == "refused", "quantised": False}
    form = {"fp16_layers": True} if step.params.get("fp16_layers") else {}
    return {
        "fetch": ([step.params.get("name")], {"sha256": "d" * 64}),
        "data": ([], {}),
        "export": (["model.onnx"], {"bounds": {"batch": [0, 6]}, "shapes": {"x": ["batch", 8]}}),
        "prepare": (["model.onnx", *(["baseline.onnx"] if model == "edited" else [])], {**_SIGNATURE, **prepared}),
        "reference": (["00000.case"], {"inputs": "random", "against": "source", "cases": 1}),
        "calibrate": (["ranges.json"], {"tensors": 1, "smoothed": 0}),
        "convert": (["model.onnx"], {**_SIGNATURE, "kept": [], "share": 1.0, **form}),
        "widen": (["model.onnx"], _SIGNATURE),
        "parse": ([], {}),
        "mend": (["model.onnx"], {**_SIGNATURE, "kept": ["node"], "share": 0.9}),
        "check": ([], measured),
        "adapt": (["model.onnx"], {**_SIGNATURE, "rewrites": []}),
        "engine": (["model.engine"], _SIGNATURE),
        "verify": (["00000.case"], {**measured, "latency": _LATENCY}),
        "compare": ([], measured),
        "package": (["config.pbtxt"], {}),
        "fuse": ([], {"fused": 0}),
        "race": ([], {"turns": [{"leader_ms": [2.0, 2.0], "challenger_ms": [1.0, 1.0]}]}),
        "layers": ([], {"layers": {}}),
        "bench": ([], {"latency": _LATENCY}),
        "diagnose": ([], {"failed": False}),
    }[kind]
