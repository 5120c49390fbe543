"""Ask a worker about a model, since this process imports neither torch nor onnx."""

import contextlib
from pathlib import Path

from enginebuild.common.contracts import DescribeFacts, DescribeParams, FetchParams
from enginebuild.common.filenames import MODEL
from enginebuild.core import toolchain
from enginebuild.core.runner import run_once
from enginebuild.errors import StepError, UsageError
from enginebuild.plan import kinds
from enginebuild.store import cache_folder
from enginebuild.store.local import Store

_FLAGS = {"`key`": "--key NAME", "`args`": "--arg NAME=VALUE", "`weights`": "--weights FILE"}
"""The flag of `init` that stands for each key of the spec that a worker's error may tell the user to set."""


def require(*packages: str) -> None:
    """Raises Unavailable, with the command that installs it, if one is not installed."""
    kinds.versions(toolchain.own(), packages)


def describe(params: DescribeParams, url: str | None = None) -> DescribeFacts:
    """An ONNX file at `url` is fetched for the worker first."""
    python = toolchain.own()
    with contextlib.closing(Store(cache_folder(), print)) as store, store.scratch() as folder:
        try:
            inputs = {}
            if url:
                fetch_params: FetchParams = {"sha256": None, "name": MODEL}
                fetch = kinds.FETCH.step(python, fetch_params)
                fetch.context = {"url": url}
                inputs["source"] = run_once(fetch, Path.cwd(), store, folder / "log")
            step = kinds.DESCRIBE.step(python, params, inputs)
            step.isolated = True
            return run_once(step, Path.cwd(), store, folder / "log").facts
        except StepError as error:
            # A worker's error reaches this process as text only, so the keys that it names are sought in that text.
            hints = "".join(f"\nFor init, {key} is {flag}." for key, flag in _FLAGS.items() if key in str(error))
            raise UsageError(f"can't start from that: {error}{hints}") from None
