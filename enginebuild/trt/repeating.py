"""Call an engine again and again at one size, as a server does.

A kernel may read its input before an earlier kernel has written it. The first call of a size hides that, as it launches
its kernels slowly. So does a repeat with the same values, which finds its own results left in the GPU's memory.
"""

from collections.abc import Iterator
from dataclasses import replace

from enginebuild.accuracy.cases import Arrays, Case
from enginebuild.trt.harness import Harness
from enginebuild.trt.runtime.context import ExecutionContext

_ROUNDS = 4


def other_outputs(
    harness: Harness, context: ExecutionContext, case: Case, first: Arrays
) -> Iterator[tuple[Case, Arrays]]:
    """Run a case in turns with other values, and yield its outputs where they are not the same as `first`.

    Only a case at a min or an opt is repeated. The kernels of a max take long, and so don't overtake each other.
    """
    sizes = context.sizes(harness.engine_inputs(case.inputs))
    seeded = (*harness.seeded_opts, *harness.seeded_mins)
    other = next((arrays for arrays in seeded if context.sizes(harness.engine_inputs(arrays)) == sizes), None)
    if other is None:
        return
    profile = case.profiles[0]
    runs = [harness.run_in(context, profile, case.label, arrays) for arrays in [other, case.inputs] * _ROUNDS]
    for outputs in runs[1::2]:
        if any(array.tobytes() != first[name].tobytes() for name, array in outputs.items()):
            yield replace(case, label=f"{case.label}, when that size is called again and again"), outputs
