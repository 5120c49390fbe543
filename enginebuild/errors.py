"""The failures that we can explain. Any other exception is a bug, and is shown with its traceback."""


class Error(Exception):
    """A failure whose message says what happened and what to do about it."""


class UsageError(Error):
    """A bad spec, flag or goal: nothing was built."""


class StepError(Error):
    """A step can't produce its result."""


class Unavailable(StepError):
    """This machine lacks a package or a GPU that a step needs."""


class MissingInput(StepError):
    """This checkout lacks a file that the spec names, as a serving host's may."""


class MachineFailure(StepError):
    """A step lacked memory, disk or a working GPU. It may well succeed another time."""


class Crash(StepError):
    """A worker died, or ran out of memory. Unlike an error, it may not happen twice."""

    def __init__(self, message: str, memory: bool = False) -> None:
        super().__init__(message)
        self.memory = memory
        """Whether memory ran out."""
