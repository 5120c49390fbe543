"""Find a step's result, or make it and record it.

A key leads to a set of results, each with the inputs that its run discovered. A hit is any whose inputs still hold.
The places asked are, in order: the lock file, the output folder's journal, the store and the remote.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from enginebuild.common.tuples import NamedTuple
from enginebuild.core import reasons
from enginebuild.core.discovery.observe import FOLDER, UNREADABLE, Observer
from enginebuild.errors import MissingInput, StepError
from enginebuild.store import digests, stamps
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from enginebuild.core.by_products import ByProduct
    from enginebuild.core.journal import JournalEntry
    from enginebuild.core.messages import Witness
    from enginebuild.core.report import StepListener
    from enginebuild.core.runner import Ran, Runner
    from enginebuild.core.step import KeyRecord, Step
    from enginebuild.store.local import Store


class ClusterRunner(Protocol):
    """Runs steps on other machines. See cluster.py."""

    def run(self, step: Step[object], root: Path, log: Path, listener: StepListener) -> Ran: ...

    def close(self) -> None: ...


class Edited(StepError):
    """An input changed while its step ran, so nobody can say what the result was made from."""


class Keyed:
    """A step with its key, for the inputs as they were when this was made."""

    def __init__(self, step: Step[object], record: KeyRecord) -> None:
        self.step = step
        self.record = record
        self.key = digests.of_json(record)

    def every_key(self) -> Iterator[str]:
        """Its key, and then those that earlier releases gave it."""
        yield self.key
        for retired in self.step.retired_params:
            yield digests.of_json({**self.record, "params": {**self.step.params, **retired}})

    def has_key(self, key: str) -> bool:
        return key == self.key or key in self.every_key()

    def require_inputs(self) -> None:
        """Raises StepError unless each file that it is declared to read is there."""
        for observation, value in self.record["reads"].items():
            if observation.startswith("env:") or digests.is_digest(value):
                continue
            file = reasons.subject(observation)
            if value == UNREADABLE:
                raise StepError(f"{file} can't be read")
            if value == FOLDER:
                raise StepError(f"{file} is a folder, not a file")
            raise MissingInput(f"{file} does not exist")


class Obtained(NamedTuple):
    """What a step came to after a miss: it ran, or its result was found elsewhere."""

    result: Result[Any] | None
    """None after a miss, if the step's cache mode is `only`."""
    source: str | None
    """Where the result was found. None if the step ran."""


class Cache:
    """Gives each step its result, from wherever that is cheapest, and runs the step as the last resort."""

    def __init__(self, root: Path, store: Store, observer: Observer, force: bool, repin: bool) -> None:
        self.root = root
        self.store = store
        self.observer = observer
        self.force = force
        """Whether steps run again although they have a result (-B)."""
        self.repin = repin
        """Whether pinned steps run again (`lock --update`)."""
        self.locked: dict[str, Result[Any]] = {}
        """The lock file's results, by key."""
        self.cluster: ClusterRunner | None = None
        self._made: set[str] = set()
        """The keys of the steps that this build has run to their end."""
        self._tried: set[str] = set()

    @cached_property
    def runner(self) -> Runner:
        from enginebuild.core.runner import Runner

        return Runner(self.root, self.store, self.observer.unlisted)

    def close(self) -> None:
        if "runner" in vars(self):
            self.runner.pool.close()
        if self.cluster:
            self.cluster.close()

    def keyed(self, step: Step[object]) -> Keyed:
        return Keyed(step, step.record(lambda observation: self.observer.value(observation, step.python)))

    def find(self, keyed: Keyed, last: JournalEntry | None = None) -> Result[Any] | None:
        """A result that this machine knows of. `last` is what the step last came to in this output folder."""
        step = keyed.step
        if not self._may_reuse(keyed):
            return None
        previous: Result[Any] | None = None
        if last and keyed.has_key(last["key"]) and keyed.key not in self._made:
            previous = Result(**last["result"])
        if given := self.given(keyed):
            is_same = previous and previous.files == given.files and previous.facts == given.facts
            return previous if is_same else given
        if step.cache == "pin":
            return self._first_valid([self._pin(keyed) or previous], step)
        stored = (result for key in keyed.every_key() for result in self.store.results(key))
        return self._first_valid([previous], step) or self._first_valid(stored, step)

    def given(self, keyed: Keyed) -> Result[Any] | None:
        """The lock file's result, which outranks any other as long as its files can be had."""
        if given := keyed.step.given:
            return given if self.store.lost.isdisjoint(given.files.values()) else None
        if not self.locked or keyed.key in self._made:
            return None
        for key in keyed.every_key():
            if result := self.locked.get(key):
                return result if all(map(self.store.has, result.files.values())) else None
        return None

    def obtain(self, keyed: Keyed, listener: StepListener) -> Obtained:
        """After `find` has missed: wait for another build, ask the remote, or run the step. Safe in any thread."""
        with self.store.lock(keyed.key, self.runner.waiting(listener, "another build, which is running this step")):
            if found := self.find(keyed):
                return Obtained(found, "another build")
            if found := self._from_remote(keyed):
                self._keep(keyed, found)
                return Obtained(found, "the remote")
            if keyed.step.cache == "only":
                return Obtained(None, None)
            result = self._run(keyed, listener)
            self._keep(keyed, result)
            self._made.add(keyed.key)
            return Obtained(result, None)

    def _from_remote(self, keyed: Keyed) -> Result[Any] | None:
        remote = self.store.remote
        if not remote or not self._may_reuse(keyed) or self._pin(keyed):
            return None
        holds = partial(self.observer.holds, python=keyed.step.python)
        found = (result for key in keyed.every_key() for result in remote.results(key, holds))
        return self._first_valid(found, keyed.step)

    def _keep(self, keyed: Keyed, result: Result[Any]) -> None:
        if keyed.step.cache == "pin":
            pin = self._pin(keyed)
            if pin and pin.files != result.files:
                raise StepError("its content is no longer what was pinned: `enginebuild lock --update` accepts that")
            self.store.pin(keyed.key, result)
        elif keyed.step.cache != "never":
            self.store.keep(keyed.key, result)

    def _pin(self, keyed: Keyed) -> Result[Any] | None:
        if keyed.step.cache != "pin" or not self._may_reuse(keyed):
            return None
        return self.locked.get(keyed.key) or self.store.pinned(keyed.key)

    def _may_reuse(self, keyed: Keyed) -> bool:
        mode = keyed.step.cache
        if mode == "never":
            return False
        runs_again = (mode == "record" and self.force) or (mode == "pin" and self.repin) or keyed.step.replaces
        return not runs_again or keyed.key in self._made

    def _first_valid(self, results: Iterable[Result[Any] | None], step: Step[object]) -> Result[Any] | None:
        """The first result whose files are not lost, and whose discovered inputs are as they were."""
        for result in filter(None, results):
            if self.store.lost.isdisjoint(result.files.values()) and self.observer.holds(result.trace, step.python):
                return result
        return None

    def _run(self, keyed: Keyed, listener: StepListener) -> Result[Any]:
        step = keyed.step
        if step.given:
            raise StepError("the file that the lock file pins is in neither the cache nor the remote")
        if step.computed:
            return step.computed
        if not step.function:
            (only,) = step.inputs.values()
            return Result(only.files, only.facts)
        before = self._confirm_reads(keyed)
        log = self.store.log(keyed.key)
        if keyed.key not in self._tried:  # a second try adds to the log of the first
            self._tried.add(keyed.key)
            log.unlink(missing_ok=True)
        by_product = self._by_product(keyed)
        if self.cluster and step.python.node:
            ran = self.cluster.run(step, self.root, log, listener)
        else:
            ran = self.runner.run(by_product.step() if by_product else step, log, listener, keyed.record["reads"])
        for path, stamp in before.items():
            if stamps.of(path) != stamp:
                raise Edited(f"{self._relative(path)} changed while the step ran")
        self._confirm_reads(keyed)  # a commit to a database's log leaves the database's own stamp as it was
        if not step.python.node and step.python.has_changed():
            raise StepError("packages were installed or removed while the step ran: run the build again")
        for observation, witness in sorted(ran.observations.items()):
            if observation not in step.reads:
                ran.result.trace[observation] = self._confirm(observation, witness, step)
        if by_product and (changed := by_product.take_from(ran.result, ran.observations)):
            raise Edited(f"{reasons.subject(changed)} changed during the build")
        return ran.result

    def _by_product(self, keyed: Keyed) -> ByProduct | None:
        if not keyed.step.by_product:
            return None
        from enginebuild.core.by_products import ByProduct

        by_product = ByProduct(keyed.step, keyed.record, self.store)
        if self._may_reuse(keyed):
            by_product.find(self.observer)
        return by_product

    def _confirm_reads(self, keyed: Keyed) -> dict[str, stamps.Stamp | None]:
        """The stamps of the declared inputs. Raises Edited unless they still are what the key says."""
        step = keyed.step
        paths = (path for observation in step.reads for path in self.observer.paths(observation, step.python))
        before = {path: stamps.settled(path) for path in paths}
        for observation, value in keyed.record["reads"].items():
            if self.observer.look(observation, step.python) != value:
                raise Edited(f"{reasons.subject(observation)} changed during the build")
        return before

    def _confirm(self, observation: str, witness: Witness, step: Step[object]) -> str:
        """A discovered input's value. Raises Edited unless it still is as the step saw it."""
        value = self.observer.refresh(observation, step.python)
        is_other_value = witness.get("value", value) != value
        if "stamp" in witness:
            path, stamp = witness["stamp"]
            if is_other_value or stamps.of(path) != stamp:
                raise Edited(f"{self._relative(path)} changed while the step ran")
        elif is_other_value:
            raise Edited(f"{reasons.subject(observation)} changed while the step ran")
        return value

    def _relative(self, path: str) -> str:
        return Path(path).relative_to(self.root).as_posix() if Path(path).is_relative_to(self.root) else path
