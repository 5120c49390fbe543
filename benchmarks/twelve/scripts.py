"""The scripts behind Make's rules for twelve small models: `scripts.py export|models ...`."""

import sys

STACK = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
WORDS = {"vocab_size": 8000}
DECODER = {"num_key_value_heads": 2, "use_cache": False}
TEXT = {
    "bert": STACK | WORDS,
    "roberta": STACK | WORDS,
    "electra": STACK | WORDS,
    "albert": STACK | WORDS,
    "ernie": STACK | WORDS,
    "distilbert": {"dim": 128, "n_layers": 2, "n_heads": 2, "hidden_dim": 512} | WORDS,
    "llama": STACK | WORDS | DECODER,
    "qwen2": STACK | WORDS | DECODER,
}
PICTURES = {
    "vit": STACK,
    "dinov2": STACK | {"image_size": 224},
    "resnet": {"hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 1, 1], "embedding_size": 32},
    "convnext": {"hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 1, 1]},
}


def models():
    """Save each with seeded weights, in a folder of its own, as the hub would have it."""
    import torch
    from transformers import AutoConfig, AutoModel

    for seed, (name, settings) in enumerate((TEXT | PICTURES).items()):
        torch.manual_seed(seed)  # or ERNIE would be the very same model as BERT, and be built only once
        AutoModel.from_config(AutoConfig.for_model(name, **settings)).save_pretrained(f"models/{name}")


def export(name, path):
    import torch
    from transformers import AutoModel

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = AutoModel.from_pretrained(f"models/{name}")

        def forward(self, *given):
            return self.net(**dict(zip(names, given, strict=True))).last_hidden_state

    dynamic = torch.export.Dim.DYNAMIC
    if name in PICTURES:
        names = ["pixel_values"]
        given = (torch.randn(2, 3, 224, 224),)
        axes = ({0: dynamic},)
    else:
        names = ["input_ids", "attention_mask"]
        given = torch.randint(8000, (2, 3)), torch.ones(2, 3, dtype=torch.long)
        axes = ({0: dynamic, 1: dynamic},) * 2
    options = {"input_names": names, "dynamic_shapes": (axes,), "opset_version": 18, "external_data": False}
    torch.onnx.export(Hidden().eval(), given, path, dynamo=True, **options)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
