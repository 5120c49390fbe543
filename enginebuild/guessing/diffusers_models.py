"""Describe a part of a diffusers pipeline. It has no processor, so its inputs come from its config."""

import inspect
from typing import Any

from enginebuild.common import repository
from enginebuild.common.contracts import DescribeParams, FoundRepository, GuessedInput, GuessedModel
from enginebuild.common.settings import CallSettings
from enginebuild.core.job import Job
from enginebuild.guessing import heads
from enginebuild.guessing.inputs import SMALL_BATCH, Guess, floats, integers, setting
from enginebuild.guessing.trial import Failed, Trial

_PROMPT_TOKENS = 77
_TIME_IDS = 6
"""The original size, the corner of the crop and the final size, which SDXL is told."""


def describe(found: FoundRepository, job: Job[DescribeParams]) -> GuessedModel:
    class_name = repository.read_json(found["files"], "config.json")["_class_name"]
    source: dict[str, object] = {"class": f"diffusers.{class_name}"}
    if args := job.params.get("args"):
        source["args"] = args
    model = heads.load_source(found, source, job).module
    call: CallSettings = {}
    notes = []
    if hasattr(model, "decode"):
        call["method"] = "decode"
        inputs = [_latents(model.config)]
        notes.append("this is the half that decodes latents to pictures; `call.method` chooses another")
    else:
        inputs = _denoiser_inputs(model)
    guess = Guess(inputs, {"batch": SMALL_BATCH}, notes)
    try:
        guess, outputs = Trial(model, call).settle([guess])
    except Failed as error:
        outputs = {}
        guess.notes.append(f"it ran on none of the inputs tried, so correct `inputs`; it says: {error}")
    # An input and an output can't share a name, and diffusers calls both `sample`.
    for each in guess.inputs[:1]:
        each["name"] = "latents"
    return {**guess.as_model(list(outputs)), "source": source, "call": call}


def _sides(config: Any) -> list[int]:
    size = setting(config, "sample_size") or 64
    return list(size) if isinstance(size, list | tuple) else [size, size]


def _latents(config: Any) -> GuessedInput:
    """Each block of an autoencoder but the last halves the picture."""
    blocks = setting(config, "block_out_channels", "decoder_block_out_channels") or [0]
    sides = [side // 2 ** (len(blocks) - 1) for side in _sides(config)]
    return floats("z", "batch", setting(config, "vq_embed_dim", "latent_channels") or 4, *sides)


def _denoiser_inputs(model: Any) -> list[GuessedInput]:
    config = model.config
    arguments = list(inspect.signature(model.forward).parameters)
    inputs = [floats(arguments[0], "batch", setting(config, "in_channels") or 4, *_sides(config))]
    if "timestep" in arguments:
        inputs.append({**floats("timestep", "batch"), "range": [0, 999]})
    text_width = setting(config, "encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim")
    if "encoder_hidden_states" in arguments and isinstance(text_width, int):
        inputs.append(floats("encoder_hidden_states", "batch", _PROMPT_TOKENS, text_width))
    if "pooled_projections" in arguments and (width := setting(config, "pooled_projection_dim")):
        inputs.append(floats("pooled_projections", "batch", width))
    if "timestep_cond" in arguments and (width := setting(config, "time_cond_proj_dim")):
        inputs.append(floats("timestep_cond", "batch", width))
    if "class_labels" in arguments and (classes := setting(config, "num_class_embeds", "num_embeds_ada_norm")):
        inputs.append(integers("class_labels", 0, classes - 1, "batch"))
    if setting(config, "addition_embed_type") == "text_time":
        width = config.projection_class_embeddings_input_dim - _TIME_IDS * config.addition_time_embed_dim
        inputs.append(floats("added_cond_kwargs.text_embeds", "batch", width))
        inputs.append({**floats("added_cond_kwargs.time_ids", "batch", _TIME_IDS), "range": [0, 1024]})
    return inputs
