"""Build an engine from an ONNX file: one routine for TensorRT 10, 11 and RTX.

TensorRT fails in three ways: it returns None, it logs a warning and hands over a broken engine, or it crashes. The
first two become a Refusal with all that TensorRT said. For a crash, each node and phase is announced before it starts.
"""

import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from enginebuild.common.builders import CLASSIC, RTX
from enginebuild.common.contracts import EngineParams, EngineSignature, Feed, GpuFields, TensorInfo
from enginebuild.common.gpu import Gpu
from enginebuild.common.settings import BuilderOptions
from enginebuild.common.shapes import Profile
from enginebuild.errors import StepError, Unavailable
from enginebuild.store.timing import TimingStore
from enginebuild.trt import options, output, profiles, tactics
from enginebuild.trt.refusal import Complaints, ParserError, Refusal
from enginebuild.trt.runtime import gpu_faults
from enginebuild.trt.runtime.library import Library, Log, echo, load

Say = Callable[[str], None]

_ERRORS_SHOWN = 3
"""How many errors become warnings, when TensorRT logs some and builds the engine anyway."""

_PARSING = "Parsing node: "
"""How TensorRT's parser announces a node."""

_BROKEN_ENGINE_WARNINGS = {
    "are not self-consistent": "can't run at every size of its profiles",
    "Defaulting to INT8 instead": "reads the graph's uint8 values as int8",
}
"""Words of the warnings after which TensorRT hands over a broken engine, and what is wrong with that engine."""

_DATA_DEPENDENT_LAYERS = {"NON_ZERO": "NonZero", "NMS": "NonMaxSuppression"}
"""RTX 1.4 parses these, and only its builder finds that it can't run them. Each has ONNX's name beside it."""

_NO_RUNNERS = "has no runners"
"""How it says so."""


@dataclass(frozen=True)
class Request:
    """All that a build needs, apart from the ONNX file."""

    builder: str
    inputs: Sequence[TensorInfo]
    """The graph's inputs, whose dimensions have the names that `profiles` use."""
    profiles: Sequence[Profile] = ()
    feeds: Mapping[str, Feed] = field(default_factory=dict)
    """Only their `values` are used: what each input that is a shape tensor holds."""
    options: BuilderOptions = field(default_factory=BuilderOptions)
    capabilities: Sequence[int] | Literal["local"] = ()
    """The GPUs that RTX builds for; none makes a portable engine."""
    gpu: Gpu | None = None
    """The GPU that the build runs on."""
    cache: Path | None = None
    """The cache folder, for timing data."""
    detailed: bool = False
    """Whether the engine is to describe its layers."""
    only_ask: bool = False
    """Whether to stop, with no engine, as soon as it is known that the builder takes the graph."""

    @classmethod
    def of(cls, params: EngineParams, gpu: GpuFields | None, cache: str | None = None) -> "Request":
        """The request of a step, from its parameters and its context."""
        return cls(
            builder=params["builder"],
            inputs=params["inputs"],
            profiles=params["profiles"],
            feeds=params["feeds"],
            options=params["options"],
            capabilities=params["capabilities"],
            gpu=Gpu(**gpu) if gpu else None,
            cache=Path(cache) if cache else None,
            detailed=params.get("detailed", False),
        )


def build(model: Path, request: Request, engine_path: Path, phase: Say = print, warn: Say = print) -> EngineSignature:
    """Build `model`, write the engine to `engine_path`, and return the engine's inputs and outputs.

    Raises Refusal where the graph is at fault, and another StepError where the request or the machine is.
    """
    library = load(request.builder)

    def on_message(severity: str, message: str) -> None:
        echo(severity, message)
        if message.startswith(_PARSING):
            phase(f"parsing {message.removeprefix(_PARSING)}")

    with library.listen(echo):  # apart from the build's log: a library that registers itself causes a harmless error
        library.load_plugins(request.options.get("plugins", []))
    with library.listen(on_message) as log:
        try:
            return _build(library, log, model, request, engine_path, phase, warn)
        except BaseException:
            engine_path.unlink(missing_ok=True)
            raise


def _build(
    library: Library, log: Log, model: Path, request: Request, engine_path: Path, phase: Say, warn: Say
) -> EngineSignature:
    trt = library.trt
    builder = library.create_builder()
    config = builder.create_builder_config()
    options.apply(library, config, request.options)
    if request.detailed:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    for_unlisted_gpu = False
    if library.name == RTX:
        capabilities = _capabilities(request)
        options.set_capabilities(library, config, capabilities, request.gpu.sm if request.gpu else None)
        for_unlisted_gpu = any(sm not in library.capabilities for sm in capabilities)

    phase("parsing")
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)  # it owns the weights, so it must outlive the build
    with _without_rtx_roi_align(library):
        is_parsed = parser.parse_from_file(str(model))
    if not is_parsed:
        raise _why_not_parsed(library, log, _parser_errors(parser), request)
    if library.name == CLASSIC and config.get_flag(trt.BuilderFlag.VERSION_COMPATIBLE):
        _add_parser_plugins(library, builder, config, parser)

    input_shapes = {tensor["name"]: tensor["shape"] for tensor in request.inputs}
    shape_values = {name: feed["values"] for name, feed in request.feeds.items() if feed.get("values") is not None}
    _check_input_names(library, log, network, request)
    profiles.check_shape_tensors(network, shape_values)
    profiles.add(builder, config, network, request.profiles, input_shapes, shape_values)
    if request.only_ask and not (library.name == RTX and _data_dependent_layers(network)):
        return profiles.signature(network, input_shapes)

    phase("building")
    config.progress_monitor = _progress_monitor(trt, phase)
    earlier_errors = list(log.errors)
    timing_store = _timing_store(library, request)
    with tactics.timing_cache(library, config, request.options, request.gpu, timing_store, warn):
        log.errors[:] = earlier_errors  # any error about a refused timing cache has been dealt with
        built = output.write(library, builder, network, config, engine_path)
        errors = list(dict.fromkeys(log.errors))
    if not built and any(_NO_RUNNERS in text for text in errors) and (lacking := _data_dependent_layers(network)):
        raise Refusal(f"{library} could not build the graph", Complaints.of(log, lacking))
    if not built:
        raise _why_no_engine(library, log, request)
    _check_warnings(library, log)
    for text in errors[:_ERRORS_SHOWN]:
        warn(f"TensorRT built the engine, but logged an error: {text}")
    if for_unlisted_gpu and request.gpu:
        _check_loads_on_unlisted_gpu(library, engine_path, request.gpu, warn)
    return profiles.signature(network, input_shapes)


@contextmanager
def _without_rtx_roi_align(library: Library) -> Iterator[None]:
    """Hide RTX's own RoiAlign plugin, so that the parser refuses that operator on every machine.

    Without a GPU the plugin can't be made. With one, RTX 1.5 aborts the process.
    """
    if library.name != RTX:
        yield
        return
    registry = library.trt.get_plugin_registry()
    creators = [creator for creator in registry.all_creators or [] if creator.name == "ROIAlign_TRT"]
    for creator in creators:
        registry.deregister_creator(creator)
    try:
        yield
    finally:
        for creator in creators:  # an engine that was built with it may be loaded later
            registry.register_creator(creator, "")


def _data_dependent_layers(network: Any) -> list[ParserError]:
    """The errors that a later parser has for these layers, so that the graph is adapted just as it is for that one."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    return [
        ParserError(layer.name, _DATA_DEPENDENT_LAYERS[layer.type.name], _NO_RUNNERS)
        for layer in layers
        if layer.type.name in _DATA_DEPENDENT_LAYERS
    ]


def _capabilities(request: Request) -> Sequence[int]:
    """The compute capabilities that RTX is to build for."""
    if not isinstance(request.capabilities, str):
        return request.capabilities
    if request.gpu is None:
        raise Unavailable("the target asks for the local GPU, and there is none: name one, as in `gpu: sm89`")
    return [request.gpu.sm]


def _timing_store(library: Library, request: Request) -> TimingStore | None:
    """Where this build's timing cache is kept. RTX times no tactics, so it has none."""
    if library.name == CLASSIC and request.cache and request.gpu:
        return TimingStore.of(request.cache, request.gpu, library.name, library.version)
    return None


def _parser_errors(parser: Any) -> list[ParserError]:
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    return [ParserError(error.node_name(), error.node_operator(), error.desc().strip()) for error in errors]


def _why_not_parsed(library: Library, log: Log, errors: list[ParserError], request: Request) -> StepError:
    """The error to raise when the parser fails. Its Refusal may be cached, so a fault of the machine is not one."""
    said = log.errors + [error.description for error in errors]
    if gpu_faults.lacks_memory(said):
        quoted = "".join(f"\n  {error}" for error in errors) + log.quoted()
        return StepError(f"the parser of {library} ran out of memory{quoted}")
    if request.gpu and (fault := gpu_faults.of_driver(said)):
        return StepError(f"the parser of {library} failed: {fault}{log.quoted()}")
    return Refusal(f"the parser of {library} refused the graph", Complaints.of(log, errors))


def _add_parser_plugins(library: Library, builder: Any, config: Any, parser: Any) -> None:
    """Put in a version-compatible engine the plugins that the parser used, as for RoiAlign. trtexec does the same.

    Such an engine runs in its own lean runtime, which has no plugins. Without that runtime it holds no code for the
    CPU, and so no plugins either.
    """
    try:
        paths = list(parser.get_used_vc_plugin_libraries())
    except RuntimeError:
        raise StepError(
            f"options.version_compatible: this graph needs TensorRT's library nvinfer_vc_plugin, "
            f"and {library} can't find it{library.last_error.quoted()}"
        ) from None
    if not paths:
        return
    registry = builder.get_plugin_registry()
    for path in paths:
        registry.load_library(path)  # it fails harmlessly if the library is loaded already
    if not config.get_flag(library.trt.BuilderFlag.EXCLUDE_LEAN_RUNTIME):
        config.plugins_to_serialize = paths


def _check_input_names(library: Library, log: Log, network: Any, request: Request) -> None:
    """Refuse a network with an input that the graph does not have."""
    in_network = {tensor.name for tensor in profiles.network_inputs(network)}
    in_graph = {tensor["name"] for tensor in request.inputs}
    if unknown := sorted(in_network - in_graph):
        raise Refusal(
            f"{library} gave the engine inputs that the graph does not have: {', '.join(unknown)}. "
            "It renames an input that is also an output",
            Complaints.of(log, []),
        )


def _check_warnings(library: Library, log: Log) -> None:
    """Refuse an engine that TensorRT's own warnings show to be broken."""
    for words, fault in _BROKEN_ENGINE_WARNINGS.items():
        if any(words in text for text in log.complaints):
            raise Refusal(f"{library} built an engine that {fault}", Complaints.of(log, []))


def _why_no_engine(library: Library, log: Log, request: Request) -> StepError:
    """The error to raise when the builder returns no engine. It is a Refusal unless the log shows another cause."""
    if request.options.get("fail_on_timing_miss") and any("cache" in text.lower() for text in log.errors):
        return StepError(
            f"{request.options['timing_cache']} lacks a layer of this model. Build once without the options "
            f"timing_cache and fail_on_timing_miss, then run `enginebuild timing export`{log.quoted()}"
        )
    refit = request.options.get("refit") or any("REFIT" in flag for flag in request.options.get("flags", []))
    if request.gpu and (fault := gpu_faults.of_driver(log.errors)):
        with_refit = " with `refit`" if refit else ""
        return StepError(f"{library} can't build this engine{with_refit}: {fault}{log.quoted()}")
    if request.gpu and refit and any("does not have arch kind" in text for text in log.errors):
        fix = "leave that option out, or use `builder: tensorrt`"
        return StepError(
            f"{library} does not list the {request.gpu.name}, and can't `refit` there: {fix}{log.quoted()}"
        )
    if request.gpu is None and any("CUDA_SUCCESS" in text for text in log.errors):
        cause = ", as it does for `refit`" if refit else ""
        return Unavailable(f"{library} needs a GPU to build this engine{cause}{log.quoted()}")
    if request.gpu is None and any("generateForCurrent" in text for text in log.errors):
        cause = "RTX 1.4 does for every quantised graph, and later versions don't"
        return Unavailable(f"{library} needs a GPU to build this engine. {cause}{log.quoted()}")
    no_reason = "" if log.complaints else ", and logged no reason"
    return Refusal(f"{library} returned no engine{no_reason}", Complaints.of(log, []))


def _check_loads_on_unlisted_gpu(library: Library, engine_path: Path, gpu: Gpu, warn: Say) -> None:
    """For a GPU that it does not list, RTX 1.4 builds a sound engine, and 1.7 one that loads nowhere."""
    unlisted = f"{library} does not list the {gpu.name} (sm{gpu.sm})"
    with (
        library.listen() as log,
        engine_path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        runtime = library.trt.Runtime(library.logger)
        runtime.engine_host_code_allowed = True
        if runtime.deserialize_cuda_engine(data) is None:
            if fault := gpu_faults.of_machine(log.errors):
                raise StepError(f"the engine will not load on the {gpu.name}: {fault}{log.quoted()}")
            raise StepError(f"{unlisted}, and its engine does not load there: use `builder: tensorrt`{log.quoted()}")
    warn(f"{unlisted}, but its engine loads there")


def _progress_monitor(trt: Any, phase: Say) -> Any:
    """The class is made here because its base comes from whichever TensorRT package was loaded."""
    running: list[str] = []

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Announces the innermost of the builder's phases, which nest."""

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            running.append(name)
            phase(name)

        def step_complete(self, name: str, step: int) -> bool:
            return True  # False would cancel the build

        def phase_finish(self, name: str) -> None:
            if name in running:
                running.remove(name)
            if running:
                phase(running[-1])

    return Monitor()
