"""The parts of a model that generates text: a decoder with its cache, and its encoder if it has one.

The cache's shapes are read from a first step. Two steps are then compared with one call of the whole model, since a
model with another kind of state may take our cache and ignore it.
"""

from typing import Any

import numpy as np

from enginebuild.accuracy.cases import Arrays
from enginebuild.common import shapes
from enginebuild.common.contracts import GuessedInput, GuessedModel
from enginebuild.guessing.inputs import Guess, floats, integers, setting
from enginebuild.guessing.trial import Failed, Trial
from enginebuild.pytorch.sources.tasks import generation

_BATCH = [1, 1, 4]
_MOST_POSITIONS = 1024
_MOST_NEW_AFTER_ENCODER = 16
"""Such a decoder's prompt is a few tokens that choose a language or a task."""
_FIRST_STEP = 3
_SECOND_STEP = 2
_TOLERANCE = 1e-3


def of_decoder_only(model: Any, vocabulary: int) -> list[GuessedModel]:
    """Raises Failed if the model's state is no KV cache."""
    guess = Guess([integers("input_ids", 0, vocabulary - 1, "batch", "new")], {"batch": _BATCH})
    if "attention_mask" in generation.arguments(model):
        guess.inputs.append(integers("attention_mask", 1, 1, "batch", "past+new"))
    tokens = _tokens(vocabulary)
    whole = Trial(model, {"kwargs": {"use_cache": False}}).run({"input_ids": tokens})
    return [_decoder(model, guess, {}, tokens, whole["logits"])]


def of_encoder_decoder(model: Any, guesses: list[Guess], vocabulary: int) -> list[GuessedModel]:
    """`guesses` are at the encoder's inputs. Raises Failed if the decoder's state is no KV cache."""
    guess, _ = Trial(generation.Encoder(model, with_cross=False)).settle(guesses)
    guess.ranges["batch"] = _BATCH
    try:
        return _both_parts(model, guess, vocabulary, with_cross=True)
    except Failed as error:
        print(f"the decoder does not keep its cross-attention: {error}")
        return _both_parts(model, guess, vocabulary, with_cross=False)


def _both_parts(model: Any, guess: Guess, vocabulary: int, with_cross: bool) -> list[GuessedModel]:
    trial = Trial(generation.Encoder(model, with_cross))
    arrays = trial.arrays(guess)
    arrays.pop("token_type_ids", None)  # `generate` gives them to the encoder, but the whole model may not take them
    encoded = trial.run(arrays)
    encoder = guess.as_model(list(encoded))
    encoder["part"] = "encoder"
    encoder["source"] = {"task": "encoder"}

    corners = [trial.arrays(guess, {**sizes, "batch": 1}) for sizes in shapes.corners(guess.ranges)]
    lengths = [trial.run(each)["last_hidden_state"].shape[1] for each in corners]
    length_name = "tokens" if "input_ids" in arrays else "frames"
    length: shapes.Dim = length_name if len(set(lengths)) > 1 else lengths[0]
    decoder = Guess([integers("input_ids", 0, vocabulary - 1, "batch", "new")], {"batch": _BATCH, length_name: lengths})
    given: Arrays = {}
    if "attention_mask" in arrays and lengths == [each["attention_mask"].shape[1] for each in corners]:
        decoder.inputs.append(integers("encoder_attention_mask", 1, 1, "batch", length))
        given["encoder_attention_mask"] = arrays["attention_mask"]
    elif "attention_mask" in arrays:
        decoder.notes.append("the decoder takes no mask, so the rows of a batch must have one length")
    if with_cross:
        cross = {name: array for name, array in encoded.items() if name.startswith("cross.")}
        decoder.inputs += [_cache_input(name, array, length) for name, array in cross.items()]
        given |= cross
    else:
        given["encoder_hidden_states"] = encoded["last_hidden_state"]
        decoder.inputs.append(floats("encoder_hidden_states", "batch", length, encoded["last_hidden_state"].shape[2]))

    tokens = _tokens(vocabulary)
    whole = Trial(model, {"kwargs": {"use_cache": False}}).run({**arrays, "decoder_input_ids": tokens})
    return [encoder, {**_decoder(model, decoder, given, tokens, whole["logits"]), "part": "decoder"}]


def _decoder(model: Any, guess: Guess, given: Arrays, tokens: Any, expected: Any) -> GuessedModel:
    """Add the cache to `guess`. `given` are the inputs from the encoder, and `expected` the logits of `tokens`."""
    trial = Trial(generation.Decoder(model))

    def step(start: int, stop: int, past: Arrays) -> Arrays:
        arrays = {"input_ids": tokens[:, start:stop], **given, **past}
        if "attention_mask" in guess.names:
            arrays["attention_mask"] = np.ones_like(tokens[:, :stop])
        return trial.run(arrays)

    layout = _as_past(step(0, _FIRST_STEP, {}))
    if any(array.ndim != 4 or array.shape[2] != _FIRST_STEP for array in layout.values()):
        raise Failed("its cache does not have one entry for each token")
    first = step(0, _FIRST_STEP, {name: array[:, :, :0] for name, array in layout.items()})
    second = step(_FIRST_STEP, _FIRST_STEP + _SECOND_STEP, _as_past(first))
    logits = np.concatenate([first["logits"], second["logits"]], axis=1)
    if logits.shape != expected.shape or not _is_close(logits, expected):
        raise Failed("two steps with a KV cache give other logits than one call")

    guess.inputs += [_cache_input(name, array, "past") for name, array in layout.items()]
    guess.ranges |= {"new": [1, 1, 1], "past": [0, 0, 0]}
    positions = _positions(model, trial, guess)
    new = max(positions // 4, 2)
    if model.config.is_encoder_decoder:
        new = min(new, _MOST_NEW_AFTER_ENCODER)
    guess = guess.with_range("new", 1, 1, new).with_range("past", 0, min(128, positions // 2), positions - new)
    return {**guess.only(guess.names).as_model(list(second)), "source": {"task": "decoder"}}


def _positions(model: Any, trial: Trial, guess: Guess) -> int:
    """How many tokens, old and new, the decoder is seen to take."""
    config = model.config.get_text_config(decoder=True)
    stated = setting(config, "max_target_positions", "max_position_embeddings", "max_seq_len") or _MOST_POSITIONS
    most = min(stated, _MOST_POSITIONS)
    least = shapes.corners(guess.ranges)[0]
    for positions in (most, most - 2, most // 2, most // 4, most // 8):
        if positions > 2 and trial.runs(guess, {**least, "past": positions - 1}):
            return int(positions)
    raise Failed("it fails on a long cache")


def _tokens(vocabulary: int) -> Any:
    """Two rows. The ids at either end of a vocabulary, such as that of padding, may be treated apart."""
    return np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2, (2, _FIRST_STEP + _SECOND_STEP))


def _as_past(outputs: Arrays) -> Arrays:
    return {name.replace("present", "past", 1): array for name, array in outputs.items() if name != "logits"}


def _cache_input(name: str, array: Any, length: shapes.Dim) -> GuessedInput:
    return floats(name, "batch", array.shape[1], length, array.shape[-1])


def _is_close(actual: Any, expected: Any) -> bool:
    finite = np.isfinite(expected)
    return bool(
        finite.any() and np.linalg.norm((actual - expected)[finite]) <= _TOLERANCE * np.linalg.norm(expected[finite])
    )
