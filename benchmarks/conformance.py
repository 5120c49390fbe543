"""How much of ONNX's own operator test suite enginebuild publishes, and whether those engines are right.

python benchmarks/conformance.py FOLDER           # needs no GPU
python benchmarks/conformance.py FOLDER --run     # also runs each engine against the suite's expected outputs

Each case is a model of one node, whose first input stays an input while the others become weights. The cases come from
the installed onnx, unless FOLDER has them already. The exit status is 1 if an engine is wrong or a failure unexplained.
"""

import argparse
import json
import multiprocessing
import random
import subprocess
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np

CASES_PER_OPERATOR = 2
USUAL_OPSET = 23
"""The suite stamps each case with its operator's newest opset, which no exporter writes yet."""

ENGINE_TYPES = {"bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64"}
LEFT_OUT = {"Bernoulli", "Dropout", "ImageDecoder", "RandomUniformLike"}
"""Their outputs are random, or depend on a library."""

RELATIVE_TOLERANCE = 2e-2
ABSOLUTE_TOLERANCE = 2e-3


def is_usable(case):
    """Whether a case is one standard operator, on tensors that are not empty and that an engine can take."""
    nodes = case.model.graph.node
    inputs, outputs = case.data_sets[0]
    if "expanded" in case.name or not inputs or len(nodes) != 1 or nodes[0].domain or nodes[0].op_type in LEFT_OUT:
        return False
    return all(
        isinstance(array, np.ndarray | np.generic) and array.dtype.name in ENGINE_TYPES and array.size
        for array in (*inputs, *outputs)
    )


def chosen_cases():
    """A seeded sample of each operator's cases, by name."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        usable = sorted(filter(is_usable, collect_testcases(None)), key=lambda case: case.name)
    by_operator = defaultdict(list)
    for case in usable:
        by_operator[case.model.graph.node[0].op_type].append(case)
    chosen = {}
    for operator, cases in sorted(by_operator.items()):
        for case in random.Random(operator).sample(cases, min(len(cases), CASES_PER_OPERATOR)):
            chosen[f"{operator}-{case.name.removeprefix('test_')}"[:80]] = case
    return chosen


def at_usual_opset(model):
    """The model at USUAL_OPSET if it is valid there, and otherwise as it is."""
    import onnx

    if all(opset.version <= USUAL_OPSET for opset in model.opset_import):
        return model
    lowered = onnx.ModelProto.FromString(model.SerializeToString())
    for opset in lowered.opset_import:
        opset.version = min(opset.version, USUAL_OPSET)
    try:
        onnx.checker.check_model(lowered, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return model
    lowered.ir_version = min(lowered.ir_version, onnx.helper.find_min_ir_version_for(lowered.opset_import))
    return lowered


def write_cases(folder):
    import onnx

    folder.mkdir(parents=True, exist_ok=True)
    models = {}
    for name, case in chosen_cases().items():
        graph = case.model.graph
        inputs, outputs = case.data_sets[0]
        for tensor, array in zip(graph.input[1:], inputs[1:], strict=False):
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), tensor.name))
        del graph.input[1:]
        onnx.save(at_usual_opset(case.model), folder / f"{name}.onnx")
        np.savez(folder / f"{name}.in.npz", **{graph.input[0].name: inputs[0]})
        np.savez(folder / f"{name}.out.npz", *outputs)
        models[name] = {"onnx": f"{name}.onnx", "samples": f"{name}.in.npz"}
    spec = {"version": 1, "defaults": {"options": {"tf32": False}}, "models": models}
    (folder / "engines.yaml").write_text(json.dumps(spec, indent=1))


def make(folder):
    """Build every case, and return the error of each that failed."""
    command = [sys.executable, "-m", "enginebuild", "make", "-k", "--json", "-f", folder / "engines.yaml"]
    with (folder / "make.log").open("w") as log:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, check=False)
    if done.returncode not in (0, 1) or not done.stdout:
        sys.exit(f"make ended with status {done.returncode}: see {folder / 'make.log'}")
    return {step["model"]: step["error"] for step in json.loads(done.stdout)["steps"] if step["status"] == "failed"}


def engine_path(folder, name):
    return folder / "build" / name / f"{name}.fp32.default.engine"


def difference(folder, name):
    """How an engine's outputs differ from the suite's. Empty if they don't."""
    import enginebuild

    (given,) = np.load(folder / f"{name}.in.npz").values()
    try:
        with enginebuild.load_engine(engine_path(folder, name)) as engine:
            outputs = engine(*[given.astype(tensor.dtype) for tensor in engine.inputs])
    except enginebuild.Error as error:
        return str(error)
    for (output, got), expected in zip(outputs.items(), np.load(folder / f"{name}.out.npz").values(), strict=True):
        if got.shape != expected.shape:
            return f"{output} has the shape {got.shape}, not {expected.shape}"
        is_right = got == expected
        if expected.dtype.kind == "f":
            is_right = np.isclose(got, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True)
        if not is_right.all():
            return f"{output} has {got[~is_right][:4]} for {expected[~is_right][:4]}"
    return ""


def differences(folder, names, processes):
    """By name, the difference of each engine that has one."""
    found = {}
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for name, future in [(name, pool.submit(difference, folder, name)) for name in names]:
            try:
                found[name] = future.result()
            except BrokenProcessPool:
                found[name] = "the process crashed"
    return {name: text for name, text in found.items() if text}


def wrong_engines(folder, names):
    """One bad engine can spoil a process for the others, so each that seems wrong is run again by itself."""
    wrong = {}
    for name in differences(folder, names, processes=4):
        wrong |= differences(folder, [name], processes=1)
    return wrong


def main():
    from enginebuild.diagnosis.messages import UNRECOGNISED

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--run", action="store_true", help="run each published engine on the GPU")
    arguments = parser.parse_args()
    folder = arguments.folder
    if not (folder / "engines.yaml").exists():
        write_cases(folder)
    names = list(json.loads((folder / "engines.yaml").read_text())["models"])

    errors = make(folder)
    for name, error in errors.items():
        print(f"failed {name}: {' '.join(error.split())[:300]}")
    published = [name for name in names if engine_path(folder, name).exists()]
    unexplained = [name for name, error in errors.items() if UNRECOGNISED in error]
    print(f"{len(published)} of {len(names)} are published; {len(unexplained)} failures are unexplained", *unexplained)

    wrong = {}
    if arguments.run:
        sys.stdout.flush()
        wrong = wrong_engines(folder, published)
        for name, text in wrong.items():
            print(f"wrong {name}: {text}")
        print(f"{len(published) - len(wrong)} of {len(published)} engines give the expected outputs")
    return 1 if unexplained or wrong else 0


if __name__ == "__main__":
    sys.exit(main())
