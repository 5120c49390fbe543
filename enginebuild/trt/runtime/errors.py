"""What loading and running an engine can raise."""

from enginebuild.errors import StepError


class LoadError(StepError):
    """This file can't be loaded as an engine here."""


class NotAnEngine(LoadError):
    """This file can't be loaded as an engine anywhere."""


class NoRuntime(LoadError):
    """TensorRT itself does not start here. Nothing is known of the engine."""


class StartError(LoadError):
    """The engine loads here, but its kernels can't be made ready."""


class GpuFault(LoadError):
    """The GPU or its driver kept the engine from loading or starting, as when full. Nothing is known of the engine."""


class InputError(StepError, ValueError):
    """The engine does not take these inputs."""
