"""A by-product is a file that a step leaves beside its result, to save a later run some of its work.

It is stored as a result of its own, under a key that leaves out some of the step's inputs: see `Step.by_product`. So gc
and `cache verify` treat it as any other. It stays on this machine, and the step's result is the same without it.

The worker finds it in the input folder BY_PRODUCT, which is empty if there is none. It leaves a file of that name in
`job.out`: a copy if it used the one that it was given, and else a new one or none.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from enginebuild.core.job import BY_PRODUCT
from enginebuild.store import digests
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from enginebuild.core.discovery.observe import Observer
    from enginebuild.core.step import KeyRecord, Step
    from enginebuild.store.local import Store


class ByProduct:
    """The by-product of one run of a step. `record` is that step's key record."""

    def __init__(self, step: Step[object], record: KeyRecord, store: Store) -> None:
        assert step.by_product
        self._step = step
        self._store = store
        self._key = digests.of_json(step.by_product.record(record["reads"].__getitem__))
        self._left_out = set(step.reads) - set(step.by_product.reads)
        self._given: Result[Any] = Result({}, {})

    def find(self, observer: Observer) -> None:
        """Look for one whose file is sound, and whose trace still holds."""
        for stored in self._store.results(self._key):
            if observer.holds(stored.trace, self._step.python) and all(
                map(self._store.has_locally, stored.files.values())
            ):
                self._given = stored
                return

    def step(self) -> Step[object]:
        """The step to run, which has what was found as one more input."""
        step = copy.copy(self._step)
        step.inputs = {**step.inputs, BY_PRODUCT: self._given}
        return step

    def take_from(self, result: Result[Any], observed: Collection[str]) -> str | None:
        """Move the by-product out of the step's result, and store it. `observed` is all that the tracer saw.

        If the step used the one that it was given, the result also gets the trace of the work that this saved.
        Returns an observation that has changed since `find`, if there is one. The result is then of no use.
        """
        digest = result.files.pop(BY_PRODUCT, None)
        if digest is None:
            return None
        if digest == self._given.files.get(BY_PRODUCT):
            earlier = self._given.trace
            if changed := [each for each, value in result.trace.items() if earlier.get(each, value) != value]:
                return changed[0]
            # Each `imports` observation lists all that a run looked for, so those of the longer run replace these.
            own = {each: value for each, value in result.trace.items() if not each.startswith("imports:")}
            merged = sorted((own | earlier).items())
            result.trace = {each: value for each, value in merged if each not in self._step.reads}
        if self._left_out.isdisjoint(observed):  # if not, the user's code has read what the key leaves out
            self._store.keep(self._key, Result({BY_PRODUCT: digest}, {}, result.trace))
        return None
