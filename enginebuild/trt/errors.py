"""What loading and running an engine can raise."""

from enginebuild.errors import StepError


class LoadError(StepError):
    """This file can't be loaded as an engine here."""


class NotAnEngine(LoadError):
    """This file can't be loaded as an engine anywhere."""


class InputError(StepError, ValueError):
    """The engine does not take these inputs."""
