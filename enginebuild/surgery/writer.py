"""Write the nodes that replace one node, at any opset.

New nodes and constants are numbered in the order in which they are written, even those that end up unused. So writing
the same nodes in another order changes the ONNX file, and users' engines are built again.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery import inference, structure

END = 2**63 - 1
"""A Slice's end that means 'to the end'."""

Operand: TypeAlias = gs.Tensor | nodes.Array | np.generic | list[int] | float | None
"""An input of a new node. None leaves an optional input out, and anything but a tensor becomes a constant: an array
of its own type, a list of int64, and a plain number of the type of the node's first tensor.
"""


class NodeWriter:
    """Collects the nodes that a rule writes to replace one node. Call it to write a node: `write("Add", x, 1)`.

    Each new node is typed at once, and named after the replaced one: `conv1~Add`, `conv1~Add_1`.
    """

    def __init__(self, replaced_name: str, names: structure.UniqueNames, opset: int) -> None:
        self.names = names
        self.opset = opset
        self.stem = replaced_name.split("~")[0]
        """The name of the node in the source file, which may have been replaced several times since."""
        self.new_nodes: list[gs.Node] = []
        self._replaced_name = replaced_name

    def __call__(self, op: str, *inputs: Operand, **keywords: Any) -> gs.Tensor:
        """Write a node with one output, and return that.

        A keyword such as `axes` becomes an attribute or an input, whichever the graph's opset wants.
        A keyword that is None is left out.
        """
        return self.multi_output(op, 1, *inputs, **keywords)[0]

    def multi_output(self, op: str, output_count: int, *inputs: Operand, **keywords: Any) -> list[gs.Tensor]:
        """Write a node with any number of outputs, and return them."""
        operands, attrs = self._place_keywords(op, inputs, keywords)
        number_type = _number_type(op, operands)
        tensors = [self._as_tensor(operand, number_type) for operand in operands]
        name = self.fresh_name(op)
        outputs = [gs.Variable(self.names.fresh(f"{name}_output")) for _ in range(output_count)]
        node = gs.Node(op, name, attrs, tensors, outputs)
        self.new_nodes.append(node)
        inference.infer(node, self.opset, {})
        return outputs

    def copy_of(
        self, node: gs.Node, inputs: Sequence[Operand], output_count: int | None = None, **changed_attrs: Any
    ) -> list[gs.Tensor]:
        """Write a copy of `node` that has other inputs, and return its outputs.

        An attribute that is changed to None is left out. A copy of the replaced node keeps that node's name.
        """
        attrs = {**node.attrs, **changed_attrs}
        for key, value in node.attrs.items():
            # The old node's subgraphs are detached when it is removed, so the copy needs its own.
            if isinstance(value, gs.Graph) and key not in changed_attrs:
                attrs[key] = structure.clone(value, self.names, {})
        if output_count is None:
            output_count = len(node.outputs)
        outputs = self.multi_output(node.op, output_count, *inputs, **attrs)
        copy = self.new_nodes[-1]
        copy.domain = node.domain
        if node.name == self._replaced_name:
            copy.name = node.name
        return outputs

    def inline(self, subgraph: gs.Graph, arguments: Sequence[gs.Tensor]) -> list[gs.Tensor]:
        """Write a copy of a subgraph's nodes, with `arguments` as its inputs, and return its outputs."""
        replacements = {id(formal): actual for formal, actual in zip(subgraph.inputs, arguments, strict=True)}
        copy = structure.clone(subgraph, self.names, replacements)
        self.new_nodes += copy.nodes
        return list(copy.outputs)

    def fresh_name(self, suffix: str) -> str:
        """An unused name such as `conv1~suffix`."""
        return self.names.fresh(f"{self.stem}~{suffix}")

    def constant(self, values: Any) -> gs.Constant:
        return gs.Constant(self.fresh_name("constant"), np.asarray(values))

    # Short forms of common nodes.

    def cast(self, tensor: gs.Tensor, dtype: Any) -> gs.Tensor:
        """The tensor in this numpy type. No node is written if it has that type already."""
        if nodes.type_name(tensor) == np.dtype(dtype).name:
            return tensor
        return self("Cast", tensor, to=nodes.element_type(dtype))

    def in_float32(self, tensor: gs.Tensor) -> gs.Tensor:
        """The tensor in float32. If a Cast rounded it from float32, this is the tensor before that Cast."""
        cast = nodes.producer(tensor, "Cast")
        if cast and nodes.type_name(cast.inputs[0]) == "float32" and nodes.type_name(tensor) in nodes.FLOATS:
            return cast.inputs[0]
        return self.cast(tensor, np.float32)

    def slice(self, tensor: gs.Tensor, axis: int, start: int | gs.Tensor, end: int | gs.Tensor) -> gs.Tensor:
        """A range of one axis. `start` and `end` are numbers, or tensors of shape [1]."""
        starts = [start] if isinstance(start, int) else start
        ends = [end] if isinstance(end, int) else end
        return self("Slice", tensor, starts=starts, ends=ends, axes=[axis])

    def axis_size(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        """The length of one axis, as a tensor of shape [1]."""
        return self("Gather", self("Shape", tensor), [axis])

    def fixed_size(self, size: int) -> gs.Constant:
        """A number in the form that `axis_size` returns."""
        return self.constant(np.array([size], np.int64))

    def arange(self, size: gs.Tensor) -> gs.Tensor:
        """As numpy.arange: 0, 1, ... up to `size`, which is a tensor of shape [1]."""
        return self("Range", 0, self("Squeeze", size, axes=[0]), 1)

    def at_least(self, tensor: gs.Tensor, lowest: Operand) -> gs.Tensor:
        """As Max, which takes integers only from opset 12."""
        return self("Where", self("Less", tensor, lowest), lowest, tensor)

    def at_most(self, tensor: gs.Tensor, highest: Operand) -> gs.Tensor:
        """As Min, which takes integers only from opset 12."""
        return self("Where", self("Greater", tensor, highest), highest, tensor)

    def ceil_div(self, tensor: gs.Tensor, divisor: Operand) -> gs.Tensor:
        """The quotient of two integers that are not negative, rounded up."""
        return self("Div", self("Sub", self("Add", tensor, divisor), 1), divisor)

    def move_axis(self, tensor: gs.Tensor, source: int, destination: int) -> gs.Tensor:
        """As numpy.moveaxis. The tensor's rank must be known."""
        rank = len(tensor.shape)
        order = list(range(rank))
        order.insert(destination % rank, order.pop(source))
        if order == sorted(order):
            return tensor
        return self("Transpose", tensor, perm=order)

    def _place_keywords(
        self, op: str, inputs: Sequence[Operand], keywords: dict[str, Any]
    ) -> tuple[list[Operand], dict[str, Any]]:
        """A node's inputs and attributes, with each keyword where this opset's definition of `op` wants it."""
        schema = nodes.schema(op, self.opset)
        input_names = [] if schema is None else [parameter.name for parameter in schema.inputs]
        operands = list(inputs)
        attrs = {}
        for key, value in keywords.items():
            if value is None:
                continue
            if key in input_names:
                position = input_names.index(key)
                while len(operands) <= position:
                    operands.append(None)
                operands[position] = value
            else:
                attrs[key] = value
        while operands and operands[-1] is None:
            operands.pop()
        return operands, attrs

    def _as_tensor(self, operand: Operand, number_type: np.dtype[Any] | None) -> gs.Tensor:
        if operand is None:
            return gs.Variable.empty()
        if isinstance(operand, gs.Tensor):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(operand)
        if isinstance(operand, list):
            return self.constant(np.array(operand, np.int64))
        return self.constant(np.array(operand, number_type))


def _number_type(op: str, operands: Sequence[Operand]) -> Any:
    """The numpy type for the plain numbers among a node's operands: that of its first tensor, if it has one."""
    if op == "Where":
        operands = operands[1:]  # the first is the condition
    for operand in operands:
        if isinstance(operand, gs.Tensor):
            return nodes.dtype(operand)
    return None
