"""enginebuild, Make and DVC side by side, on eight engines and on twelve; then enginebuild's remote, and 1,000 engines.

    make benchmark                  everything: about 25 minutes on two cores
    make benchmark ARGS=scale       or `eight`, or `twelve`

It downloads two models, and installs DVC and Polygraphy under .tools/. The machine should be otherwise idle.
"""

import compileall
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import yaml

HERE = Path(__file__).resolve().parent
TOOLS = HERE.parent / ".tools/peers"
BIN = Path(sys.executable).parent
CHECKED = [BIN / "enginebuild", "make", "-j2"]
COMMANDS = {"enginebuild": [*CHECKED, "--no-check"], "make": ["make", "-j2"], "dvc": [TOOLS / "bin/dvc", "repro"]}
EIGHT_SHAPES = {
    "resnet": ["images:[1,3,224,224]", "images:[8,3,224,224]", "images:[32,3,224,224]"],
    "minilm": ["ids:[1,1] mask:[1,1]", "ids:[8,128] mask:[8,128]", "ids:[32,512] mask:[32,512]"],
}
TEXT_SHAPES = [f"input_ids:{shape} attention_mask:{shape}" for shape in ("[1,1]", "[4,64]", "[8,128]")]
PICTURE_SHAPES = [f"pixel_values:[{batch},3,224,224]" for batch in (1, 4, 8)]
LONG_TURNS = 3
TURNS = 11
SCALE_TURNS = 51


def graph_rules(name, sources):
    """Each rule as its output, its inputs and its command."""
    fp32 = f"{name}.fp32.onnx"
    fp16 = f"{name}.fp16.onnx"
    yield fp32, sources, f"{sys.executable} scripts.py export {name} {fp32}"
    yield fp16, [fp32], f"{sys.executable} {HERE}/eight/scripts.py fp16 {fp32} {fp16}"


def engine_rule(graph, sm, corners):
    engine = graph.replace("onnx", f"sm{sm.replace('.', '')}.engine")
    shapes = " ".join(f"--trt-{c}-shapes {s}" for c, s in zip(("min", "opt", "max"), corners, strict=True))
    flags = f"--convert-to trt --strongly-typed --compute-capabilities {sm} {shapes}"
    return engine, [graph], f"{sys.executable} {TOOLS}/polygraphy/bin/polygraphy convert {graph} -o {engine} {flags}"


def eight_rules(folder):
    for name, corners in EIGHT_SHAPES.items():
        yield from graph_rules(name, ["models.py", f"{name}.pt"])
        for precision, sm in itertools.product(("fp32", "fp16"), ("8.6", "8.9")):
            yield engine_rule(f"{name}.{precision}.onnx", sm, corners)


def twelve_rules(folder):
    for name, model in yaml.safe_load((folder / "engines.yaml").read_text())["models"].items():
        yield from graph_rules(name, [f"models/{name}/config.json", f"models/{name}/model.safetensors"])
        corners = PICTURE_SHAPES if "pixel_values" in model["inputs"] else TEXT_SHAPES
        yield engine_rule(f"{name}.fp16.onnx", "8.9", corners)


def run(command, folder):
    """Seconds."""
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONDONTWRITEBYTECODE", "MAKEFLAGS")}
    env |= {
        "ENGINEBUILD_CACHE_DIR": f"{folder}-cache",
        "DVC_SITE_CACHE_DIR": f"{folder}-cache",
        "DVC_NO_ANALYTICS": "1",
    }
    env |= {"POLYGRAPHY_USE_TENSORRT_RTX": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    if folder.name.startswith(("make", "dvc")):
        env["PYTHONPATH"] = str(TOOLS / "polygraphy")
    os.sync()
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return time.perf_counter() - started


def checkout(origin, name):
    folder = Path(shutil.copytree(origin, origin.with_name(name)))
    rules = list({"eight": eight_rules, "twelve": twelve_rules}[origin.parent.name](folder))
    if name.startswith("make"):
        lines = [f"{output}: {' '.join(inputs)}\n\t{command}" for output, inputs, command in rules]
        (folder / "Makefile").write_text("\n".join([f"all: {' '.join(rule[0] for rule in rules)}", *lines, ""]))
    elif name.startswith("dvc"):
        stages = {o.replace(".", "-"): {"cmd": command, "deps": inputs, "outs": [o]} for o, inputs, command in rules}
        (folder / "dvc.yaml").write_text(json.dumps({"stages": stages}))
        (folder / ".dvc").mkdir()
        (folder / ".dvc/config").write_text("[core]\nno_scm = true\nanalytics = false\ncheck_update = false\n")
    return folder


def touch(tool, folder):
    for path in folder.glob("*.pt"):
        path.touch()


def comment(tool, folder):
    with (folder / "models.py").open("a") as code:
        code.write("# a comment\n")


def change_and_go_back(tool, folder):
    code = folder / "models.py"
    before = code.read_text()
    code.write_text(before.replace("GAIN = 2.0", "GAIN = 3.0"))
    run(COMMANDS[tool], folder)
    code.write_text(before)


EDITS = {
    "nothing changed": (lambda tool, folder: None, "dvc"),
    "checkpoints touched": (touch, "dvc"),
    "a comment added": (comment, "make"),
    "back to an earlier version": (change_and_go_back, "dvc"),
}
"""Each with the peer that it is compared with."""


def in_turns(edit, origin):
    """Each tool's seconds after `edit`. The machine's speed drifts, so they take turns; a slow one has only one."""
    times = {tool: [] for tool in COMMANDS}
    for _ in range(TURNS):
        for tool, folder in ((tool, origin.with_name(f"{tool}0")) for tool in COMMANDS if sum(times[tool][:1]) < 10):
            edit(tool, folder)
            times[tool].append(run(COMMANDS[tool], folder))
    return times


def print_row(case, times, peer):
    """`times` has each tool's runs."""
    medians = {tool: statistics.median(runs) for tool, runs in times.items()}
    cells = " | ".join(f"{medians[tool]:.3g}" if tool in medians else "" for tool in COMMANDS)
    each_run = {tool: [round(seconds, 1) for seconds in runs] for tool, runs in times.items() if max(runs) > 5}
    ratio = medians["enginebuild"] / medians[peer]
    print(f"| {case} | {cells} | {ratio:.3f} x {peer} |   {each_run or ''}", flush=True)


def from_nothing(origin, commands):
    """The seconds of each named command, in new checkouts. They take turns."""
    times = {name: [] for name in commands}
    for turn, name in itertools.product(range(LONG_TURNS), commands):
        times[name].append(run(commands[name], checkout(origin, f"{name}{turn}")))
    return times


def new_weights(origin):
    times = {"enginebuild": [], "make": []}
    for turn, tool in itertools.product(range(LONG_TURNS), times):
        folder = origin.with_name(f"{tool}0")
        run([sys.executable, "scripts.py", "retrain", str(turn)], folder)
        times[tool].append(run(COMMANDS[tool], folder))
    return times


def eight(origin):
    dvc = [run(COMMANDS["dvc"], checkout(origin, "dvc0"))]
    cold = from_nothing(origin, {"make": COMMANDS["make"], "enginebuild": COMMANDS["enginebuild"], "checked": CHECKED})
    checked = cold.pop("checked")
    print_row("eight engines from nothing, with checks", cold | {"enginebuild": checked, "dvc": dvc}, "make")
    print_row("the same with `--no-check`", cold | {"dvc": dvc}, "make")
    for case, (edit, peer) in EDITS.items():
        print_row(case, in_turns(edit, origin), peer)
    print_row("new weights", new_weights(origin), "make")
    sharing = [*COMMANDS["enginebuild"], "--remote", origin.with_name("remote")]
    run(sharing, origin.with_name("enginebuild1"))
    restored = statistics.median(run(sharing, checkout(origin, f"second{turn}")) for turn in range(3))
    print(
        f"a second checkout, from a remote: {restored:.2f} s, {restored / statistics.median(cold['enginebuild']):.3f} x"
    )


def twelve(origin):
    times = from_nothing(origin, {"make": COMMANDS["make"], "enginebuild": CHECKED})
    print_row("twelve small models from nothing, with checks", times, "make")


def scale(origin):
    """Nothing to do, as the engines grow in number. Each small model has its own weights, and four engines."""
    built = origin.with_name("enginebuild0")
    folder = built if built.exists() else checkout(origin, built.name)
    commands = {8: COMMANDS["enginebuild"]}
    models = {}
    for index in range(250):
        text = '<ir_version: 8, opset_import: ["": 18]> g (float[batch, 8] x) => (float[batch, 8] y) {y = MatMul(x, w)}'
        model = onnx.parser.parse_model(text)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((8, 8), index + 1, np.float32), "w"))
        onnx.save(model, folder / f"m{index}.onnx")
        models[f"m{index}"] = {"onnx": f"m{index}.onnx", "profiles": {"default": {"batch": [1, 4, 8]}}}
        if (count := 4 * len(models)) in (100, 500, 1000):
            targets = {sm: {"builder": "tensorrt-rtx", "gpu": sm} for sm in ("sm86", "sm89")}
            spec = {"output": f"build{count}", "defaults": {"precisions": ["fp32", "fp16"]}, "targets": targets}
            (folder / f"{count}.yaml").write_text(json.dumps({**spec, "models": models}))
            commands[count] = [*COMMANDS["enginebuild"], "-f", f"{count}.yaml"]
    for command in commands.values():
        run(command, folder)
    turns = [{count: run(command, folder) for count, command in commands.items()} for _ in range(SCALE_TURNS)]
    medians = {count: statistics.median(turn[count] for turn in turns) for count in commands}
    bare = statistics.median(run([sys.executable, "-c", ""], folder) for _ in range(TURNS))
    print(f"bare Python starts in {bare:.3f} s\n| engines | seconds | ratio to eight |\n| --- | --- | --- |")
    for count, seconds in medians.items():
        print(f"| {count} | {seconds:.3f} | {seconds / medians[8]:.2f} |")


PARTS = {
    "eight": (eight, "eight", "checkpoints"),
    "twelve": (twelve, "twelve", "models"),
    "scale": (scale, "eight", "checkpoints"),
}
"""Each with its folder, and the command of that folder's scripts.py that makes its weights."""


def main():
    if not (TOOLS / "polygraphy").exists():
        subprocess.run([sys.executable, "-m", "venv", TOOLS], check=True)
        pip = [TOOLS / "bin/python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "dvc"], check=True)
        subprocess.run([*pip, "--no-deps", "--target", TOOLS / "polygraphy", "polygraphy"], check=True)
    compileall.compile_dir(HERE.parent / "enginebuild", quiet=1)  # as an install does
    print("| seconds | enginebuild | `make -j2` | DVC | ratio |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or PARTS:
            measure, project, setup = PARTS[part]
            origin = Path(folder, project, "origin")
            if not origin.exists():
                shutil.copytree(HERE / project, origin)
                run([sys.executable, "scripts.py", setup], origin)
            measure(origin)


if __name__ == "__main__":
    main()
