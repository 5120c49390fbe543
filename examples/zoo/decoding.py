"""One decoding step of a causal language model, with its KV cache as plain tensors."""

import torch
from transformers import DynamicCache


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, *past):
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(input_ids, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
