"""Small models for tests that are about the build, not about graphs."""

import numpy as np
import onnx

ADA = {"builder": "tensorrt-rtx", "gpu": "sm89"}
AMPERE = {"builder": "tensorrt-rtx", "gpu": "sm86"}
BATCH = {"online": {"batch": [1, 4, 8]}}


def linear(seed=0, width=8):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        linear (float[batch, {width}] x) => (float[batch, {width}] y) {{
            h = MatMul(x, w)
            y = Relu(h)
        }}""")
    weight = np.random.default_rng(seed).standard_normal((width, width), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def onnx_model(path="m.onnx", **keys):
    return {"onnx": path, "profiles": BATCH, **keys}


def torch_model(factory="model.py:build", **keys):
    """TorchScript exports in a third of the time."""
    torch = {"factory": factory, **keys.pop("torch", {})}
    inputs = {"x": {"shape": ["batch", 8]}}
    return {"torch": torch, "export": {"exporter": "torchscript"}, "inputs": inputs, "profiles": BATCH, **keys}


def simple(project, seed=0, **keys):
    """One ONNX model, `m`, for one target, `ada`."""
    project.write("m.onnx", linear(seed))
    project.spec({"m": onnx_model(**keys)}, targets={"ada": ADA})
    return project


def hooked(project, body, **keys):
    """As `simple`, with `body` run in the prepare step: the user's code, without the wait for torch."""
    project.write("hook.py", "import os, signal, sys, time\n\ndef edit(graph):\n" + "".join(f"    {x}\n" for x in body))
    return simple(project, graph={"surgery": "hook.py:edit"}, **keys)
