"""Describe a model of transformers: the head from its config, and the inputs from its processor."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import transformers

from enginebuild.accuracy.cases import Arrays
from enginebuild.common import faults, repository, words
from enginebuild.common.contracts import DescribeParams, FoundRepository, GuessedModel
from enginebuild.common.settings import HubFiles
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.guessing import configs, decoders, heads, processors
from enginebuild.guessing.inputs import MAIN_INPUTS, Guess, TextLimits, integers, joined, setting
from enginebuild.guessing.trial import Failed, Trial
from enginebuild.pytorch import call
from enginebuild.pytorch.sources.tasks import classifying, embedding, generation

_BYTES = 256
"""The vocabulary of a model that reads characters, and so states none."""
_INNER_OUTPUTS = r".*hidden_state.*|(enc|intermediate|init)_.*|.*loss"
"""What a model with a head returns beside its answer."""


def describe(found: FoundRepository, job: Job[DescribeParams]) -> list[GuessedModel]:
    head = heads.load(found, job)
    describer = _Describer(head, found)
    models = describer.models()
    for model in models:
        model["source"] = {**head.source, **model.get("source", {})}
    models[0]["notes"] = [*head.notes, *models[0].get("notes", [])]
    return models


class _Describer:
    """Chooses between an embedding, the parts that generate text, and the class as it is."""

    def __init__(self, head: heads.Head, found: FoundRepository) -> None:
        self._head = head
        self._model = head.model
        self._found = found
        self._label = repository.label(found["files"])

    def models(self) -> list[GuessedModel]:
        model = self._model
        if isinstance(model, embedding.Embedder):
            described = self._as_it_is(Trial(model), self._guesses(model.model, ["input_ids"]))
            described["notes"] += _prompt_notes(self._found["files"])
            return [described]
        if isinstance(model, classifying.EndOfTextClassifier):
            guesses = self._guesses(model.model, ["input_ids"])
            return [self._as_it_is(Trial(model), [guess.only(generation.arguments(model)) for guess in guesses])]
        if not model.can_generate():
            return [self._whole()]
        try:
            return self._parts()
        except StepError as error:  # Failed among them
            print(f"with a KV cache: {error}")
            described = self._whole()
            described["notes"].append("it does not run with a plain KV cache, so each step takes the whole text")
            return [described]

    def _parts(self) -> list[GuessedModel]:
        model = self._model
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        if model.config.is_encoder_decoder:
            encoder = model.get_encoder()
            main_inputs = _main_inputs(encoder)
            parts = decoders.of_encoder_decoder(model, self._guesses(encoder, main_inputs[:1]), vocabulary)
        else:
            main_inputs = _main_inputs(model)
            parts = decoders.of_decoder_only(model, vocabulary)
        if left_out := [name for name in main_inputs if name not in (each["name"] for each in parts[0]["inputs"])]:
            parts[0]["notes"].append(f"this is only a part of the model: it does not take {', '.join(left_out)}")
        return parts

    def _whole(self) -> GuessedModel:
        model = self._model
        main_inputs = _main_inputs(model)
        guesses = self._guesses(model, main_inputs)
        if len(main_inputs) > 1:
            alone = f"this is only a part of the model: it does not take {', '.join(main_inputs[1:])}"
            guesses += [joined([each, Guess([], {}, [alone])]) for each in self._guesses(model, main_inputs[:1])]
        if type(model).__name__.endswith("ForMultipleChoice"):
            guesses = [_with_choices(guess) for guess in guesses]
        if "decoder_input_ids" in generation.arguments(model):
            last_token = model.config.get_text_config(decoder=True).vocab_size - 1
            target = Guess([integers("decoder_input_ids", 0, last_token, "batch", "target")], {"target": [1, 8, 16]})
            with_target = [joined([guess, target]) for guess in guesses]
            guesses = with_target if model.can_generate() else guesses + with_target
        trial = Trial(model, {"kwargs": {"use_cache": False}} if _returns_cache(model, guesses) else {})
        return self._as_it_is(trial, guesses)

    def _as_it_is(self, trial: Trial, guesses: list[Guess]) -> GuessedModel:
        try:
            guess, outputs = trial.settle(guesses)
        except Failed as error:
            described = guesses[0].as_model([])
            described["notes"].append(f"it ran on none of the inputs tried, so correct `inputs`; it says: {error}")
        else:
            guess = _with_own_batches(trial, guess)
            described = guess.as_model(self._answers(outputs))
        described["call"] = trial.call
        return described

    def _answers(self, outputs: Arrays) -> list[str]:
        """The outputs that a pipeline reads, without those that rest on weights that the checkpoint lacks."""
        names = [name for name in outputs if "." not in name] or list(outputs)
        if any("logits" in name or name.startswith("pred") for name in names):
            names = [name for name in names if not re.fullmatch(_INNER_OUTPUTS, name)]
        trained = [name for name in names if not (self._head.untrained and np.isnan(outputs[name]).any())]
        if not trained:
            lacks = words.few(self._head.untrained)
            raise StepError(f"{self._label} lacks weights that {self._head.source['class']} needs: {lacks}")
        return trained

    def _guesses(self, module: Any, main_inputs: list[str]) -> list[Guess]:
        """Each way of feeding these main inputs to a module, with what goes with them. The likeliest is first."""
        if not main_inputs:
            takes = words.few(generation.arguments(module), 6)
            raise StepError(f"{self._label} takes no text, pictures or sound, but {takes}: write its spec by hand")
        choices = [list(self._guesses_for(module, name)) for name in main_inputs]
        return [joined(each) for each in itertools.product(*choices)]

    def _guesses_for(self, module: Any, name: str) -> Iterator[Guess]:
        """What the processor makes, if there is one that runs; and then what the config suggests."""
        arguments = generation.arguments(module)
        modality = MAIN_INPUTS[name]
        files = self._head.processor
        config = getattr(module, "config", None) or self._model.config  # an encoder may be a plain module
        if modality == "text":
            limits = _text_limits(config, self._found)
            from_processor = partial(processors.of_text, files, limits)
            from_config = configs.of_text(limits)
        elif modality == "pictures":
            from_processor = partial(processors.of_pictures, files)
            from_config = configs.of_pictures(name, config)
        else:
            from_processor = partial(processors.of_sound, files)
            from_config = configs.of_sound(name, config)

        why = f"it has no processor for {modality}"
        if self._found["has_processor"] or self._found.get("adapter_has_processor"):
            try:
                made = from_processor()
            except Exception as error:
                faults.raise_if_machine_fault(error)
                why = _why_it_fails(modality, error)
            else:
                why = f"the model does not run on what its processor makes of {modality}"
                if name in made.names:
                    yield made.only(arguments)
        for guess in from_config:
            guess = guess.only(arguments)
            guess.notes = [f"{why}, so check the inputs that are guessed from config.json"]
            yield guess


def _main_inputs(module: Any) -> list[str]:
    """One for each modality that the module takes, with its own main input first."""
    names = [name for name in generation.arguments(module) if name in MAIN_INPUTS]
    names.sort(key=lambda name: name != getattr(module, "main_input_name", None))
    by_modality = {MAIN_INPUTS[name]: name for name in reversed(names)}
    return [name for name in names if name in by_modality.values()]


def _why_it_fails(modality: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "PIL":
        raise StepError('pillow is not installed, and its processor needs it: pip install "enginebuild[data]"')
    return f"it has no processor that runs on {modality} ({repository.first_line(error.__cause__ or error)[:200]})"


def _text_limits(config: Any, found: FoundRepository) -> TextLimits:
    config = config.get_text_config()
    cut_at = None
    if found.get("has_stages"):
        files = embedding.transformer_files(found["files"])
        cut_at = repository.read_json(files, "sentence_bert_config.json").get("max_seq_length")
    token_types = setting(config, "type_vocab_size")
    return TextLimits(
        vocabulary=setting(config, "vocab_size") or _BYTES,
        token_types=token_types if isinstance(token_types, int) else None,
        longest=cut_at or setting(config, "max_position_embeddings"),
    )


def _prompt_notes(files: HubFiles) -> list[str]:
    """What sentence-transformers does to a text before its tokenizer, which is then for the caller to do."""
    notes = []
    config = repository.read_json(files, "config_sentence_transformers.json")
    prompts = {name: prompt for name, prompt in (config.get("prompts") or {}).items() if prompt}
    if prompts:
        listed = "; ".join(f"{name}: {prompt!r}" for name, prompt in prompts.items())
        notes.append(f"start each text with one of its prompts ({listed})")
    if repository.read_json(files, "sentence_bert_config.json").get("do_lower_case"):
        notes.append("put each text in lower case before its tokenizer")
    for stage in embedding.stages(files):
        if stage.kind == "Pooling" and not repository.read_json(stage.files, "config.json").get("include_prompt", True):
            notes.append("sentence-transformers leaves a prompt's tokens out of the pooling, and the engine does not")
    return notes


def _returns_cache(model: Any, guesses: list[Guess]) -> bool:
    """Whether the model makes a cache that nobody will read. One that is asked for none is simpler to export."""
    if "use_cache" not in generation.arguments(model):
        return False
    if model.can_generate() or model.config.is_encoder_decoder:
        return True
    try:
        arrays = Trial(model).arrays(guesses[0], dict.fromkeys(guesses[0].ranges, 2))
        returned = model(**{name: call.to_tensor(array) for name, array in arrays.items()})
        return any(isinstance(value, transformers.Cache) for value in returned.values())
    except Exception as error:
        faults.raise_if_machine_fault(error)
        return True


def _with_choices(guess: Guess) -> Guess:
    inputs = [each.copy() for each in guess.inputs]
    for each in inputs:
        each["shape"] = [each["shape"][0], "choices", *each["shape"][1:]]
    return replace(guess, inputs=inputs, ranges={**guess.ranges, "choices": [2, 2, 4]})


def _with_own_batches(trial: Trial, guess: Guess) -> Guess:
    """A model such as CLIP compares any number of texts with any number of pictures or sounds."""
    if len([name for name in guess.names if name in MAIN_INPUTS]) < 2 or "tokens" not in guess.ranges:
        return guess
    inputs = [each.copy() for each in guess.inputs]
    for each in inputs:
        if "tokens" in each["shape"]:
            each["shape"] = ["texts", *each["shape"][1:]]
    apart = replace(guess, inputs=inputs, ranges={**guess.ranges, "texts": guess.ranges["batch"]})
    return (
        apart if trial.runs(apart, {"batch": 2, "texts": 3}) and trial.runs(apart, {"batch": 2, "texts": 4}) else guess
    )
