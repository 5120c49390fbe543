"""What is done to an nn.Module, whatever its source, so that it exports the same way on every run."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from enginebuild.errors import StepError


def seed() -> None:
    """Seed the random generators of Python, numpy and torch. This replaces any seed that the user's code has set."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def saved_generators() -> Callable[[], None]:
    """Save the random generators of Python, numpy and torch's CPU. Returns a function that restores them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)

    return restore


def unwrap(module: Any, origin: str) -> torch.nn.Module:
    """`module` without DataParallel and torch.compile, at any depth. `origin` names what returned it, for an error."""
    if not isinstance(module, torch.nn.Module):
        raise StepError(f"{origin} gave {type(module).__name__}, and it must return a torch.nn.Module")
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrap(module.module, origin)
    if "_orig_mod" in module._modules:  # torch.compile(module)
        return unwrap(module._orig_mod, origin)
    for name, child in list(module.named_children()):
        unwrapped = unwrap(child, origin)
        if unwrapped is not child:
            setattr(module, name, unwrapped)
    if getattr(module, "_compiled_call_impl", None):  # module.compile()
        module._compiled_call_impl = None
    return module


def set_for_inference(module: torch.nn.Module) -> None:
    """Put every submodule in eval mode, and turn gradients off."""
    with contextlib.suppress(NotImplementedError):  # the module of an exported program, whose mode is built in
        module.eval()
    for submodule in module.modules():
        submodule.training = False
    for parameter in module.parameters():
        parameter.requires_grad = False  # a lazy module's parameters refuse `requires_grad_`
