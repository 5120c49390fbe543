"""The C modules behind `hashlib`, `signal` and `threading`, for a build with nothing to do.

Those three also load OpenSSL and make many classes, which is nearly a tenth of such a build. The C modules are
CPython's own, and have all that we use. Where one is missing, and for mypy, the public one serves.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["Lock", "RLock", "sha256", "signal"]


def _first_of(*names: str) -> ModuleType:
    for name in names[:-1]:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    return importlib.import_module(names[-1])


if TYPE_CHECKING:
    import signal
    from hashlib import sha256
    from threading import Lock, RLock
else:
    from _thread import RLock
    from _thread import allocate_lock as Lock

    signal = _first_of("_signal", "signal")
    sha256 = _first_of("_sha256", "_sha2", "hashlib").sha256
    """It is several times slower than OpenSSL's, so it is only for short data."""
