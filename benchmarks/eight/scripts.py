"""The scripts behind Make's and DVC's rules, as people write them: `scripts.py export|fp16|checkpoints|retrain ...`."""

import sys


def export(name, path):
    import models
    import torch

    dynamic = torch.export.Dim.DYNAMIC
    if name == "resnet":
        model = models.ResNet()
        names = ["images"]
        given = (torch.randn(2, 3, 224, 224),)
        axes = [{0: dynamic}]
    else:
        given = torch.randint(30000, (2, 3)), torch.ones(2, 3, dtype=torch.long)
        model = models.MiniLM()
        names = ["ids", "mask"]
        axes = [{0: dynamic, 1: dynamic}] * 2
    model.load_state_dict(torch.load(f"{name}.pt"))
    options = {"input_names": names, "dynamic_shapes": axes, "opset_version": 18, "external_data": False}
    torch.onnx.export(model.eval(), given, path, dynamo=True, **options)


def fp16(source, path):
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = convert_float_to_float16(onnx.load(source), keep_io_types=True)
    OnnxModel.graph_topological_sort(model.graph)
    onnx.save(model, path)


def checkpoints():
    import torch
    from transformers import AutoModel, AutoModelForImageClassification

    for name, model in {
        "resnet": AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        "minilm": AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"),
    }.items():
        torch.save({f"net.{key}": value.clone() for key, value in model.state_dict().items()}, f"{name}.pt")


def retrain(seed):
    """Move every weight of both checkpoints a little, as more training would."""
    import torch

    torch.manual_seed(int(seed))
    for path in ("resnet.pt", "minilm.pt"):
        weights = torch.load(path)
        for value in weights.values():
            if value.is_floating_point():
                value *= 1 + torch.randn_like(value) / 1000
        torch.save(weights, path)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
