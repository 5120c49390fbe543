"""`init FOLDER` on small seeded models, and the modules that the spec then loads. Nothing here is exported."""

import json
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

transformers = pytest.importorskip("transformers", minversion="5")

from enginebuild import spec  # noqa: E402
from enginebuild.accuracy.data import hub  # noqa: E402
from enginebuild.accuracy.data.pictures import ImageTransform  # noqa: E402
from enginebuild.commands.init import asking, start  # noqa: E402
from enginebuild.core.job import Job  # noqa: E402
from enginebuild.errors import StepError  # noqa: E402
from enginebuild.plan import sources  # noqa: E402
from enginebuild.pytorch import call, loading  # noqa: E402
from enginebuild.steps import describe  # noqa: E402
from tests.by_name import small  # noqa: E402
from tests.by_name.graphs import greedy  # noqa: E402

PAIR = ("input_ids", "token_type_ids", "attention_mask")


def needs(library):
    return pytest.mark.skipif(not find_spec(library), reason=f"{library} is not installed")


def job(params=None):
    return Job(params, {}, Path(), Path())


@pytest.fixture(autouse=True)
def in_this_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(asking, "describe", lambda params, url=None: json.loads(json.dumps(describe.run(job(params)))))


def init(source, weights=None, subfolder=None, **args):
    """The models of the new spec as they are written, and the notes as one text."""
    Path("engines.yaml").unlink(missing_ok=True)
    written = start.write_spec(start.Request(None, None, source, None, weights, None, args, subfolder, False), print)
    return yaml.safe_load(written.path.read_text())["models"], "\n".join(written.notes)


def location(name):
    return sources.locate(spec.load(spec.find()).models[name], SimpleNamespace(root=Path.cwd()))


class Source:
    """A model of the spec, loaded as the export step loads it, and called as an Engine is."""

    def __init__(self, name):
        description = location(name).origin(None).torch
        self.inputs = [SimpleNamespace(**each) for each in description["inputs"]]
        self._flat = call.Flat(loading.load(description, job()).module, description)
        self._flat.bind([each.name for each in self.inputs])

    def __call__(self, feed):
        assert set(feed) == {each.name for each in self.inputs}
        return self._flat.run([np.asarray(feed[each.name]) for each in self.inputs])


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(torch.as_tensor(expected).detach()), atol=1e-5, rtol=1e-4)


def texts(*names, side="right"):
    words = small.tokenizer(*names)
    words.padding_side = side
    return words(small.TEXTS, small.TEXTS[::-1] if names else None, padding=True, return_tensors="pt")


def rewrite(name, **keys):
    document = yaml.safe_load(Path("engines.yaml").read_text())
    document["models"][name] |= keys
    Path("engines.yaml").write_text(yaml.safe_dump(document, sort_keys=False))


def test_the_inputs_are_the_tokenizers_and_the_head_is_the_configs():
    model = small.model("BertForSequenceClassification", **small.BERT)
    models, notes = init(small.save("m", model, small.tokenizer(*PAIR)))
    assert (models["m"]["huggingface"]["class"], notes) == ("BertForSequenceClassification", "")
    assert models["m"]["inputs"]["token_type_ids"]["range"] == [0, 1]
    assert models["m"]["profiles"]["default"]["tokens"] == [1, 24, 24]
    assert_same(Source("m")(texts(*PAIR))["logits"], model(**texts(*PAIR)).logits)


def test_an_input_that_changes_nothing_is_left_out():
    model = small.model("ElectraModel", **small.BERT)
    model.embeddings.token_type_embeddings.weight.data.zero_()
    models, notes = init(small.save("m", model, small.tokenizer(*PAIR)))
    assert "also makes token_type_ids" in notes
    assert list(models["m"]["inputs"]) == ["input_ids", "attention_mask"]


def test_with_no_processor_it_says_that_it_guessed_and_finds_the_longest_text():
    models, notes = init(small.save("m", small.model("RobertaModel", **{**small.BERT, "pad_token_id": 1})))
    assert "guessed from config.json" in notes
    assert models["m"]["profiles"]["default"]["tokens"] == [1, 22, 22]


def test_an_output_with_no_trained_weights_is_left_out():
    small.save("m", transformers.BertModel(transformers.BertConfig(**small.BERT), add_pooling_layer=False))
    assert init("m")[0]["m"]["outputs"] == ["last_hidden_state"]


@pytest.mark.parametrize(
    ("processor", "shape"),
    [
        ({"image_processor_type": "ViTImageProcessor", "size": {"height": 40, "width": 24}}, [40, 24]),
        ({"image_processor_type": "GLPNImageProcessor", "size_divisor": 32}, ["32*height", "32*width"]),
    ],
)
def test_the_axes_that_a_processor_varies_are_dynamic(processor, shape):
    small.save("m", small.model("ResNetForImageClassification", embedding_size=4, hidden_sizes=[8], depths=[1]))
    Path("m/preprocessor_config.json").write_text(json.dumps(processor))
    assert init("m")[0]["m"]["inputs"]["pixel_values"]["shape"] == ["batch", 3, *shape]


@pytest.mark.parametrize("name", small.GENERATORS)
def test_a_greedy_loop_over_the_parts_gives_the_tokens_of_generate(name):
    expected = small.save_generator(name)
    models, notes = init(name)
    assert (list(models), notes) == ([f"{name}-encoder", f"{name}-decoder"] if name in ("t5", "bart") else [name], "")
    assert "past.{0..1}.{key,value}" in list(models.values())[-1]["inputs"]
    assert greedy().generate(name, small.TEXTS, small.STEPS, Source) == expected


def test_a_model_that_is_joined_from_two_has_both_parts():
    halves = [transformers.BertConfig(**small.BERT) for _ in range(2)]
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves)
    models, _ = init(small.save("m", transformers.EncoderDecoderModel(config), small.tokenizer(*PAIR)))
    assert list(models) == ["m-encoder", "m-decoder"]


def test_an_encoder_with_no_config_of_its_own():
    sizes = {key: value for key, value in small.BART.items() if key != "vocab_size"}
    model = small.model("FSMTForConditionalGeneration", **sizes, src_vocab_size=64, tgt_vocab_size=64)
    models, notes = init(small.save("m", model, small.tokenizer()))
    assert next(iter(models.values()))["inputs"]["input_ids"]["range"] == [0, 63]
    assert "ran on none" not in notes


def test_a_decoder_must_be_given_every_layer():
    small.save("m", small.model("T5ForConditionalGeneration", **small.T5), small.tokenizer())
    inputs = init("m")[0]["m-decoder"]["inputs"]
    inputs["cross.0.{key,value}"] = inputs.pop("cross.{0..1}.{key,value}")
    rewrite("m-decoder", inputs=inputs, huggingface={"repo": "m", "task": "decoder"})
    decoder = Source("m-decoder")
    feed = {
        each.name: np.ones([2 if isinstance(d, str) else d for d in each.shape], each.dtype) for each in decoder.inputs
    }
    with pytest.raises(StepError, match=r"write `cross\.\{0\.\.1\}"):
        decoder(feed)


def test_a_model_with_another_kind_of_state_is_written_whole():
    small.save("m", small.model("MambaForCausalLM", **small.TEXT, hidden_size=8, num_hidden_layers=1))
    models, notes = init("m")
    assert "task" not in models["m"]["huggingface"]
    assert "each step takes the whole text" in notes


@pytest.mark.parametrize(("family", "settings"), [("Bart", small.BART), ("T5", small.T5)])
def test_a_classifier_that_reads_the_end_of_text(family, settings):
    model = small.model(f"{family}ForSequenceClassification", **settings)
    init(small.save("m", model, small.tokenizer()))
    inputs = small.tokenizer()(["w1 </s> w2 w3 </s>", "w4 </s> </s>"], padding=True, return_tensors="pt")
    assert_same(Source("m")(inputs)["logits"], model(**inputs).logits)


def save_stages(*stages):
    """Each stage after the first is its kind, its config and its weights."""
    model = small.model("BertModel", **small.BERT)
    small.save("m", model, small.tokenizer())
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, weights) in enumerate(stages, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config:
            Path(f"m/{index}_{kind}").mkdir()
            Path(f"m/{index}_{kind}/config.json").write_text(json.dumps(config))
        if weights:
            torch.save(weights, f"m/{index}_{kind}/pytorch_model.bin")
    Path("m/modules.json").write_text(json.dumps(listed))
    return model


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_embedding_has_its_pooling_dense_layer_and_normalisation(side):
    flags = {f"pooling_mode_{mode}": True for mode in ("cls_token", "max_tokens", "mean_tokens", "lasttoken")}
    weights = {"linear.weight": torch.randn(5, 128), "linear.bias": torch.randn(5)}
    dense = {"in_features": 128, "out_features": 5, "activation_function": "torch.nn.modules.activation.Softsign"}
    model = save_stages(("Pooling", flags, None), ("Dense", dense, weights), ("Normalize", None, None))
    assert init("m")[0]["m"]["huggingface"]["task"] == "embedding"
    inputs = texts(side=side)
    expected = []
    for states, mask in zip(model(**inputs).last_hidden_state, inputs["attention_mask"], strict=True):
        own = states[mask == 1]
        pooled = torch.cat([own[0], own.amax(0), own.mean(0), own[-1]])
        row = torch.nn.functional.softsign(weights["linear.weight"] @ pooled + weights["linear.bias"])
        expected.append(row / row.norm())
    assert_same(Source("m")(inputs)["embedding"], torch.stack(expected))


def test_a_stage_that_is_not_known_is_never_skipped():
    save_stages(("Pooling", {"pooling_mode": "mean"}, None), ("SparseAutoEncoder", None, None))
    with pytest.raises(StepError, match="can't rebuild the stage SparseAutoEncoder"):
        init("m")


@needs("sentence_transformers")
@pytest.mark.parametrize("base", [("BertModel", small.BERT), ("T5EncoderModel", small.T5), ("LlamaModel", small.LLAMA)])
def test_an_embedding_is_that_of_sentence_transformers(base):
    from sentence_transformers import SentenceTransformer, models

    transformer = models.Transformer(small.save("base", small.model(base[0], **base[1]), small.tokenizer()))
    pooling = models.Pooling(32, ("weightedmean", "mean_sqrt_len_tokens", "cls"))
    stages = [transformer, pooling, models.Dense(96, 8), models.LayerNorm(8), models.Normalize()]
    SentenceTransformer(modules=stages, device="cpu", truncate_dim=6).save("m", create_model_card=False)
    init("m")
    assert_same(Source("m")(texts())["embedding"], SentenceTransformer("m", device="cpu").encode(small.TEXTS))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": ""}, "has no config.json and no ONNX file"),
        ({"config.json": "{"}, "config.json is not JSON"),
        ({"config.json": '{"model_type": "new"}'}, "does not know the `model_type`"),
        ({"config.json": '{"model_type": "bert", "auto_map": {"AutoModel": "own.Own"}}'}, "runs code of its own"),
        ({"model_index.json": "{}", "unet/config.json": "{}", "vae/config.json": "{}"}, "--subfolder unet or vae"),
        ({"a.onnx": "", "b.onnx": "", "b_int8.onnx": ""}, r"several ONNX files \(a.onnx, b.onnx\)"),
        ({"adapter_config.json": "{}"}, "no `base_model_name_or_path`"),
    ],
)
def test_a_folder_that_is_no_model_gets_one_line(files, message):
    for name, content in files.items():
        Path("m", name).parent.mkdir(parents=True, exist_ok=True)
        Path("m", name).write_text(content)
    with pytest.raises(StepError, match=message) as raised:
        init("m")
    assert "\n" not in str(raised.value)


@needs("peft")
def test_an_adapter_is_merged_with_its_own_head():
    import peft

    small.save("base", small.model("BertModel", **small.BERT), small.tokenizer(*PAIR))
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    source = init(small.save("m", tuned))[0]["m"]["huggingface"]
    assert (source["repo"], source["adapter"], source["args"]) == ("base", "m", {"num_labels": 3})
    merged = Source("m")
    assert_same(merged(texts(*PAIR))["logits"], tuned(**texts(*PAIR)).logits)
    assert not any("lora" in name for name in merged._flat.state_dict())

    rewrite("m", huggingface={"repo": "base", "adapter": "m"})
    with pytest.raises(StepError, match="does not fit BertModel"):
        Source("m")


@needs("diffusers")
def test_the_parts_of_a_diffusers_pipeline():
    import diffusers

    sizes = {"sample_size": 8, "block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    unet = diffusers.UNet2DConditionModel(**sizes, **blocks, cross_attention_dim=32, attention_head_dim=2).eval()
    vae = diffusers.AutoencoderKL(**sizes).eval()
    small.save("pipe/unet", unet)
    small.save("pipe/vae", vae)
    small.save("pipe/text_encoder", small.model("CLIPTextModel", **small.BERT))
    small.save("pipe/tokenizer", small.tokenizer())
    Path("pipe/model_index.json").write_text("{}")
    latents = torch.randn(2, 4, 8, 8)

    init("pipe", subfolder="unet")
    rewrite("pipe-unet", huggingface={"repo": "pipe", "subfolder": "unet"})  # its class is found by itself
    feed = {"latents": latents, "timestep": torch.tensor([5.0, 700]), "encoder_hidden_states": torch.randn(2, 77, 32)}
    assert_same(Source("pipe-unet")(feed)["sample"], unet(*feed.values()).sample)
    init("pipe/vae")
    assert_same(Source("pipe-vae")({"latents": latents})["sample"], vae.decode(latents).sample)
    assert init("pipe/text_encoder")[1] == ""  # its tokenizer is found


@needs("timm")
@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_a_timm_folder_has_its_size_and_its_preprocessing(crop_mode):
    import skimage.data
    import timm
    from PIL import Image

    args = {"depth": 1, "img_size": 32, "num_classes": 3}
    model = timm.create_model("vit_tiny_patch16_224", pretrained_cfg_overlay={"crop_mode": crop_mode}, **args).eval()
    timm.models._hub.save_for_hf(model, "m", model_args=args, safe_serialization=True)
    written = init("m")[0]["m"]
    assert (written["timm"], written["inputs"]["images"]["shape"]) == ("m", ["batch", 3, 32, 32])

    photograph = Image.fromarray(skimage.data.chelsea())
    transform = timm.data.create_transform(**{**timm.data.resolve_model_data_config(model), "input_size": (3, 32, 32)})
    pixels = transform(photograph)
    inputs = [{"name": "images", **written["inputs"]["images"]}]
    assert_same(ImageTransform(written["preprocess"]["image"], inputs)(photograph), pixels)
    assert_same(hub.picture_processor(location("m").processor(None), inputs)(photograph)["images"], pixels)
    assert_same(Source("m")({"images": pixels[None]})["logits"], model(pixels[None]))


@needs("timm")
def test_a_name_of_timm_with_fine_tuned_weights():
    import timm

    model = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save({"state_dict": model.state_dict(), "epoch": 3}, "tuned.pt")
    (name,) = init("test_resnet", weights="tuned.pt", num_classes=3)[0]
    assert location(name).fetch_task() is None
    pixels = torch.randn(2, 3, 160, 160)
    assert_same(Source(name)({"images": pixels})["logits"], model(pixels))
    with pytest.raises(StepError, match=r"did you mean resnet18\.a1_in1k"):
        init("resnet18.a1_in1x")
