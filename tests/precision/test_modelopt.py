"""Hold the placement of Q/DQ nodes to that of NVIDIA's Model Optimizer, and explain each difference.

modelopt pins its own onnx, so it gets an environment of its own, which is kept in pytest's cache folder.
"""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from enginebuild.graphs import files, nodes
from tests.project import Project

pytestmark = pytest.mark.slow

TORCH = "torch==2.13.0"
"""Installed first, so that modelopt does not choose another build."""
PACKAGES = [
    "nvidia-modelopt==0.49.0",
    # Its `onnx` extra, without CuPy and with onnxruntime for the CPU.
    *("cppimport", "lief", "ml_dtypes", "onnx-graphsurgeon", "onnx~=1.21.0", "onnxconverter-common", "onnxscript"),
    *("onnxslim", "polygraphy", "onnxruntime>=1.29,<1.31"),
]

QUANTISE = """
import sys, numpy
from modelopt.onnx.quantization import quantize
graph, data, mode, output = sys.argv[1:]
quantize(graph, mode, dict(numpy.load(data)), calibration_method="max", calibration_eps=["cpu"], output_path=output)
"""

BERT_LAYERS = 2
"""BERT-base has twelve, all alike, and modelopt takes minutes for those."""
BERT = f"""
    import torch, transformers

    def build():
        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=1000, num_hidden_layers={BERT_LAYERS})
        return transformers.BertModel(config, add_pooling_layer=False)
"""

ATTENTION_PRODUCT = """An input of one of attention's two products.

modelopt means to leave masked attention alone, as we do. It looks for MatMul, Add, Softmax, MatMul, and misses it here,
as PyTorch exports a guard against NaN after the Softmax.
"""
MASKED_SCORES = """An input of the Add that applies attention's mask. This follows from the same miss."""
TRANSFORMER_RESIDUAL = """An input of a residual Add that a LayerNormalization reads.

modelopt quantises both inputs, by its rule for any elementwise node after a layer. The residual stream has a
transformer's outlier channels, and smoothing can't move those, since no weight follows. We quantise a skip input only
where that lets a convolution write its result quantised.
"""

EXPECTED = {
    "resnet": {},
    # modelopt quantises the mask too, in every layer but the first.
    "bert": {
        ATTENTION_PRODUCT: 4 * BERT_LAYERS,
        MASKED_SCORES: 2 * BERT_LAYERS - 1,
        TRANSFORMER_RESIDUAL: 4 * BERT_LAYERS,
    },
}
"""How many inputs modelopt quantises and we don't, for each reason."""


@pytest.fixture(scope="module")
def modelopt(request):
    """An interpreter that has modelopt."""
    folder = request.config.cache.mkdir("modelopt")
    python = folder / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    for packages in ([TORCH], PACKAGES):
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A project with both models in fp32, int8 and fp8, for classic TensorRT."""
    folder = tmp_path_factory.mktemp("modelopt")
    project = Project(folder / "project", folder / "cache")
    project.write("bert.py", BERT)
    random = np.random.default_rng(0)
    np.savez(project / "resnet.npz", pixel_values=random.standard_normal((2, 3, 64, 64), np.float32))
    mask = np.int64(np.arange(32) < [[32], [20]])
    np.savez(project / "bert.npz", input_ids=random.integers(0, 1000, (2, 32)), attention_mask=mask)
    tokens = {"dtype": "int64", "shape": [2, 32]}
    resnet = {
        "huggingface": {"repo": "microsoft/resnet-50", "class": "AutoModelForImageClassification"},
        "inputs": {"pixel_values": {"dtype": "float32", "shape": [2, 3, 64, 64]}},
        "outputs": ["logits"],
    }
    bert = {
        "torch": {"factory": "bert.py:build"},
        "inputs": {"input_ids": tokens, "attention_mask": tokens},
        "outputs": ["last_hidden_state"],
    }
    models = {
        name: {**model, "calibration": f"{name}.npz", "precisions": ["fp32", "int8", "fp8"]}
        for name, model in (("resnet", resnet), ("bert", bert))
    }
    project.spec(models, targets={"hopper": {"builder": "tensorrt", "gpu": "H100"}})
    project.make("--until", "onnx", "--no-check")
    return project


def dequantised_inputs(path):
    """The type of each input that is read from a DequantizeLinear, by the node's name and the input's index."""
    return {
        (node.name, index): nodes.type_name(dequantise.inputs[1])
        for node in files.read(path).nodes
        for index, tensor in enumerate(node.inputs)
        if (dequantise := nodes.producer(tensor, "DequantizeLinear"))
    }


def explanation(node):
    """Why modelopt may quantise an input of this node of the fp32 graph, and we don't."""
    readers = {reader.op for reader in node.outputs[0].outputs}
    if node.op == "MatMul" and all(nodes.value(tensor) is None for tensor in node.inputs):
        return ATTENTION_PRODUCT
    if node.op == "Add" and readers == {"Softmax"}:
        assert {reader.op for reader in node.o().outputs[0].outputs} == {"IsNaN", "Where"}
        return MASKED_SCORES
    if node.op == "Add" and "LayerNormalization" in readers:
        return TRANSFORMER_RESIDUAL
    return f"unexplained: {nodes.describe(node)}"


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("name", EXPECTED)
def test_the_same_tensors_are_quantised(modelopt, converted, tmp_path, name, precision):
    source = tmp_path / "source.onnx"
    source.write_bytes((converted / f"build/{name}/{name}.fp32.onnx").read_bytes())
    output = tmp_path / "modelopt.onnx"
    subprocess.run([modelopt, "-c", QUANTISE, source, converted / f"{name}.npz", precision, output], check=True)
    theirs = dequantised_inputs(output)
    ours = dequantised_inputs(converted / f"build/{name}/{name}.{precision}.onnx")

    assert ours.keys() <= theirs.keys()
    by_name = {node.name: node for node in files.read(source).nodes}
    assert Counter(explanation(by_name[node]) for node, _ in theirs.keys() - ours.keys()) == EXPECTED[name]
    assert set(ours.values()) == set(theirs.values()) == {"float16"}
