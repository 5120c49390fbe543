"""The rewrites, with one module for each family.

The first rule that matches a node wins, so order counts: that of `_FAMILIES`, and then that of the rules in a module.
A rule is found by being a module-level name of its family, so a family must not import another's rule by name.
"""

from enginebuild.surgery.families import (
    arithmetic,
    attention,
    bits,
    deform_conv,
    fourier,
    fusions,
    integer_types,
    integers,
    loops,
    masks,
    matrices,
    miscompiled,
    norms,
    operators,
    optional_inputs,
    pooling,
    qdq,
    reshapes,
    roi_align,
    scatters,
    selections,
    sequences,
    sorting,
    spellings,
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
    optional_inputs,
    fusions,
    norms,
    attention,
    integers,
    qdq,
    uint8,
    reshapes,
    selections,
    scatters,
    operators,
    roi_align,
    spellings,
    arithmetic,
    bits,
    deform_conv,
    fourier,
    integer_types,
    masks,
    matrices,
    miscompiled,
    pooling,
    sorting,
)


def _collect_rules() -> list[Rule]:
    rules = []
    for family in _FAMILIES:
        rules += [value for value in vars(family).values() if isinstance(value, Rule)]
    return rules


RULES = _collect_rules()
