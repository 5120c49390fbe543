"""Where an engine's kernels come from. RTX compiles them as it runs, and classic TensorRT has them in the engine."""

from typing import Any, Literal

from enginebuild.common.builders import RTX
from enginebuild.trt.runtime.deserialised import DeserialisedEngine

Specialise = Literal["LAZY", "EAGER", "NONE"]
"""When RTX compiles kernels for one exact shape: in the background, before the first run, or never.

RTX's own default is LAZY, and ours NONE: with either other choice, RTX 1.4 on Hopper has silently given
wrong outputs at other sizes after a run at size 1.
"""


class Kernels:
    """RTX's runtime config and runtime cache, which several execution contexts may share."""

    def __init__(self, engine: DeserialisedEngine, runtime_cache: bytes | None, specialise: Specialise) -> None:
        """`runtime_cache` holds kernels that RTX compiled earlier. Classic TensorRT ignores it, and `specialise`."""
        self.cache_accepted = False
        """Whether RTX took `runtime_cache`. It refuses one from another GPU or version."""
        self._engine = engine
        self._config: Any = None
        self._cache: Any = None
        library = engine.library
        self._user_managed = library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if library.name != RTX:
            return

        self._config = engine.trt_engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(self._user_managed)
        strategy = library.trt.DynamicShapesKernelSpecializationStrategy.__members__[specialise]
        self._config.dynamic_shapes_kernel_specialization_strategy = strategy
        self._cache = self._config.create_runtime_cache()
        if runtime_cache:
            with library.listen() as log:
                self.cache_accepted = self._cache.deserialize(runtime_cache) and not log.errors
            if not self.cache_accepted:
                self._cache.reset()
        self._config.set_runtime_cache(self._cache)

    def create_context(self) -> Any:
        """An IExecutionContext that has no memory for activations yet. None if TensorRT can't make one."""
        return self._engine.trt_engine.create_execution_context(self._config or self._user_managed)

    def runtime_cache(self) -> bytes | None:
        """RTX's runtime cache as it is now. None for classic TensorRT, and after `close`."""
        return None if self._cache is None else bytes(self._cache.serialize())

    def close(self) -> None:
        """Close the execution contexts first."""
        self._config = None
        self._cache = None
