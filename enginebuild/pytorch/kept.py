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
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import onnx_ir

from enginebuild.core.job import BY_PRODUCT, Job
from enginebuild.pytorch import ir_files
from enginebuild.pytorch.call import Flat, Outputs
from enginebuild.pytorch.python_state import PythonState
from enginebuild.pytorch.transcript import REAL_TENSORS, Gap, Transcript, layout

FORMAT = 1
"""The version of the file: a line of JSON that identifies the model, one with the bounds, and then the graph."""


class Program(NamedTuple):
    """A kept program with the model's weights, ready for the optimiser."""

    model: onnx_ir.Model
    bounds: dict[str, list[int]]


class Keeper:
    """Finds or keeps the traced program of one model. Make it when the model is as it will be traced."""

    def __init__(self, flat: Flat, transcript: Transcript, job: Job[object]) -> None:
        self._transcript = transcript
        self._given = job.inputs[BY_PRODUCT] / BY_PRODUCT
        self._kept = job.out / BY_PRODUCT
        self._weights = dict(flat.named_parameters(remove_duplicate=False))
        self._weights.update(flat.named_buffers(remove_duplicate=False))
        self._constants: Container[int] = ()
        """The ids of the real tensors that `forward` may use, since their values are in the header."""
        self._header = b""
        """The file's first line, which must be the same for a program to be used."""
        if not transcript.gap:
            with transcript.giving_up_on_errors():
                state = PythonState(flat.model, self._weights.values())
                self._constants = state.constants
                header = {"version": FORMAT, "transcript": transcript.digest, "state": state.digest}
                self._header = json.dumps(header).encode() + b"\n"

    def find(self) -> Program | None:
        """The program that the step was given, if tracing would give the same."""
        if self._transcript.gap or not self._given.exists():
            return None
        content = self._given.read_bytes()
        if not content.startswith(self._header):
            print("the kept program does not suit: more than the values of the parameters and buffers has changed")
            return None
        with self._transcript.giving_up_on_errors():  # an error would send the export on to its next attempt
            program = self._read(content)
            shutil.copyfile(self._given, self._kept)
            print("the kept program is used, so the model is not traced")
            return program
        return None

    def watch_tracing(self, forward: Callable[[], Outputs]) -> Outputs:
        """Call `forward` for the exporter, and look out for real tensors, whose values may get into the graph."""

        def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with self._transcript.giving_up_on_errors():
                self._check_tensors((args, kwargs))
            return function(*args, **kwargs)

        outputs = self._transcript.observe(forward, call)
        with self._transcript.giving_up_on_errors():
            self._check_tensors(outputs)
        return outputs

    def keep(self, exported: Any, bounds: dict[str, list[int]]) -> Program | None:
        """Keep an ONNXProgram that has not been optimised. Returns what `find` would, or None if it can't be kept."""
        if not self._transcript.gap:
            with self._transcript.giving_up_on_errors():  # another torch or onnx_ir may lack what is used here
                return self._write(exported, bounds)
        print(f"the traced program is not kept: {self._transcript.gap}")
        return None

    def _write(self, exported: Any, bounds: dict[str, list[int]]) -> Program:
        if "NonStrict" not in str(exported._capture_strategy):
            raise Gap("dynamo traced the model's code")
        graph = ir_files.write(exported.model, self._weights_among(exported.model.graph.initializers))
        content = self._header + json.dumps(bounds).encode() + b"\n" + graph
        program = self._read(content)
        if not ir_files.is_faithful(program.model, exported.model):
            raise Gap("a file can't hold all that the optimiser is given")
        self._kept.write_bytes(content)
        return program

    def _check_tensors(self, value: Any) -> None:
        if type(value) in REAL_TENSORS and id(value) not in self._constants:
            raise Gap("`forward` uses a tensor that the exporter does not know as the model's")
        if isinstance(value, slice):
            self._check_tensors((value.start, value.stop, value.step))
        elif isinstance(value, list | tuple | dict):
            for each in value.values() if isinstance(value, dict) else value:
                self._check_tensors(each)

    def _weights_among(self, initializers: Any) -> list[str]:
        """Those that are the model's parameters and buffers. The others are constants, and are kept with the graph."""
        storages = {weight.untyped_storage().data_ptr() for weight in self._weights.values() if weight.numel()}
        found = []
        for name, value in initializers.items():
            tensor = value.const_value.raw
            weight = self._weights.get(name)
            if weight is not None and (weight.data_ptr(), layout(weight)) == (tensor.data_ptr(), layout(tensor)):
                found.append(name)
            elif weight is not None or tensor.untyped_storage().data_ptr() in storages:
                raise Gap(f"the graph has a weight in another form than the model does: {name}")
        return found

    def _read(self, content: bytes) -> Program:
        _, bounds, model = content.split(b"\n", 2)
        return Program(ir_files.read(model, self._weights), json.loads(bounds))
