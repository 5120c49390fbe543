"""Greedy decoding over the engines that `enginebuild init NAME` and `enginebuild make` give. Run it beside build/:

    python greedy.py distilbert/distilgpt2 "The capital of France is"
    python greedy.py google-t5/t5-small "translate English to German: The house is small."
    python greedy.py openai/whisper-tiny speech.flac

The cache goes through numpy here, which is simple and slow. Pass CUDA tensors, and it stays on the GPU.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import transformers

import enginebuild


def decode(decoder, prompt, from_encoder, settings, steps, mask=None):
    """The tokens that follow each row of `prompt`. `mask` is 0 where a shorter prompt is padded, on its left."""
    takes = {tensor.name: tensor for tensor in decoder.inputs}
    feed = {name: array for name, array in from_encoder.items() if name in takes}
    for name, tensor in takes.items():
        if name.startswith("past."):  # the first step is like any other, with a cache of no tokens
            _, heads, _, width = tensor.shape
            feed[name] = np.zeros((len(prompt), heads, 0, width), tensor.dtype)
    mask = np.ones_like(prompt) if mask is None else mask
    ends = np.atleast_1d(settings.eos_token_id).tolist()
    rows = [[] for _ in prompt]
    tokens = prompt
    for step in range(steps):
        feed["input_ids"] = tokens
        if "attention_mask" in takes:
            feed["attention_mask"] = mask
        outputs = decoder(feed)
        feed |= {name.replace("present", "past"): array for name, array in outputs.items() if name != "logits"}

        scores = outputs["logits"][:, -1]
        scores[:, settings.suppress_tokens or []] = -np.inf
        if step == 0:
            scores[:, settings.begin_suppress_tokens or []] = -np.inf
        tokens = scores.argmax(-1)[:, None]
        mask = np.concatenate([mask, np.ones_like(tokens)], axis=1)
        for row, token in zip(rows, tokens[:, 0].tolist(), strict=True):
            if not row or row[-1] not in ends:
                row.append(token)
        if all(row[-1] in ends for row in rows):
            break
    return rows


def encode(encoder, inputs):
    """All that a decoder may take from its encoder, by the decoder's names."""
    outputs = encoder({tensor.name: inputs[tensor.name] for tensor in encoder.inputs})
    return {
        **outputs,
        "encoder_hidden_states": outputs["last_hidden_state"],
        "encoder_attention_mask": inputs.get("attention_mask"),
    }


def load_built(name):
    return enginebuild.load_engine(f"build/{name}/{name}.fp16.default.engine")


def generate(repo, given, steps, load=load_built):
    """The new tokens for each of `given`: texts, or for Whisper, files of English speech at 16 kHz."""
    name = re.sub(r"[^\w-]+", "-", Path(repo).name.lower())
    config = transformers.AutoConfig.from_pretrained(repo)
    settings = transformers.GenerationConfig.from_pretrained(repo)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if not config.is_encoder_decoder:
        tokenizer.padding_side = "left"
        prompt = tokenizer(given, padding=True, return_tensors="np")
        return decode(load(name), prompt["input_ids"], {}, settings, steps, prompt["attention_mask"])

    if config.model_type == "whisper":
        import soundfile

        sounds, rates = zip(*map(soundfile.read, given), strict=True)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(repo)
        inputs = extractor(list(sounds), sampling_rate=rates[0], return_tensors="np")
        tokenizer.set_prefix_tokens(language="en", task="transcribe")
        start = tokenizer.prefix_tokens
    else:
        inputs = tokenizer(given, padding=True, return_tensors="np")
        start = [settings.decoder_start_token_id]
    from_encoder = encode(load(f"{name}-encoder"), inputs)
    return decode(load(f"{name}-decoder"), np.array([start] * len(given)), from_encoder, settings, steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repo", help="the name or the folder that `init` was given")
    parser.add_argument("given", nargs="+", help="up to four texts, or sound files")
    parser.add_argument("--steps", type=int, default=32, help="the most tokens to add")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.repo)
    for row in generate(args.repo, args.given, args.steps):
        print(tokenizer.decode(row, skip_special_tokens=True))
