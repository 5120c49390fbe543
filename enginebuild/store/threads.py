"""Hash, copy or transfer several files at once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def each(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return [function(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    threads = ThreadPoolExecutor(8)
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(cancel_futures=True)
