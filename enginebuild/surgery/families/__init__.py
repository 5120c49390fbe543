"""The rewrites, one module a family. The first rule that matches a node wins, so order counts."""

from enginebuild.surgery.families import (
    attention,
    fusions,
    integers,
    loops,
    norms,
    omitted,
    operators,
    qdq,
    reshapes,
    scatters,
    sequences,
    training,
    types,
    uint8,
)
from enginebuild.surgery.rewrite import Rule

_FAMILIES = (
    types,
    training,
    sequences,
    loops,
    omitted,
    fusions,
    norms,
    attention,
    integers,
    qdq,
    uint8,
    reshapes,
    scatters,
    operators,
)

RULES = [rule for family in _FAMILIES for rule in vars(family).values() if isinstance(rule, Rule)]
