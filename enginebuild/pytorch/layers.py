"""Layers of transformers, written so that they export: no size depends on data, and Python loops over no token."""

from typing import Any

import torch
from torch.nn import functional


def dense_experts(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """A mixture of experts in which every expert sees every token, and those not chosen count for nothing.

    That is more arithmetic than routing. But transformers' own exportable form, `batched_mm`, copies an expert's
    weights for each token, which no GPU has the memory for.
    """
    up = "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"
    count = experts.down_proj.shape[0]
    numbers = torch.arange(count, device=hidden_states.device)
    is_chosen = numbers[:, None, None] == top_k_index  # [experts, tokens, k]
    shares = (is_chosen.to(top_k_weights.dtype) * top_k_weights).sum(-1, keepdim=True)

    inner = _project(experts, up, hidden_states.unsqueeze(0)).flatten(0, 1)
    inner = experts._apply_gate(inner) if up == "gate_up_proj" else experts.act_fn(inner)
    results = _project(experts, "down_proj", inner.reshape(count, -1, inner.shape[-1]))
    if getattr(experts, "has_post_expert_norm", False):
        expert_of_row = numbers[:, None].expand(count, results.shape[1]).flatten()
        results = experts._apply_post_expert_norm(results.flatten(0, 1), expert_of_row).view_as(results)
    # An expert may overflow on a token that it was never trained on, and inf times 0 is NaN.
    return torch.where(shares != 0, results * shares, 0.0).sum(0).to(hidden_states.dtype)


def _project(experts: Any, name: str, rows: torch.Tensor) -> torch.Tensor:
    """Each expert's linear layer of this name, on [experts or 1, tokens, width]."""
    weight = getattr(experts, name)
    projected = rows @ (weight if experts.is_transposed else weight.transpose(1, 2))
    return projected + getattr(experts, f"{name}_bias").unsqueeze(1) if experts.has_bias else projected


def selective_scan(
    hidden_states: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    delta_bias: torch.Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **unused: object,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Mamba's recurrence as one Scan node. The arguments are those of transformers' `mamba_selective_scan`."""
    from torch._higher_order_ops.scan import scan

    if delta_bias is not None:
        dt = dt + delta_bias.unsqueeze(-1)
    if delta_softplus:
        dt = functional.softplus(dt)
    # From [batch, width, tokens] to [tokens, batch, width or 1, state or 1].
    steps = dt.permute(2, 0, 1).unsqueeze(-1)
    decays = (steps * A).exp()
    gains = steps * hidden_states.permute(2, 0, 1).unsqueeze(-1) * B.permute(2, 0, 1).unsqueeze(2)

    def advance(state: torch.Tensor, token: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        decay, gain = token
        state = decay * state + gain
        return state, state.clone()

    start = hidden_states.new_zeros(hidden_states.shape[0], *A.shape)
    last, states = scan(advance, start, (decays.contiguous(), gains.contiguous()))
    result = (states * C.permute(2, 0, 1).unsqueeze(2)).sum(-1).permute(1, 2, 0)
    if D is not None:
        result = result + hidden_states * D.unsqueeze(-1)
    if z is not None:
        result = result * functional.silu(z)
    return (result, last) if return_last_state else result
