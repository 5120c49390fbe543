"""Files by URL, through fsspec: with time limits, a few retries, and no password in any message."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from enginebuild import urls
from enginebuild.errors import Unavailable

T = TypeVar("T")
Progress = Callable[[int, int], None]

CONNECT_SECONDS, READ_SECONDS, TRIES = 5, 15, 3


def connect(url: str) -> tuple[Any, str]:
    """The file system that `url` is on, and its path there. Nothing is sent yet."""
    import fsspec

    scheme = url.partition("://")[0] if urls.is_url(url) else "file"
    options: dict[str, Any] = {}
    try:
        if scheme in ("http", "https"):
            import aiohttp

            limits = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS)
            options = {"client_kwargs": {"timeout": limits, "trust_env": True}, "encoded": "%" in url}
        elif scheme == "s3":
            limits_s3 = {"connect_timeout": CONNECT_SECONDS, "read_timeout": READ_SECONDS}
            options = {
                "config_kwargs": {**limits_s3, "retries": {"total_max_attempts": 1}},
                "use_listings_cache": False,
            }
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        fix = 'pip install "enginebuild[s3]"' if scheme == "s3" else str(error)
        raise Unavailable(f"{scheme}:// needs another package: {fix}") from None
    except ValueError as error:
        raise Unavailable(f"can't use {urls.public(url)}: {describe(error, url)}") from None
    if scheme == "s3":
        filesystem.retries = 1  # ours are the only ones, or they would multiply
    return filesystem, path


def download(filesystem: Any, name: str, path: Path, progress: Progress = lambda done, total: None) -> None:
    filesystem.get_file(name, str(path), callback=_callback(progress))


def upload(filesystem: Any, path: Path, name: str, progress: Progress = lambda done, total: None) -> None:
    filesystem.put_file(str(path), name, callback=_callback(progress))


def retried(action: Callable[[], T]) -> T:
    """Try again after a failure that may pass. A silent server has had time enough."""
    for pause in (0.2, 1.0)[: TRIES - 1]:
        started = time.monotonic()
        try:
            return action()
        except (FileNotFoundError, PermissionError, Unavailable):
            raise
        except Exception as error:
            if getattr(error, "errno", None) == 28 or (
                _is_timeout(error) and time.monotonic() - started < 2 * READ_SECONDS
            ):
                raise
            time.sleep(pause)
    return action()


def describe(error: BaseException, url: str) -> str:
    if isinstance(error, FileNotFoundError):
        return "not found"
    text = str(error).strip().partition("\n")[0] or type(error).__name__
    return urls.scrubbed(text.replace(url, urls.public(url)))


def _is_timeout(error: BaseException) -> bool:
    return "timeout" in f"{type(error).__name__} {error}".lower()


def _callback(progress: Progress) -> Any:
    from fsspec.callbacks import Callback

    return Callback(hooks={"progress": lambda total, done, **_: progress(done, total or 0)})
