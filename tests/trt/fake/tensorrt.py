"""A fake classic TensorRT: an engine is an ONNX model for onnxruntime, and a timing cache a set of names.

It has only what enginebuild uses, under the real names, and records each use in `calls`. It treats
mismatches as NVIDIA documents. FAKE_FAULT makes engines wrong: `off`, `nan`, `second-profile` or `replay`.
FAKE_ERROR makes a call fail with TensorRT's words: `STAGE: WORDS`, for parse, build, load, start, select, run or
capture.
A test may set `__version__` before the first import by enginebuild, to get the faults of that version's bindings.
"""

import ctypes
import enum
import json
import os
import struct
import sys
from types import SimpleNamespace

from tests.trt.fake import cuda, nvml

__version__ = "10.16.1.11"
calls = []
"""(class, member, arguments or None for a read, keywords or "set") for each use from outside this module."""

DataType = enum.Enum("DataType", {"FLOAT": 1, "UINT8": 2, "INT32": 6, "INT64": 7, "BOOL": 9, "HALF": 10})
Severity = enum.Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
TensorFormat = enum.Enum("TensorFormat", "LINEAR")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")
ProfilingVerbosity = enum.Enum("ProfilingVerbosity", "DETAILED")
MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
HardwareCompatibilityLevel = enum.Enum("HardwareCompatibilityLevel", "NONE AMPERE_PLUS")
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
BuilderFlag = enum.Enum(
    "BuilderFlag",
    "TF32 SPARSE_WEIGHTS VERSION_COMPATIBLE EXCLUDE_LEAN_RUNTIME REFIT WEIGHT_STREAMING ERROR_ON_TIMING_CACHE_MISS",
)
_logger = None
VC_PLUGIN_LIBRARY = "libnvinfer_vc_plugin.so"
creators = []
"""The names of the plugins in the global registry."""
streamable_weights = 1 << 20
"""The size of the weights of every engine that streams them."""


class Segfault(BaseException):
    """Stands for the death of the process."""


def _version():
    return tuple(int(part) for part in __version__.split("."))


def _fails(stage):
    """Whether FAKE_ERROR names this stage. If so, its words are logged."""
    named, _, words = os.environ.get("FAKE_ERROR", "").partition(": ")
    if named == stage:
        _log("ERROR", words)
    return named == stage


def _uses_parser_plugin(graph):
    return any(node.op_type == "RoiAlign" for node in graph.node)


def _log(severity, message):
    _logger.log(Severity[severity], message)


class _Recorded:
    """Adds each read, call and assignment from outside this module to `calls`."""

    def __getattribute__(self, name):
        value = object.__getattribute__(self, name)
        if name.startswith("_") or sys._getframe(1).f_globals is globals():
            return value
        if not callable(value):
            calls.append((type(self).__name__, name, None, None))
            return value

        def method(*arguments, **keywords):
            calls.append((type(self).__name__, name, arguments, keywords))
            return value(*arguments, **keywords)

        return method

    def __setattr__(self, name, value):
        if sys._getframe(1).f_globals is not globals():
            calls.append((type(self).__name__, name, (value,), "set"))
        object.__setattr__(self, name, value)


def _record_init(instance, *arguments):
    calls.append((type(instance).__name__, "__init__", arguments, {}))


class ILogger:
    """The base of enginebuild's logger."""


class IProgressMonitor:
    """The base of enginebuild's progress monitor."""


class IOutputAllocator:
    """The base of enginebuild's output allocator."""


def init_libnvinfer_plugins(logger, namespace):
    global _logger
    _logger = logger
    calls.append(("", "init_libnvinfer_plugins", (logger, namespace), {}))


def get_plugin_registry():
    calls.append(("", "get_plugin_registry", (), {}))
    return IPluginRegistry()


class IPluginRegistry(_Recorded):
    """Takes any library, unless its plugin is registered already. A library's plugin has the name of its file."""

    def __init__(self):
        self.all_creators = creators

    def load_library(self, path):
        name = os.path.basename(path)
        if name in creators:
            return _log("ERROR", f"Cannot register the library as plugin creator of {name} exists already.")
        return object()


class ITensor(_Recorded):
    """An input or output of the graph. Only the second input of an Expand is a shape tensor."""

    def __init__(self, value, graph):
        kind = value.type.tensor_type
        self.name = value.name
        self.dtype = DataType(kind.elem_type)
        self.shape = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in kind.shape.dim)
        self.is_shape_tensor = any(n.op_type == "Expand" and n.input[1] == value.name for n in graph.node)


class INetworkDefinition(_Recorded):
    """Holds the ONNX model."""

    def _load(self, data):
        import onnx

        self._data = data
        self._graph = onnx.load_from_string(data).graph
        self._inputs = [ITensor(value, self._graph) for value in self._graph.input]
        self._outputs = [ITensor(value, self._graph) for value in self._graph.output]
        self.num_inputs = len(self._inputs)
        self.num_outputs = len(self._outputs)
        return self

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]


class ParserError(_Recorded):
    """The refusal of one node."""

    def __init__(self, node):
        self.node_name = lambda: node.name
        self.node_operator = lambda: node.op_type
        self.desc = lambda: "Plugin not found"


class OnnxParser(_Recorded):
    """Refuses every node that is not of ONNX's own domain."""

    def __init__(self, network, logger):
        _record_init(self, network, logger)
        self._network = network

    def parse_from_file(self, path):
        with open(path, "rb") as file:
            self._errors = [ParserError(n) for n in self._network._load(file.read())._graph.node if n.domain]
        if _fails("parse"):
            self._errors = [ParserError(self._network._graph.node[0])]
        self.num_errors = len(self._errors)
        return not self._errors

    def get_used_vc_plugin_libraries(self):
        return [VC_PLUGIN_LIBRARY] if _uses_parser_plugin(self._network._graph) else []

    def get_error(self, index):
        return self._errors[index]


class IOptimizationProfile(_Recorded):
    """The min, opt and max of each input, by name."""

    def __init__(self):
        self._ranges = {}

    def set_shape(self, name, *corners):
        self._ranges[name] = corners

    set_shape_input = set_shape


class ITimingCache(_Recorded):
    """The operators that have been timed, the version, and the card: by its name and its UUID."""

    def __init__(self, device, version, entries):
        self._device = device
        self._version = version
        self._entries = set(entries)

    def serialize(self):
        return json.dumps({"device": self._device, "version": self._version, "entries": sorted(self._entries)}).encode()

    def combine(self, other, ignore_mismatch):
        if other._version != self._version or (other._device != self._device and not ignore_mismatch):
            return False
        self._entries |= other._entries
        return True


def _card():
    return f"{nvml.current()[0]} {nvml.uuid(nvml.current_index())}"


class IBuilderConfig(_Recorded):
    """Holds the flags, the profiles and the timing cache."""

    def __init__(self):
        self._flags = {BuilderFlag.TF32}
        self._profiles = []
        self._timings = None
        self.plugins_to_serialize = []
        self.set_flag = self._flags.add
        self.clear_flag = self._flags.discard
        self.get_flag = self._flags.__contains__
        self.add_optimization_profile = self._profiles.append
        self.set_memory_pool_limit = lambda pool, size: None

    def create_timing_cache(self, data):
        try:
            return ITimingCache(**json.loads(data)) if data else ITimingCache(_card(), __version__, [])
        except ValueError:
            return _log("ERROR", "Serialization assertion failed: bad timing cache")

    def set_timing_cache(self, cache, ignore_mismatch):
        if cache._version != __version__ or (cache._device != _card() and not ignore_mismatch):
            _log("ERROR", "Timing cache header mismatch")
            return False
        self._timings = cache
        return True


class Builder(_Recorded):
    """Announces a timing of each operator that the cache lacks. An engine is a header, a line of JSON and ONNX."""

    def __init__(self, logger):
        _record_init(self, logger)
        self.create_builder_config = IBuilderConfig
        self.create_optimization_profile = IOptimizationProfile
        self.get_plugin_registry = IPluginRegistry
        self.create_network = lambda flags: INetworkDefinition()

    def build_serialized_network(self, network, config):
        if _fails("build"):
            return None
        known = config._timings._entries if config._timings else set()
        for operator in sorted({node.op_type for node in network._graph.node} - known):
            if BuilderFlag.ERROR_ON_TIMING_CACHE_MISS in config._flags:
                return _log("ERROR", f"Timing cache miss: {operator}")
            config.progress_monitor.phase_start(f"Timing {operator}", None, 1)
            config.progress_monitor.phase_finish(f"Timing {operator}")
            _log("VERBOSE", f"Timing Runner: {operator}")
            known.add(operator)
        facts = {
            "sm": nvml.current()[1],
            "profiles": [profile._ranges for profile in config._profiles] or [{}],
            "flags": [flag.name for flag in config._flags],
            "plugins": config.plugins_to_serialize,
            "fault": os.environ.get("FAKE_FAULT"),
        }
        header = struct.pack("<4s20x4B", b"ftrt", *_version())
        return header + json.dumps(facts).encode() + b"\n" + network._data


class Runtime(_Recorded):
    """Refuses an engine that is damaged, of another version or GPU, or that holds host code that is not allowed."""

    def __init__(self, logger):
        _record_init(self, logger)

    def deserialize_cuda_engine(self, data):
        if _fails("load"):
            return None
        data = bytes(data)
        try:
            facts, model = data[28:].split(b"\n", 1)
            facts = SimpleNamespace(**json.loads(facts))
            network = INetworkDefinition()._load(model)
        except Exception:
            return _log("ERROR", "Serialization assertion failed")
        if ".".join(map(str, data[24:28])) != __version__:
            return _log("ERROR", "The engine plan file is not compatible with this version of TensorRT")
        if facts.sm != nvml.current()[1]:
            return _log("ERROR", "The engine plan file is generated on an incompatible device")
        if "VERSION_COMPATIBLE" in facts.flags and not self.engine_host_code_allowed:
            return _log("ERROR", "Cannot deserialize engine with lean runtime: getEngineHostCodeAllowed() is false")
        in_lean_runtime = "VERSION_COMPATIBLE" in facts.flags and "EXCLUDE_LEAN_RUNTIME" not in facts.flags
        if in_lean_runtime and _uses_parser_plugin(network._graph) and VC_PLUGIN_LIBRARY not in facts.plugins:
            return _log("ERROR", "Cannot deserialize plugin since corresponding IPluginCreator not found")
        return ICudaEngine(facts, network)


class ICudaEngine(_Recorded):
    """Answers questions about an engine's tensors and profiles."""

    def __init__(self, facts, network):
        self._facts = facts
        self._network = network
        tensors = {tensor.name: tensor for tensor in network._inputs + network._outputs}
        self.num_io_tensors = len(tensors)
        self.num_optimization_profiles = len(facts.profiles)
        self.refittable = "REFIT" in facts.flags
        self.streamable_weights_size = streamable_weights if "WEIGHT_STREAMING" in facts.flags else 0
        self.weight_streaming_budget_v2 = self.streamable_weights_size
        self.device_memory_size_v2 = 1 << 30 if self.streamable_weights_size > 1 << 30 else 1024
        self.get_tensor_name = list(tensors).__getitem__
        self.get_tensor_mode = lambda name: TensorIOMode["INPUT" if tensors[name] in network._inputs else "OUTPUT"]
        self.get_tensor_dtype = lambda name: tensors[name].dtype
        self.get_tensor_shape = lambda name: tensors[name].shape
        self.get_tensor_format = lambda name, index: TensorFormat.LINEAR
        self.is_shape_inference_io = lambda name: tensors[name].is_shape_tensor
        self.get_tensor_location = lambda name: TensorLocation["HOST" if tensors[name].is_shape_tensor else "DEVICE"]
        self.get_tensor_profile_shape = lambda name, index: facts.profiles[index][name]
        self.get_tensor_profile_values = lambda index, name: facts.profiles[index][name]
        self.get_device_memory_size_for_profile_v2 = lambda index: 1024
        self.create_execution_context = lambda strategy: None if _fails("start") else IExecutionContext(self)

    def get_weight_streaming_automatic_budget(self):
        """As the real binding does, it cuts the answer to 32 bits."""
        return ctypes.c_int32(min(self.streamable_weights_size, nvml.current()[3] << 20)).value


class _InvalidDims:
    """What TensorRT gives for a shape that it can't work out."""

    def __len__(self):
        return -1

    def __getitem__(self, index):
        raise IndexError(index)


class IExecutionContext(_Recorded):
    """Runs the model in onnxruntime, on the addresses that it is given."""

    def __init__(self, engine):
        import onnxruntime

        self._network = engine._network
        self._fault = engine._facts.fault
        self._model = onnxruntime.InferenceSession(self._network._data)
        self._data_dependent = any(node.op_type == "NonZero" for node in self._network._graph.node)
        self._shapes = {tensor.name: tensor.shape for tensor in self._network._inputs}
        self._addresses = {}
        self._allocators = {}
        self.active_optimization_profile = 0
        self.set_output_allocator = self._allocators.__setitem__
        self.set_device_memory = lambda address, size: None
        self._inferred = False

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        self._inferred = False
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        self._inferred = False
        return True

    def set_optimization_profile_async(self, index, stream):
        if _fails("select"):
            raise RuntimeError("Error in set optimization profile async.")
        self.active_optimization_profile = index
        return True

    def infer_shapes(self):
        if self._infer():
            return []
        if _version() < (10, 13):
            raise Segfault
        raise RuntimeError("infer_shapes error code: -1")

    def get_tensor_shape(self, name):
        return self._shapes[name] if self._inferred or self._infer() else _InvalidDims()

    def _infer(self):
        try:
            self._shapes.update({name: (-1,) if self._data_dependent else a.shape for name, a in self._run().items()})
        except Exception as error:
            _log("ERROR", str(error))
            return False
        self._inferred = True
        return True

    def execute_async_v3(self, stream):
        if stream not in cuda.captures:
            return not _fails("run") and self._execute(stream)
        if _fails("capture"):
            return False
        if self._fault != "replay":
            cuda.captures[stream].append(lambda: self._execute(stream))
        return True

    def _execute(self, stream):
        for name, array in self._run().items():
            address = self._addresses[name]
            if self._data_dependent:
                address = self._allocators[name].reallocate_output_async(name, 0, array.nbytes + 64, 256, stream)
                self._allocators[name].notify_shape(name, array.shape)
            if self._fault in ("off", "nan") or (self._fault == "second-profile" and self.active_optimization_profile):
                array = array * array.dtype.type("nan" if self._fault == "nan" else 1.5)
            ctypes.memmove(address, array.tobytes(), array.nbytes)
        return True

    def _run(self):
        import numpy as np
        import onnx

        feed = {}
        for tensor in self._network._inputs:
            array = np.empty(self._shapes[tensor.name], onnx.helper.tensor_dtype_to_np_dtype(tensor.dtype.value))
            ctypes.memmove(array.ctypes.data, self._addresses[tensor.name], array.nbytes)
            feed[tensor.name] = array
        return dict(zip([t.name for t in self._network._outputs], self._model.run(None, feed), strict=True))
