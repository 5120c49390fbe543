"""One spec, opened with its cache, its output folder and this machine. Every command on a spec starts here."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from enginebuild import spec
from enginebuild.common import urls
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.cache import Cache
from enginebuild.core.discovery.observe import Observer
from enginebuild.core.journal import Journal
from enginebuild.core.report import Listener
from enginebuild.core.scheduler import Scheduler
from enginebuild.errors import Error, UsageError
from enginebuild.outputs.folder import PRIVATE, OutputFolder
from enginebuild.outputs.lock import Lock, fetched_value
from enginebuild.plan.engine import EarlierChoices
from enginebuild.plan.machine import Machine
from enginebuild.plan.planner import Planner
from enginebuild.spec.patterns import Matcher
from enginebuild.store import cache_folder
from enginebuild.store.local import Store

if TYPE_CHECKING:
    from enginebuild.core.journal import JournalEntry
    from enginebuild.core.step import Name
    from enginebuild.core.toolchain import Python
    from enginebuild.outputs.checkout import Checkout
    from enginebuild.outputs.formats import ArtifactEntry, GpuMiss, LockRecord
    from enginebuild.outputs.judge import Judge
    from enginebuild.plan.tools import InstalledTools

_MOST_JOBS_BY_DEFAULT = 8


class Options(NamedTuple):
    """The flags of `enginebuild make`, which other commands share in part."""

    goals: Sequence[str] = ()
    targets: Sequence[str] = ()
    jobs: int | None = None
    keep_going: bool = False
    dry_run: bool = False
    force: bool = False
    until: str | None = None
    start: str | None = None
    """`--from`."""
    check: bool = True
    require_verified: bool = False
    require_checked: bool = False
    skip_unavailable: bool = False
    remote: str | None = None
    read_only: bool = False
    locked: bool = False
    ray: str | None = None
    warn_of_speed: bool = True
    """Off for the self-test, whose models are too small for their speed to mean anything."""
    update: bool = False
    """Resolve hub revisions and URLs again, and ignore the lock file."""
    locking: bool = False
    """Whether the build is to be recorded in the lock file."""
    upload_all: bool = False
    """Whether `lock` uploads every step's result, as `make` does."""


class Session:
    """What one command works with. Close it, or use it in a `with`, to stop its workers."""

    def __init__(self, file: str | os.PathLike[str] | None, options: Options, listener: Listener) -> None:
        self.options = options
        self.listener = listener
        path = spec.find(file)
        self.store = Store(cache_folder(), listener.warn)
        self.spec = spec.load(path, self.store.database)
        self.machine = Machine(self.spec.root)
        self.journal = Journal(self.spec.output / PRIVATE / "journal.json")
        self.folder = OutputFolder(self.spec, self.store, self.journal)
        self.lock_path = path.with_suffix(".lock")
        self.cache = Cache(self.spec.root, self.store, self._observer(), force=options.force, repin=options.update)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.cache.close()
        self.store.close()

    @cached_property
    def lock(self) -> Lock:
        """The lock file as it was when it was first needed. It is empty if there is no file."""
        return Lock.read(self.lock_path, self.store.database)

    def existing_lock(self) -> Lock:
        if not self.lock_path.exists():
            raise Error(f"there is no {self.lock_path.name} beside the spec: `enginebuild lock` writes it")
        return self.lock

    @cached_property
    def tools(self) -> InstalledTools:
        from enginebuild.plan.tools import InstalledTools

        return InstalledTools(self.spec, self.machine)

    @cached_property
    def judge(self) -> Judge:
        """It sees the spec and the inputs as this command's steps do."""
        from enginebuild.outputs.checkout import Checkout

        return self._judge(Checkout(self.spec, self.cache.observer, self.machine.matcher), self.tools, self.lock)

    def judge_now(self) -> Judge:
        """A judge that reads the spec, the lock file and the inputs again. They may have changed during a build."""
        from enginebuild.outputs.checkout import Checkout
        from enginebuild.plan.tools import InstalledTools

        now = spec.load(self.spec.path, self.store.database)
        lock = Lock.read(self.lock_path, self.store.database)
        checkout = Checkout(now, self._observer(), Matcher(now.root))
        return self._judge(checkout, InstalledTools(now, self.machine), lock)

    @property
    def remote_url(self) -> str | None:
        """The flag's, else the environment's, else the spec's. An empty one turns the remote off."""
        for given in (self.options.remote, os.environ.get("ENGINEBUILD_REMOTE")):
            if given is not None:
                return given if not given or urls.is_url(given) else os.path.abspath(os.path.expanduser(given))
        named = self.spec.remote
        return named if not named or urls.is_url(named) else str(self.spec.root / named)

    def connect(self, only_reads: bool = False) -> None:
        """Give the store its remote, if one is set. A command that `only_reads` has no use for a missing folder."""
        url = self.remote_url
        if url and not self.store.remote:
            from enginebuild.store.remotes.remote import Remote

            read_only = self.options.read_only or os.environ.get("ENGINEBUILD_REMOTE_READ_ONLY", "0") not in ("", "0")
            self.store.remote = Remote(url, read_only or only_reads, self.listener.warn, self.listener.transfer)
            if only_reads:
                self.store.remote.require_folder()

    def join_cluster(self) -> None:
        """Under `--ray`, send the steps of TensorRT to that cluster."""
        if not self.options.ray:
            return
        if not self.store.remote or self.store.remote.read_only:
            raise UsageError("--ray needs a remote that it can write to, as files travel through it: add --remote URL")
        from enginebuild.core.cluster import Cluster

        cluster = Cluster(self.options.ray, self.store)
        self.cache.cluster = cluster
        self.machine.cluster = cluster.hosts

    def planner(self) -> Planner:
        options = self.options
        if not options.update:
            self.cache.locked = self.lock.results()
        locked_graph = self._locked_graph if options.start else None
        return Planner(
            self.spec,
            self.machine,
            self,
            options.check,
            options.require_verified,
            locked_graph,
            options.force,
            options.skip_unavailable,
        )

    def scheduler(self, dry: bool = False) -> Scheduler:
        jobs = self.options.jobs or min(_cores(), _MOST_JOBS_BY_DEFAULT)
        keep_going = self.options.keep_going or dry
        listener = Listener() if dry else self.listener
        return Scheduler(self.cache, self.journal, listener, jobs, keep_going, dry, self._durations)

    def recall(self, step_id: str) -> JournalEntry | None:
        """What a step last came to in this output folder, unless its files have been lost."""
        entry = self.journal.last(step_id)
        return entry if entry and self.store.lost.isdisjoint(entry["result"]["files"].values()) else None

    def has_same_inputs(self, entry: JournalEntry, python: Python) -> bool:
        """Whether the user's code and files that a step read are as they were. Another machine has other packages."""
        read = entry["record"]["reads"] | entry["result"]["trace"]
        of_machine = ("package:", "installed:", "imports:", "environment:")
        own = {observation: value for observation, value in read.items() if not observation.startswith(of_machine)}
        return self.cache.observer.holds(own, python)

    def gpu_misses(self, path: str, can_measure: bool) -> list[GpuMiss]:
        """The misses that led to the engine at `path`, as the lock file and the manifest have them.

        Where they can be measured again, only the lock file's count, and under -B none.
        """
        record = None if self.options.update else self.lock.artifacts.get(path)
        locked = record["manifest"].get("gpu_misses", []) if record else []
        if can_measure:
            return [] if self.options.force else locked
        entry = self.folder.entries.get(path)
        return [*locked, *(entry.get("gpu_misses", []) if entry else [])]

    def earlier_choices(self, path: str) -> EarlierChoices:
        record = None if self.options.update else self.lock.artifacts.get(path)
        entry = self.folder.entries.get(path)
        return EarlierChoices(
            record["manifest"].get("chosen") if record else None, entry.get("chosen") if entry else None
        )

    def size_of(self, digest: str) -> int:
        """The manifest or the lock file may know it, so that the file need not be in the cache."""
        entries = [*self.folder.entries.values(), *(record["manifest"] for record in self.lock.artifacts.values())]
        known = (entry["size"] for entry in entries if entry["sha256"] == digest)
        return next(known, None) or self.store.need(digest).stat().st_size

    def triton_entries(self, path: str) -> list[ArtifactEntry]:
        """The former entries of the Triton model at `path`, whatever their version. The lock file's comes first.

        A version that was only built here does not take the place of a locked one in the next lock file, nor beside
        the version that is locked.
        """
        from enginebuild.outputs.artifact import folder_of

        records = self.lock.artifacts.items()
        locked = [record["manifest"] for each, record in records if folder_of(each) == folder_of(path)]
        if locked and (self.options.locking or path in self.lock.artifacts):
            return locked
        return [*locked, *(entry for each, entry in self.folder.entries.items() if folder_of(each) == folder_of(path))]

    def has_file(self, digest: str) -> bool:
        return self.store.has(digest)

    def shown(self, path: str) -> str:
        """A path in the output folder, as the user would type it."""
        return f"{self._shown_output}/{path}"

    @property
    def gpu_identity(self) -> str | None:
        """Of this machine's first GPU. The durations of steps are kept under it."""
        return next((card.identity for card in self.machine.gpus), None)

    def _observer(self) -> Observer:
        ours = {os.path.normpath(place) for place in (self.spec.output, self.store.folder, self.lock_path)}
        return Observer(self.spec.root, self.store, ours)

    def _judge(self, checkout: Checkout, tools: InstalledTools, lock: Lock) -> Judge:
        from enginebuild.outputs.judge import Judge

        locked = {} if self.options.update else {pin["key"]: pin["facts"] for pin in lock.pins.values()}

        def pinned(key: str) -> str | None:
            if key in locked:
                return fetched_value(locked[key])
            stored = self.store.pinned(key)
            return fetched_value(stored.facts) if stored else None

        return Judge(checkout, tools, lock, pinned)

    def _locked_graph(self, engine: Name) -> LockRecord:
        """For `--from onnx`: the lock file's record of an engine's graph. Raises Error unless it is current."""
        from enginebuild.outputs import artifact, judge

        lock = self.existing_lock()
        path = artifact.onnx_path(engine.model, str(engine.precision))
        fix = "run `enginebuild lock --until onnx` where the model can be exported"
        if stale := self.judge.locked([path], judge.SERVING):
            raise Error(f"--from onnx can't use {lock.path.name}; {fix}:\n{judge.describe(stale)}")
        if "sizes" not in lock.artifacts[path]:
            self.listener.warn(f"{lock.path.name} does not say which sizes {path} was checked at. To be sure, {fix}")
        return lock.artifacts[path]

    @cached_property
    def _shown_output(self) -> str:
        output = Path(os.path.normpath(self.spec.output))
        return (output.relative_to(Path.cwd()) if output.is_relative_to(Path.cwd()) else output).as_posix()

    def _durations(self) -> dict[str, float]:
        from enginebuild.store import timing

        return timing.durations(self.store.folder, self.gpu_identity)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
