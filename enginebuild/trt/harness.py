"""What the steps that run engines share: load a job's engine on this GPU, run it, time it, and keep its timing data."""

import hashlib
import json
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from enginebuild.accuracy import cases, inputs
from enginebuild.accuracy.cases import Arrays
from enginebuild.common import faults, shapes
from enginebuild.common.builders import RTX
from enginebuild.common.contracts import Latency, RunParams, SpeedupFindings
from enginebuild.common.filenames import ENGINE
from enginebuild.common.gpu import Gpu
from enginebuild.common.shapes import Profile
from enginebuild.core import gpu_locks
from enginebuild.core.job import Job
from enginebuild.errors import Error, StepError
from enginebuild.store import files
from enginebuild.store.timing import TimingStore
from enginebuild.trt import latency
from enginebuild.trt.runtime import gpu_faults
from enginebuild.trt.runtime.context import PLAIN, ExecutionContext, Speedups
from enginebuild.trt.runtime.deserialised import DeserialisedEngine
from enginebuild.trt.runtime.errors import GpuFault, InputError, LoadError, NoRuntime, NotAnEngine, StartError
from enginebuild.trt.runtime.library import echo, load

_OTHER_SEED = 1_000_003
"""No case was made with it."""


class WrongGpu(Exception):
    """The engine will not load or start on this GPU, and was never meant to."""


class EngineFault(StepError):
    """The engine does not load, start or run on a GPU that it is meant for, and the machine is not the cause."""


class Harness:
    """A job's engine, loaded on this GPU, with the timing data that is kept for it. Get one from `start`."""

    def __init__(self, job: Job[RunParams], engine: DeserialisedEngine, take_gpu: Callable[[], None] | None) -> None:
        """`take_gpu` waits until no other step uses the GPU. It is None for a step that never has the GPU alone."""
        self.job = job
        self._take_gpu = take_gpu
        self.engine = engine
        self.profiles: list[Profile] = job.params["profiles"] or [{}]
        self.runtime_cache: bytes | None = None
        """RTX's runtime cache, with the general kernels compiled so far and no specialised ones."""
        self.profile_names = job.context.get("profile_names") or engine.profile_names
        self._timing_store: TimingStore | None = None
        cache = job.context.get("cache")
        gpu = job.context.get("gpu")
        if cache and gpu:
            self._timing_store = TimingStore.of(Path(cache), Gpu(**gpu), engine.library.name, engine.library.version)
            with suppress(OSError):
                self.runtime_cache = self._timing_store.runtime(self._runtime_cache_name).read_bytes()

    @property
    def specialises(self) -> bool:
        """Whether the engine has two sets of kernels: RTX's general ones, and those it compiles for one shape."""
        has_dynamic_input = any(each.min != each.max for ranges in self.engine.profiles for each in ranges)
        return self.engine.library.name == RTX and has_dynamic_input

    @contextmanager
    def execution_context(self, speedups: Speedups = PLAIN) -> Iterator[ExecutionContext]:
        """Start the engine. The general kernels that RTX compiles meanwhile are kept in `runtime_cache`."""
        self.job.phase("starting the engine")
        with _finding_the_cause(self.job):
            context = ExecutionContext(self.engine, self.runtime_cache, speedups)
        with closing(context):
            if self.runtime_cache and not context.cache_accepted:
                self.job.warn(f"{self.engine.library} refused its runtime cache, so kernels are compiled anew")
            yield context
            if speedups.specialise == "NONE":
                self.runtime_cache = context.runtime_cache()

    def run(
        self, context: ExecutionContext, label: str, arrays: Arrays, only: int | None = None
    ) -> Iterator[tuple[str, Arrays]]:
        """Run `arrays` in every profile that fits, since each has kernels of its own; or in `only`, if that fits.

        Yields the outputs of each run, after `label` with the profile's name added.
        """
        values = self.engine_inputs(arrays)
        for profile in self.engine.fitting_profiles(context.sizes(values)):
            if only is not None and profile != only:
                continue
            where = label
            if len(self.engine.profiles) > 1:
                where += f" (profile {self.profile_names[profile]})"
            self.job.phase(f"running at {where}")
            yield where, self.run_in(context, profile, where, arrays)

    def run_in(self, context: ExecutionContext, profile: int, label: str, arrays: Arrays) -> Arrays:
        """Run `arrays` in one profile, which they must fit."""
        values = self.engine_inputs(arrays)
        try:
            return context.run_arrays(values, profile)
        except StepError as error:
            raise_if_in_doubt(self.job, error)
            raise EngineFault(f"the engine failed at {label}: {_message(self.job, error)}") from None

    def seeded_inputs(self, sizes: dict[str, int], seed: int = 0) -> Arrays:
        """Random inputs with these sizes of the named dimensions. They are the same on every run."""
        return inputs.make(self.job.params["inputs"], sizes, self.job.params["feeds"], seed=seed)

    @cached_property
    def seeded_opts(self) -> list[Arrays]:
        """Inputs at each distinct opt, with other values than any case has."""
        return self._seeded_at(self.opts().values())

    @cached_property
    def seeded_mins(self) -> list[Arrays]:
        """The same for each min that is no opt."""
        mins = [shapes.corners(profile)[0] for profile in self.profiles]
        return self._seeded_at(sizes for sizes in mins if sizes not in self.opts().values())

    def _seeded_at(self, each_sizes: Iterable[dict[str, int]]) -> list[Arrays]:
        distinct = {tuple(sizes.items()): sizes for sizes in each_sizes}
        return [self.seeded_inputs(sizes, seed=_OTHER_SEED) for sizes in distinct.values()]

    def opts(self) -> dict[str, dict[str, int]]:
        """The opt of each of the engine's profiles, by the profile's name."""
        names = self.profile_names[: len(self.engine.profiles)]
        return {name: shapes.corners(profile)[1] for name, profile in zip(names, self.profiles, strict=False)}

    def measure_latency(self, context: ExecutionContext, seconds: float, required: bool = False) -> dict[str, Latency]:
        """The latency at the opt of each profile, by the profile's name.

        A profile that can't be timed is left out, with a warning, since that says nothing against the engine's outputs.
        With `required`, it is an error. The latency is recorded in this GPU's timing data too, unless the context
        specialises every shape, which `load_engine` does only on request.
        """
        if self._take_gpu:
            self.job.phase("waiting for its turn to time")
            self._take_gpu()
        by_profile: dict[str, Latency] = {}
        for name, opt in self.opts().items():
            self.job.phase(f"timing profile {name}")
            try:
                same_call = next((each for each in by_profile.values() if each["sizes"] == opt), None)
                by_profile[name] = same_call or self._time(context, opt, seconds)
            except Exception as error:  # cuda-bindings and TensorRT raise many kinds
                traceback.print_exc()
                message = f"the latency of profile {name} was not measured: {error}"
                if required or self.job.context.get("shares_gpu"):
                    raise StepError(message) from None
                self.job.retire()
                self.job.warn(message)
        if by_profile and self._take_gpu and self._timing_store and context.speedups.specialise == "NONE":
            try:
                self._timing_store.record_latency(self._goal, by_profile)
            except OSError as error:
                self.job.warn(f"the latency was not saved with this GPU's timing data: {error}")
        return by_profile

    def save_runtime_cache(self) -> None:
        if self._timing_store and self.runtime_cache:
            path = self._timing_store.runtime(self._runtime_cache_name)
            with self._timing_store.locked(path):
                files.write(path, self.runtime_cache)

    def _time(self, context: ExecutionContext, opt: dict[str, int], seconds: float) -> Latency:
        values = self.engine_inputs(self.seeded_inputs(opt))
        try:
            return latency.measure(context, values, opt, seconds)
        except InputError as error:
            raise StepError(f"the engine can't run at {inputs.label(opt)}: {error}") from None

    def engine_inputs(self, arrays: Arrays) -> list[Any]:
        """`arrays` in the engine's order and types: `convert.io` or TensorRT may have changed the types."""
        if missing := [tensor.name for tensor in self.engine.inputs if tensor.name not in arrays]:
            raise EngineFault(f"the engine takes {', '.join(missing)}, which the source model does not")
        return [arrays[tensor.name].astype(cases.dtype(tensor.dtype), copy=False) for tensor in self.engine.inputs]

    @property
    def _goal(self) -> str:
        """The engine's name, as `model:precision:target`."""
        parts = [self.job.context.get("model"), self.job.context.get("precision"), self.job.context.get("target")]
        return ":".join(part for part in parts if part)

    @property
    def _runtime_cache_name(self) -> str:
        """The same for engines that need the same kernels, so that a rebuild, or new weights, finds the old cache."""
        model = self.job.context.get("model", "")
        precision = self.job.context.get("kernels") or self.job.context.get("precision", "")
        inputs_and_profiles = json.dumps([self.job.params["inputs"], self.profiles], sort_keys=True)
        digest = hashlib.sha256(inputs_and_profiles.encode()).hexdigest()
        return f"{model}.{precision}.{digest[:12]}"


def default_speedups(found: SpeedupFindings) -> Speedups:
    """How `load_engine` runs an engine, given what `verify` found of it."""
    return Speedups(found.get("cuda_graphs") != "wrong", specialised_graphs=found.get("specialised") == "right")


@contextmanager
def start(job: Job[RunParams]) -> Iterator[Harness]:
    """Load the job's engine. Raises WrongGpu or EngineFault if that fails, unless the machine may be the cause."""
    with load(job.params["builder"]).listen(echo) as log, _on_the_gpu(job) as take_gpu:
        job.phase("loading the engine")
        with _finding_the_cause(job):
            engine = DeserialisedEngine(
                job.inputs["engine"] / ENGINE,
                plugins=job.params["plugins"],
                host_code=True,
                profile_names=job.context.get("profile_names", []),
            )
        with closing(engine):
            harness = Harness(job, engine, take_gpu)
            yield harness
            if job.context.get("shares_gpu") and gpu_faults.lacks_memory(log.complaints):
                raise StepError(f"TensorRT went on with too little memory{log.quoted()}")
            harness.save_runtime_cache()


def _on_the_gpu(job: Job[RunParams]) -> AbstractContextManager[Callable[[], None] | None]:
    """Gives the `take_gpu` of a Harness."""
    if "gpu_turns" in job.context:
        return gpu_locks.beside_others(Path(job.context["gpu_turns"]))
    return nullcontext(None if job.context.get("shares_gpu") else lambda: None)


def raise_if_in_doubt(job: Job[RunParams], error: Exception) -> None:
    """Call this before an error is taken for a fact about the engine, which is cached.

    Beside other steps, any error may come from a lack of memory. So only a run alone says anything against an engine.
    """
    job.retire()  # after a kernel has crashed, each call of CUDA in this process fails
    faults.raise_if_machine_fault(error)
    message = _message(job, error)
    if job.context.get("shares_gpu"):
        raise StepError(message) from None
    if isinstance(error, GpuFault) or gpu_faults.may_be_of_machine([message]):
        raise Error(message) from None  # not a StepError, which a step may take for a fault of the engine


@contextmanager
def _finding_the_cause(job: Job[RunParams]) -> Iterator[None]:
    """Turn a LoadError into WrongGpu or EngineFault. Both end up in the cache, so a fault of the machine is neither.

    It is WrongGpu if RTX does not list this GPU, or if the engine is for another GPU.
    """
    try:
        yield
    except NotAnEngine as error:  # no GPU would load it
        raise EngineFault(_message(job, error)) from None
    except LoadError as error:
        message = _message(job, error)
        print(message)
        raise_if_in_doubt(job, error)
        library = load(job.params["builder"])
        gpu = job.context.get("gpu")
        if library.name == RTX and gpu and gpu["sm"] not in library.capabilities:
            if isinstance(error, StartError):  # other engines do start on such a GPU, so this one may be at fault
                job.warn(message)
                raise WrongGpu(f"it can't be started on the {gpu['name']}, which {library} does not list") from None
            raise WrongGpu(f"{library} does not support the {gpu['name']}") from None
        if job.params["foreign"]:
            gpu_name = gpu["name"] if gpu else "GPU"
            raise WrongGpu(f"it does not load on the {gpu_name}, which is not its target") from None
        if isinstance(error, NoRuntime):
            raise Error(message) from None
        raise EngineFault(message) from None


def _message(job: Job[RunParams], error: Exception) -> str:
    """The engine's path is a temporary one, which would mean nothing to the user."""
    return str(error).replace(str(job.inputs["engine"] / ENGINE), "the engine")
