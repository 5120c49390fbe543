"""Add to what an ONNX file says of itself, from the config and the processor of the repository that it is in."""

from enginebuild.common import faults, repository, shapes
from enginebuild.common.contracts import FoundRepository, GuessedInput, GuessedModel
from enginebuild.guessing import processors
from enginebuild.guessing.inputs import MAIN_INPUTS, token_range


def with_hints(described: GuessedModel, found: FoundRepository) -> GuessedModel:
    """Give token ids their range, and give each dimension the sizes that the processor makes."""
    config = repository.read_json(found["files"], "config.json")
    config = config.get("text_config") or config
    ranges: dict[str, list[int]] = {}
    for each in described["inputs"]:
        name = each["name"]
        if name == "input_ids" and "vocab_size" in config:
            each["range"] = [0, config["vocab_size"] - 1]
            if isinstance(dim := each["shape"][-1], str):
                positions = config.get("max_position_embeddings") or config.get("n_positions")
                longest = repository.read_json(found["files"], "tokenizer_config.json").get("model_max_length")
                ranges[dim] = token_range(positions, longest)
        elif name == "token_type_ids":
            each["range"] = [0, 1 if config.get("type_vocab_size", 2) > 1 else 0]
        elif name.endswith("_mask"):
            each["range"] = [1, 1]
        elif MAIN_INPUTS.get(name) in ("pictures", "sound") and found["has_processor"]:
            ranges |= _processor_sizes(each, found)
    return {**described, "ranges": ranges}


def _processor_sizes(described: GuessedInput, found: FoundRepository) -> dict[str, list[int]]:
    """Exporters leave even the channels dynamic. Empty if the processor can't run, as without transformers."""
    process = processors.of_pictures if MAIN_INPUTS[described["name"]] == "pictures" else processors.of_sound
    try:
        guess = process(found["files"]).only([described["name"]])
    except Exception as error:
        faults.raise_if_machine_fault(error)
        print(f"the processor does not run: {error}")
        return {}
    if not guess.inputs or len(guess.inputs[0]["shape"]) != len(described["shape"]):
        return {}
    by_axis = zip(*shapes.bounds(guess.inputs[0]["shape"], guess.ranges), strict=True)
    return {dim: list(sizes) for dim, sizes in zip(described["shape"], by_axis, strict=True) if isinstance(dim, str)}
