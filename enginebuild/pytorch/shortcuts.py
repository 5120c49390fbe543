"""Spare the dynamo exporter some work whose result onnxscript throws away. The graph stays the same.

These reach into onnxscript. Where another version of it lacks what one needs, that one does nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from onnxscript import values
from onnxscript.rewriter import pattern


@contextlib.contextmanager
def applied() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for shortcut in (_parse_functions_on_demand, _try_rules_on_their_own_operator):
            with contextlib.suppress(AttributeError):
                stack.enter_context(shortcut())
        yield


def _parse_functions_on_demand() -> contextlib.AbstractContextManager[object]:
    """To list its translations, onnxscript parses the source of some 500 functions, and takes only their domain."""
    parse = values.TracedOnnxFunction.function_ir.fget

    def function_ir(function: Any) -> _Unparsed:
        return _Unparsed(function.opset.domain, functools.cache(lambda: parse(function)))

    return mock.patch.object(values.TracedOnnxFunction, "function_ir", property(function_ir))


class _Unparsed:
    """Stands for a parsed function, and parses it when more than its domain is asked for."""

    def __init__(self, domain: str, parse: Callable[[], object]) -> None:
        self.domain = domain
        self._parse = parse

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parse(), name)


def _try_rules_on_their_own_operator() -> contextlib.AbstractContextManager[object]:
    """The optimiser tries each rule on each node, and is slow to find that a rule ends in another operator."""
    try_rewrite = pattern.RewriteRule.try_rewrite

    @functools.cache
    def operator_of(rule: Any) -> str | None:
        """None if the rule may match several."""
        try:
            _domain, operator, _overload = rule._target_pattern.output_nodes[0].op_identifier()
        except (AttributeError, IndexError, TypeError):
            return None
        return str(operator)

    def try_if_it_may_match(rule: Any, model: Any, graph: Any, node: Any, **options: Any) -> Any:
        if operator_of(rule) not in (None, node.op_type):
            return None
        return try_rewrite(rule, model, graph, node, **options)

    return mock.patch.object(pattern.RewriteRule, "try_rewrite", try_if_it_may_match)
