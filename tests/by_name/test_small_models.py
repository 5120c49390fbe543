"""Small seeded models of the other libraries, through the real `init` and `make`; and what makes them stale."""

import json
from importlib.util import find_spec

import pytest
import yaml

pytestmark = pytest.mark.slow


def needs(library):
    return pytest.mark.skipif(not find_spec(library), reason=f"{library} is not installed")


def is_stale_after(project, name, content):
    with project.edited(name, content):
        return "export:m" in project.make("-n", code=None).having("stale")


@needs("timm")
def test_timm_reads_pictures_with_its_own_transform(project):
    project.python("""
        import pathlib, skimage.data, timm
        from PIL import Image

        model = timm.create_model("test_resnet", num_classes=2)
        labels = {"label_names": ["tabby", "espresso"]}
        timm.models._hub.save_for_hf(model, "m", model_config=labels, safe_serialization=True)
        for label, pixels in (("tabby", skimage.data.chelsea()), ("espresso", skimage.data.coffee())):
            pathlib.Path("photos", label).mkdir(parents=True)
            Image.fromarray(pixels).save(f"photos/{label}/0.png")
    """)
    project.run("init", "m")
    model = yaml.safe_load((project / "engines.yaml").read_text())["models"]["m"]
    del model["preprocess"]
    project.spec({"m": {**model, "samples": {"files": "photos/*/*.png", "label": "folder"}}})
    project.make()
    assert project.manifest["m/m.fp16.default.engine"]["check"]["samples"] == {"checked": 2, "total": 2}
    assert not project.make().built
    assert is_stale_after(project, "m/model.safetensors", b"other")


@needs("peft")
def test_an_adapter_of_an_embedding_model(project):
    project.python("""
        import peft, transformers
        from tests.by_name import small

        small.save("base", small.model("BertModel", **small.BERT), small.tokenizer())
        base = transformers.AutoModel.from_pretrained("base")
        small.save("m", peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)))
    """)
    stages = [("", "Transformer"), ("pooling", "Pooling"), ("normalize", "Normalize")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in stages]
    project.write("base/modules.json", json.dumps(listed))
    project.write("base/pooling/config.json", '{"pooling_mode": ["cls", "max", "lasttoken", "weightedmean"]}')
    project.run("init", "m")
    assert "engine:m:fp16:default" in project.make().built
    assert project.manifest["m/m.fp16.default.engine"]["outputs"][0]["shape"][-1] == 4 * 32
    assert not project.make().built
    for name in ("m/adapter_model.safetensors", "base/model.safetensors", "base/pooling/config.json"):
        assert is_stale_after(project, name, b"{}"), name
    assert is_stale_after(project, "base/modules.json", None)


@needs("diffusers")
def test_a_part_of_a_diffusers_pipeline(project):
    project.python("""
        import diffusers

        sizes = {"sample_size": 8, "block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
        blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
        unet = diffusers.UNet2DConditionModel(**sizes, **blocks, cross_attention_dim=16, attention_head_dim=2)
        unet.save_pretrained("pipe/unet")
    """)
    project.write("pipe/model_index.json", "{}")
    project.run("init", "pipe", "--subfolder", "unet")
    assert "engine:pipe-unet:fp16:default" in project.make().built


def test_a_classifier_that_reads_the_end_of_text(project):
    project.python("""
        from tests.by_name import small

        small.save("m", small.model("BartForSequenceClassification", **{**small.BART, "init_std": 0.05}))
    """)
    project.run("init", "m")
    assert "engine:m:fp16:default" in project.make().built
