"""Give a PyTorch model the numbers of graphs/noise.py in place of random ones, as the check gives its graph."""

from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from enginebuild.graphs import noise


class Held(TorchDispatchMode):  # type: ignore[misc]
    """Lets each random operator make its tensor, and then overwrites that."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and skipping dynamo takes seconds to import it."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            names = [argument.name for argument in func._schema.arguments]
            given = dict(zip(names, args, strict=False)) | kwargs
            values = _values(func.overloadpacket.__name__.rstrip("_"), given, result)
            if values is not None:
                result.copy_(values)
        return result


def _values(operator: str, given: dict[str, Any], result: Any) -> torch.Tensor | None:
    """What the exporters' translation of the operator computes from the tables. None for one that is not held."""
    if operator in ("randn", "randn_like", "normal"):
        return _table("normal", result) * given.get("std", 1) + given.get("mean", 0)
    if operator in ("rand", "rand_like", "uniform"):
        low = given.get("from", 0)
        return _table("uniform", result) * (given.get("to", 1) - low) + low
    if operator in ("randint", "randint_like"):
        low = given.get("low", 0)
        return (_table("uniform", result) * (given["high"] - low) + low).floor()
    if operator == "bernoulli":
        return _table("uniform", result) < given.get("p", 0.5 if given["self"] is result else given["self"])
    if operator == "exponential":
        return -_table("uniform", result).log() / given.get("lambd", 1)
    return None


def _table(distribution: Literal["uniform", "normal"], like: torch.Tensor) -> torch.Tensor:
    values = torch.from_numpy(noise.table(distribution))
    return values[torch.arange(like.numel()) % len(values)].reshape(like.shape).to(like.device)
