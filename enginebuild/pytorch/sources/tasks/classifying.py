"""The classifiers of BART, T5 and their kin read the state at a text's last end-of-text token.

transformers finds that with a boolean index, whose shape depends on the data, and raises if a row has no such token.
So it neither exports nor runs on the random ids of a check. This gives the same logits with one gather.
"""

from typing import Any

import torch

from enginebuild.common.contracts import TorchModel


def suits(model: Any, description: TorchModel) -> bool:
    """Whether the model is such a classifier, and the spec asks no more of it than `EndOfTextClassifier` has."""
    is_classifier = type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "classification_head")
    if not is_classifier or not model.config.is_encoder_decoder or description["wrap"] or description["call"]:
        return False
    names = {each["name"] for each in description["inputs"]}
    return names <= {"input_ids", "attention_mask"} and set(description["outputs"]) <= {"logits"}


class EndOfTextClassifier(torch.nn.Module):  # type: ignore[misc]
    """In a row with no end-of-text token, it reads the first position."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        model = self.model
        shifted = {"decoder_input_ids": model._shift_right(input_ids)} if hasattr(model, "_shift_right") else {}
        states = model.base_model(input_ids, attention_mask=attention_mask, use_cache=False, **shifted)[0]
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        last = torch.where(input_ids == model.config.eos_token_id, positions, 0).amax(1)
        chosen = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[-1]))
        return {"logits": model.classification_head(chosen[:, 0])}
