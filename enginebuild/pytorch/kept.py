"""Keep the traced program of a model, so that new weights need no tracing.

What is kept is the ONNX graph from before the exporter's optimiser, without its weights. The optimiser folds and merges
weights by their values, so it runs every time. An export that traces also goes on from what it has kept, and so both
ways give the same bytes.

A kept program is used only if all of these hold. Whatever can't be shown to hold means tracing again.

- The step has the same key but for the checkpoint, and the program's trace holds: core/by_products.py sees to that.
- Python learnt the same from the new weights, while the model was loaded, wrapped and run: see transcript.py.
- The model holds the same, apart from the values of its parameters and buffers: see python_state.py.
- The exporter gave `forward` fake tensors in place of those, and `forward` reached no other that may differ.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import onnx
import onnx_ir
from onnx_ir.tensor_adapters import TorchTensor

from enginebuild.common import faults
from enginebuild.common.filenames import BY_PRODUCT
from enginebuild.core.job import Job
from enginebuild.pytorch.call import Flat, Outputs
from enginebuild.pytorch.python_state import PythonState
from enginebuild.pytorch.transcript import REAL_TENSORS, Transcript, layout

FORMAT = 1
"""The version of the file: two lines of JSON, and then the graph as ONNX."""

_MOST_CONSTANT_BYTES = 1 << 26


class Program(NamedTuple):
    """A kept program with the model's weights, ready for the optimiser."""

    model: onnx_ir.Model
    bounds: dict[str, list[int]]


class _CannotKeep(Exception):
    """Its message says why."""


class Keeper:
    """Finds or keeps the traced program of one model. Make it when the model is as it will be traced."""

    def __init__(self, flat: Flat, transcript: Transcript, job: Job[object]) -> None:
        self._transcript = transcript
        self._given = job.inputs[BY_PRODUCT] / BY_PRODUCT
        self._kept = job.out / BY_PRODUCT
        self._weights = dict(flat.named_parameters(remove_duplicate=False))
        self._weights.update(flat.named_buffers(remove_duplicate=False))
        state = PythonState(flat.model, self._weights.values())
        if state.gap:
            transcript.give_up(state.gap)
        self._constants = state.constants
        self._identity = {"version": FORMAT, "transcript": transcript.digest, "state": state.digest}

    def find(self) -> Program | None:
        """The program that the step was given, if tracing would give the same."""
        if self._transcript.gap or not self._given.exists():
            return None
        content = self._given.read_bytes()
        if not content.startswith(self._start()):
            print("the kept program does not suit: more than the values of the parameters and buffers has changed")
            return None
        program = self._read(content)
        shutil.copyfile(self._given, self._kept)
        print("the kept program is used, so the model is not traced")
        return program

    def watch_tracing(self, forward: Callable[[], Outputs]) -> Outputs:
        """Call `forward` for the exporter, and look out for real tensors, whose values may get into the graph."""

        def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self._check_tensors((args, kwargs))
            return function(*args, **kwargs)

        outputs = self._transcript.observe(forward, call)
        self._check_tensors(outputs)
        return outputs

    def keep(self, exported: Any, bounds: dict[str, list[int]]) -> Program | None:
        """Keep an ONNXProgram that has not been optimised. Returns what `find` would, or None if it can't be kept."""
        try:
            if self._transcript.gap:
                raise _CannotKeep(self._transcript.gap)
            if "NonStrict" not in str(exported._capture_strategy):
                raise _CannotKeep("dynamo traced the model's code")
            content = self._write(exported.model, bounds)
            program = self._read(content)
            if list(_outline(program.model)) != list(_outline(exported.model)):
                raise _CannotKeep("a file can't hold all that the optimiser is given")
        except Exception as error:  # another version of torch or onnx_ir may lack what is used here
            faults.raise_if_machine_fault(error)
            print(f"the traced program is not kept: {error}")
            return None
        self._kept.write_bytes(content)
        return program

    def _check_tensors(self, value: Any) -> None:
        if type(value) in REAL_TENSORS and id(value) not in self._constants:
            self._transcript.give_up("`forward` uses a tensor that the exporter does not know as the model's")
        elif isinstance(value, list | tuple | dict):
            for each in value.values() if isinstance(value, dict) else value:
                self._check_tensors(each)
        elif isinstance(value, slice):
            self._check_tensors((value.start, value.stop, value.step))

    def _start(self) -> bytes:
        """The file's first line, which must be the same for the program to be used."""
        return json.dumps(self._identity).encode() + b"\n"

    def _write(self, model: onnx_ir.Model, bounds: dict[str, list[int]]) -> bytes:
        weights = self._weights_among(model.graph.initializers)
        tensors = [value.const_value for value in weights]
        try:
            for value, tensor in zip(weights, tensors, strict=True):
                value.const_value = onnx_ir.ExternalTensor(
                    "checkpoint", None, None, tensor.dtype, shape=tensor.shape, name=value.name
                )
            graph = onnx_ir.serde.serialize_model(model).SerializeToString()
        finally:
            for value, tensor in zip(weights, tensors, strict=True):
                value.const_value = tensor
        notes = {"bounds": bounds, "names": [_name_counters(each) for each in _graphs(model)]}
        notes["versions"] = [node.version for each in _graphs(model) for node in each]
        return self._start() + json.dumps(notes).encode() + b"\n" + bytes(graph)

    def _weights_among(self, initializers: Any) -> list[onnx_ir.Value]:
        """Those that are the model's parameters and buffers. The others are constants, and are kept with the graph."""
        storages = {weight.untyped_storage().data_ptr() for weight in self._weights.values() if weight.numel()}
        found = []
        constant_bytes = 0
        for name, value in initializers.items():
            tensor = value.const_value.raw
            weight = self._weights.get(name)
            if weight is not None and (weight.data_ptr(), layout(weight)) == (tensor.data_ptr(), layout(tensor)):
                found.append(value)
            elif weight is not None or tensor.untyped_storage().data_ptr() in storages:
                raise _CannotKeep(f"the graph has a weight in another form than the model does: {name}")
            else:
                constant_bytes += tensor.nbytes
        if constant_bytes > _MOST_CONSTANT_BYTES:
            raise _CannotKeep("the model has large tensors that are neither parameters nor buffers")
        return found

    def _read(self, content: bytes) -> Program:
        _, line, graph = content.split(b"\n", 2)
        notes = json.loads(line)
        model = onnx_ir.serde.deserialize_model(onnx.ModelProto.FromString(graph))
        for name, value in model.graph.initializers.items():
            if isinstance(value.const_value, onnx_ir.ExternalTensor):
                value.const_value = TorchTensor(self._weights[name], name=name)
        for each, counters in zip(_graphs(model), notes["names"], strict=True):
            names = vars(each._name_authority)
            names.update({key: set(value) if isinstance(value, list) else value for key, value in counters.items()})
        for node, version in zip((node for each in _graphs(model) for node in each), notes["versions"], strict=True):
            node.version = version
        return Program(model, notes["bounds"])


def _graphs(model: onnx_ir.Model) -> list[onnx_ir.Graph]:
    if model.functions:
        raise _CannotKeep("the graph has functions")
    return list(model.graphs())


def _name_counters(graph: onnx_ir.Graph) -> dict[str, Any]:
    """What decides the names that the optimiser gives to new values. ONNX has no place for it."""
    return {
        key: sorted(value) if isinstance(value, set) else value for key, value in vars(graph._name_authority).items()
    }


def _outline(model: onnx_ir.Model) -> Iterator[object]:
    """What the optimiser can see of a model, and a round trip through ONNX may lose."""
    for graph in _graphs(model):
        for value in (*graph.inputs, *graph.initializers.values(), *(each for node in graph for each in node.outputs)):
            uses = [(node.name, index) for node, index in value.uses()]
            yield value.name, value.type, str(value.shape), value.const_value is None, uses
