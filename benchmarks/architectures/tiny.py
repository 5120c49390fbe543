"""Save an architecture of transformers or timm as a small model with seeded weights, as its publisher would save it.

Sizes are found by the names of a config's settings. Nothing here knows a single architecture.
"""

import contextlib
import inspect
import re
import string
import sys
from pathlib import Path
from unittest import mock

import timm
import tokenizers
import torch
import transformers
from transformers.models.auto import feature_extraction_auto, modeling_auto

TASKS = {
    "pictures": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "speech to text": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "CTC": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "text to text": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked LM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}
"""A model type is made with the head of the first of these that has it."""

MOST_WEIGHTS = 12_000_000
MOST_MODULES = 260
VOCABULARY = 128
POSITIONS = 128
SIDE = 64
CLASSES = 10

_SIZES = {
    r"max_position_embeddings|n_positions|max_target_positions|max_seq_len|context_length": POSITIONS,
    r"(attention_|output_)?hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|(\w+_)?embedding_(size|dim)": 32,
    r"word_embed_proj_dim|(true|pooler)_hidden_size|intra_bottleneck_size|lru_width": 32,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|dff|dim_ff|d_inner|n_inner|hidden_dim": 64,
    r"(\w+_)?(attention_heads|n_heads?)|num_(en|de)coder_attention_heads|num_heads|\w*num_(key|value)_heads": 2,
    r"(\w+_)?(key_value_heads|kv_heads)": 2,
    r"(\w+_)?head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size|\w+_lora_rank": 16,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"(attn|expert)_layer_period": 2,
    r"(attn|expert)_layer_offset": 1,
    r"(ssm_)?state_size|mamba_d_state": 4,
    r"(mamba_)?chunk_size|sliding_window": 16,
    r"num_conv_pos_embedding(s|_groups)": 4,
}
"""What a setting with such a name is lowered to. Where several match, the last wins."""
_WHERE_UNSET = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "attn_layer_indices": [1]}
_LAYERS = r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers"
_KINDS = ("layer_types", "mlp_layer_types", "layers_block_type")
_SECOND_KIND = ("first_k_dense_replace", "num_dense_layers", "attn_layer_offset", "attn_layer_indices")
_DEPTHS = r"depths?|layers|stages|num_blocks|blocks|num_block_repeats"
_WIDTHS = r"embed_dims?|dims|hidden_sizes"
_SIZE_WORDS = "test atto zepto femto pico nano xxs xxtiny xtiny xs tiny ti t 10 18 b0 s0 m0 small s mini base"
"""In the name of a model of timm, the smallest first."""


class NotSmall(Exception):
    """These rules don't give a small model that runs in PyTorch."""


def save(library: str, name: str, folder: Path) -> None:
    save_at = _save_timm if library == "timm" else _save_transformers
    for shrinking in ("depth and width", "depth"):
        with contextlib.suppress(Exception):  # the widths of a model of pictures may have to suit each other
            return save_at(name, folder, shrinking)
    return save_at(name, folder, "")


def task_of(model_type: str) -> str:
    return next(task for task, names in TASKS.items() if model_type in names)


def smallest_of_family(family: str) -> str | None:
    """Going by its name, the smallest published model of a module of timm."""
    words = _SIZE_WORDS.split()

    def rank(name: str) -> tuple[int, list[int], str]:
        parts = re.findall(r"[a-z]\d\b|[a-z]+|\d+", name.replace("_", " "))
        known = [words.index(part) for part in parts if part in words]
        return min(known, default=len(words)), [int(part) for part in parts if part.isdigit()], name

    return min(
        {name.partition(".")[0] for name in timm.list_models(module=family, pretrained=True)}, key=rank, default=None
    )


def _save_transformers(model_type: str, folder: Path, shrinking: str) -> None:
    task = task_of(model_type)
    class_name = TASKS[task][model_type]
    model_class = getattr(transformers, class_name if isinstance(class_name, str) else class_name[0])
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict()
    if task != "pictures":
        settings = _small_settings(defaults)
    elif "num_hidden_layers" in defaults and not {"hidden_sizes", "depths"} & set(defaults):
        settings = _small_settings(defaults) | {"image_size": SIDE, "num_labels": CLASSES}
    else:
        settings = _small_stages(defaults, shrinking) | {"num_labels": CLASSES}
    config = config_class(**settings)
    model = _if_small(lambda: model_class(config))

    if task == "pictures":
        side = getattr(config, "image_size", SIDE)
        height, width = side if isinstance(side, list | tuple) else (side, side)
        processor = transformers.ViTImageProcessor(size={"height": height, "width": width})
        given = {"pixel_values": torch.randn(4, 3, height, width)}
    elif task in ("CTC", "speech to text"):
        processor = getattr(transformers, feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES[model_type])()
        given = dict(processor(torch.randn(16000).numpy(), sampling_rate=16000, return_tensors="pt"))
    else:
        processor = _tokenizer(has_types=getattr(config, "type_vocab_size", 0) > 1)
        given = {"input_ids": torch.randint(5, VOCABULARY, (2, 16))}
    if config.is_encoder_decoder:
        given["decoder_input_ids"] = torch.randint(5, VOCABULARY, (len(next(iter(given.values()))), 4))
    _settle(model, lambda: model(**given).logits)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _small_stages(defaults: dict, shrinking: str) -> dict:
    """For a model of pictures: one block in each stage, and a quarter of each width."""
    settings = {}
    for name, value in defaults.items():
        if "depth" in shrinking and re.fullmatch(_DEPTHS, name):
            settings |= _mapped(name, value, lambda count: min(count, 1))
        if "width" in shrinking and re.fullmatch(_WIDTHS, name):
            settings |= _mapped(name, value, lambda width: width // 4)
    return settings


def _mapped(name: str, value: object, change) -> dict:
    if type(value) is int:
        return {name: change(value)}
    if isinstance(value, list | tuple) and all(type(each) is int for each in value):
        return {name: [change(each) for each in value]}
    return {}


def _small_settings(defaults: dict) -> dict:
    """For a stack of like layers."""
    settings = {}
    for name, value in defaults.items():
        if type(value) is int and name.endswith(("_token_id", "_index")) and value >= VOCABULARY:
            settings[name] = 1 + sorted(("pad", "bos", "eos", name[:3])).index(name[:3])
        elif re.fullmatch(r"(\w+_)?vocab_size", name):
            settings[name] = VOCABULARY
        elif value is None and name in _WHERE_UNSET:
            settings[name] = _WHERE_UNSET[name]
        elif type(value) is int:
            for size in (size for names, size in _SIZES.items() if re.fullmatch(names, name)):
                settings[name] = min(value, size)
        elif name.endswith("_token_id") and isinstance(value, list):
            settings[name] = [2]
        elif name == "conv_dim":
            settings[name] = [16] * len(value)

    # One layer of each kind, and one of experts after a dense one.
    kinds = {name: list(dict.fromkeys(defaults[name])) for name in _KINDS if isinstance(defaults.get(name), list)}
    has_second_kind = any(settings.get(name) for name in _SECOND_KIND)
    layers = max([2 if has_second_kind else 1, *map(len, kinds.values())])
    settings |= {name: layers for name, value in defaults.items() if re.fullmatch(_LAYERS, name) and type(value) is int}
    settings |= {name: (each * layers)[:layers] for name, each in kinds.items()}
    if "qk_rope_head_dim" in settings:  # these are worked out from it
        settings = {name: value for name, value in settings.items() if name not in ("head_dim", "qk_head_dim")}
    elif (
        settings.get("num_key_value_heads") and (defaults["num_key_value_heads"] or 1) < defaults["num_attention_heads"]
    ):
        settings["num_key_value_heads"] = 1
    if "expand" in defaults and "num_heads" in settings:  # the heads of a state space layer span its wider inside
        settings["num_heads"] *= defaults["expand"]
    if "mamba_expand" in defaults and "mamba_n_heads" in settings:
        settings["mamba_n_heads"] *= defaults["mamba_expand"]
        settings["mamba_d_head"] = 16
    return settings


def _tokenizer(has_types: bool) -> transformers.PreTrainedTokenizerFast:
    words = ["<unk>", "<pad>", "<s>", "</s>", *string.ascii_letters]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="$A", pair="$A $B:1")
    names = ["input_ids", "token_type_ids", "attention_mask"] if has_types else ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>", model_input_names=names, model_max_length=64
    )


def _save_timm(name: str, folder: Path, shrinking: str) -> None:
    args = _small_stages(_timm_arguments(name), shrinking) | {"num_classes": CLASSES}
    model = _if_small(lambda: timm.create_model(name, **args))
    if not model.pretrained_cfg.get("fixed_input_size"):
        side = max([SIDE, *model.pretrained_cfg.get("min_input_size", ())])
        model.pretrained_cfg["input_size"] = (3, side, side)
    _settle(model, lambda: model(torch.randn(4, *model.pretrained_cfg["input_size"])))
    timm.models.save_for_hf(model, folder, model_args=args, safe_serialization=True)


def _timm_arguments(name: str) -> dict:
    """What timm passes to the model's class."""
    family = sys.modules[inspect.unwrap(timm.models.model_entrypoint(name)).__module__]
    with mock.patch.object(family, "build_model_with_cfg") as build:
        timm.models.model_entrypoint(name)()
    return build.call_args.kwargs


def _if_small(make) -> torch.nn.Module:
    with torch.device("meta"), mock.patch.object(torch, "linspace", _on_cpu(torch.linspace)):
        outline = make()
    weights = sum(parameter.numel() for parameter in outline.parameters())
    modules = sum(not any(module.children()) for module in outline.modules())
    if weights > MOST_WEIGHTS or modules > MOST_MODULES:
        raise NotSmall(f"{weights:,} weights in {modules} layers")
    torch.manual_seed(0)
    return make()


def _on_cpu(function):
    """Models read their drop rates from a linspace, which has no values on the meta device."""
    return lambda *args, **kwargs: function(*args, **{**kwargs, "device": "cpu"})


@torch.no_grad()
def _settle(model: torch.nn.Module, run) -> None:
    """Make fresh weights behave as trained ones do: no layer is all zeros, and batch norms know their inputs."""
    for name, parameter in model.named_parameters():
        if not name.endswith("bias") and parameter.is_floating_point() and not parameter.any():
            parameter.normal_(std=0.1)
    model.eval()
    norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train()
        norm.momentum = 1.0
    if norms:
        run()
    model.eval()
    if not run().isfinite().all():
        raise NotSmall("its outputs are not finite")
