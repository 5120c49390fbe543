"""Load an engine and call it. This is for serving hosts, so it needs only numpy, cuda-bindings and TensorRT."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from enginebuild.common import gpu
from enginebuild.store import digests, files
from enginebuild.trt.runtime import listed
from enginebuild.trt.runtime.context import ExecutionContext, Speedups
from enginebuild.trt.runtime.deserialised import DeserialisedEngine, Range, Tensor
from enginebuild.trt.runtime.errors import InputError
from enginebuild.trt.runtime.memory import TorchMemory, as_array, is_torch_tensor


class Engine:
    """A loaded engine. Call it with inputs in order, by keyword, or as one dict. It returns a dict of outputs, by name.

    numpy arrays give numpy arrays. CUDA tensors give CUDA tensors, on torch's current stream.
    """

    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self._deserialised = context.engine
        self._input_names = [tensor.name for tensor in context.engine.inputs]
        self._finalizer = weakref.finalize(self, _close, context)

    @property
    def inputs(self) -> list[Tensor]:
        return list(self._deserialised.inputs)

    @property
    def outputs(self) -> list[Tensor]:
        return list(self._deserialised.outputs)

    @property
    def profiles(self) -> dict[str, dict[str, Range]]:
        """For each profile, the shapes that each input may have."""
        profiles = zip(self._deserialised.profile_names, self._deserialised.profiles, strict=True)
        return {name: dict(zip(self._input_names, ranges, strict=True)) for name, ranges in profiles}

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        values = self._in_order(args, kwargs)
        torch_tensors = [value for value in values if is_torch_tensor(value)]
        if not torch_tensors:
            return self._context.run_arrays(values)
        memory = self._torch_memory
        placed = [
            as_array(tensor, value) if tensor.on_host else memory.as_cuda_tensor(tensor, value)
            for tensor, value in zip(self._deserialised.inputs, values, strict=True)
        ]
        outputs = self._context.run(placed, memory)
        if any(value.is_cuda for value in torch_tensors):
            return outputs
        return {name: value.cpu() for name, value in outputs.items()}

    def save_cache(self, path: str | os.PathLike[str] | None = None) -> None:
        """Keep the kernels that RTX has compiled so far, by default where `load_engine` looks for them."""
        runtime_cache = self._context.runtime_cache()
        if runtime_cache is not None:
            files.write(Path(path or f"{self._deserialised.path}.cache"), runtime_cache)

    def close(self) -> None:
        """Free the GPU's memory now, rather than when the engine is collected."""
        self._finalizer()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self._deserialised.path.name}: ({_describe(self.inputs)}) -> ({_describe(self.outputs)})>"

    @cached_property
    def _torch_memory(self) -> TorchMemory:
        return TorchMemory(self._deserialised.device, self.inputs + self.outputs)

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments of a call, in the order of the engine's inputs."""
        if len(args) == 1 and isinstance(args[0], Mapping):
            return self._in_order((), {**args[0], **kwargs})
        remaining = self._input_names[len(args) :]
        if len(args) > len(self._input_names) or kwargs.keys() != set(remaining):
            raise InputError(
                f"{self._deserialised.path.name} takes {', '.join(self._input_names)}; "
                f"it was given {_describe_arguments(args, kwargs)}"
            )
        return [*args, *(kwargs[name] for name in remaining)]


def load_engine(
    path: str | os.PathLike[str],
    *,
    device: int | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
    cache: str | os.PathLike[str] | None = None,
    host_code: bool = False,
    specialise: bool | None = None,
    cuda_graphs: bool | None = None,
) -> Engine:
    """Load a TensorRT or TensorRT-RTX engine, whoever built it.

    path:        an engine's file; or a model's folder, for the engine in it that suits this GPU and builder.
    device:      the GPU's index; by default the current one.
    plugins:     plugin libraries to load first.
    cache:       RTX's runtime cache; by default `path` + ".cache", if there is one.
    host_code:   allow an engine that holds code for the CPU, as version-compatible ones do.
    specialise:  let RTX compile kernels for each exact shape. They may be faster, or wrong. By default, only
                 repeated shapes get them, and only if `verify` found them right for this engine and GPU.
    cuda_graphs: replay a repeated shape as a CUDA graph. By default it is on, unless `verify` found that wrong.
    """
    path = Path(path)
    if path.is_dir():
        from enginebuild.trt.runtime import choice

        path = choice.choose(path, device)
    hints = _manifest_hints(path)
    plugin_paths = [Path(plugins)] if isinstance(plugins, str | os.PathLike) else [Path(each) for each in plugins]
    deserialised = DeserialisedEngine(path, device, plugin_paths, host_code, hints.built_for, hints.profile_names)

    cache_path = Path(cache or f"{path}.cache")
    runtime_cache = cache_path.read_bytes() if cache_path.is_file() else None
    context = ExecutionContext(deserialised, runtime_cache, _speedups(deserialised, hints, specialise, cuda_graphs))
    if runtime_cache is not None and not context.cache_accepted:
        message = f"{cache_path} is not for this GPU and {deserialised.library}, so kernels were compiled anew"
        warnings.warn(message, stacklevel=2)
    if hints.out_of_date:
        warnings.warn(f"{path} is out of date: its last build failed, or an input has changed", stacklevel=2)
    return Engine(context)


def _speedups(
    engine: DeserialisedEngine, hints: "_ManifestHints", specialise: bool | None, cuda_graphs: bool | None
) -> Speedups:
    """What the caller asked for, and where they did not say, what `verify` found."""
    if cuda_graphs is None:
        cuda_graphs = hints.cuda_graphs
    if specialise is not None:
        return Speedups(cuda_graphs, specialised_graphs=specialise, specialise="LAZY" if specialise else "NONE")
    # A wrong hint could give wrong outputs here, so the manifest must be about these very bytes.
    is_verified = hints.specialised_on == engine.device.name and digests.of_file(engine.path) == hints.sha256
    return Speedups(cuda_graphs, specialised_graphs=is_verified)


def _close(context: ExecutionContext) -> None:
    context.close()
    context.engine.close()


def _describe(tensors: list[Tensor]) -> str:
    return ", ".join(f"{tensor.name}: {tensor.dtype}{list(tensor.shape)}" for tensor in tensors)


def _describe_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    parts = []
    if args:
        parts.append(f"{len(args)} by position")
    if kwargs:
        parts.append(", ".join(kwargs))
    return " and ".join(parts) or "nothing"


class _ManifestHints(NamedTuple):
    """What a manifest tells of an engine that the engine's file does not. The defaults are for no manifest."""

    built_for: str | None = None
    profile_names: Sequence[str] = ()
    out_of_date: bool = False
    sha256: str | None = None
    cuda_graphs: bool = True
    specialised_on: str | None = None
    """The name of the GPU on which RTX's specialised kernels were found right."""


def _manifest_hints(path: Path) -> _ManifestHints:
    """What the nearest manifest says of this file. An engine runs without one, so a bad one is ignored."""
    entry = listed.entries(path.parent).get(path.resolve())
    with contextlib.suppress(OSError, KeyError, TypeError, AttributeError):
        if entry and entry["size"] == path.stat().st_size:
            built_for = entry.get("gpu")
            found: Mapping[str, object] = entry.get("verification", {})
            return _ManifestHints(
                built_for=f"{built_for} (target {entry.get('target')})" if built_for else None,
                profile_names=list(entry.get("profiles") or ()),
                out_of_date=entry.get("up_to_date") is False,
                sha256=entry.get("sha256"),
                cuda_graphs=found.get("cuda_graphs") != "wrong",
                specialised_on=gpu.name_in(str(found["gpu"])) if found.get("specialised") == "right" else None,
            )
    return _ManifestHints()
