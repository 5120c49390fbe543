"""Read single files of a model's repository: a commit on the hub, or a folder. For workers only.

The hub's cache remembers that a commit lacks a file. So each question needs the network once, and never again.
"""

import contextlib
import functools
import json
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from enginebuild.common import faults, urls
from enginebuild.common.settings import HubFiles
from enginebuild.errors import StepError


def resolve(repo: str, revision: str, warn: Callable[[str], None]) -> str:
    """The commit that the revision names. If the hub can't be asked, the one that an earlier download found."""
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    import huggingface_hub

    try:
        return str(huggingface_hub.HfApi().repo_info(repo, revision=revision, timeout=30).sha)
    except Exception as error:
        faults.raise_if_machine_fault(error)
        cause = first_line(error)
        status = getattr(getattr(error, "response", None), "status_code", None)
    cached_ref = cache_folder(repo) / "refs" / revision
    if cached_ref.is_file():
        warn(f"the hub can't be asked ({cause}), so {repo}@{revision} is pinned to the commit downloaded earlier")
        return cached_ref.read_text().strip()
    if status not in (401, 403, 404):
        raise StepError(f"{repo} is no folder here, and the hub can't be asked for it: {cause}")
    wanted = "such model" if revision == "main" else f"{repo}@{revision}"
    advice = "check the spelling; a private or gated model needs `hf auth login`"
    raise StepError(f"{repo} is no folder here, and the hub offers no {wanted} (status {status}): {advice}")


def cache_folder(repo: str) -> Path:
    """Where the hub's client keeps what it has downloaded of a repository."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def inside(files: HubFiles, subfolder: str) -> HubFiles:
    """A folder of the same repository, named from `files`."""
    moved = files.copy()
    moved["subfolder"] = posixpath.normpath(posixpath.join(files.get("subfolder", ""), subfolder))
    if moved["subfolder"] == ".":
        del moved["subfolder"]
    return moved


def label(files: HubFiles, name: str = "") -> str:
    """What messages call the repository, or one of its files."""
    return posixpath.normpath(posixpath.join(files["repo"], files.get("subfolder", ""), name))


def path(files: HubFiles, name: str) -> Path | None:
    """The file on this disk, once it is downloaded. None if the repository has no such file."""
    name = posixpath.join(files.get("subfolder", ""), name)
    if "revision" not in files:
        local = Path(files["repo"], name)
        return local if local.is_file() else None
    import huggingface_hub

    repo = files["repo"]
    commit = files["revision"]
    cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=commit)
    if cached:
        return Path(cached) if isinstance(cached, str) else None  # anything else stands for a file known to be absent
    try:
        if name in names_on_hub(repo, commit):
            return Path(huggingface_hub.hf_hub_download(repo, name, revision=commit))
    except Exception as error:
        faults.raise_if_machine_fault(error)
        raise StepError(f"can't download {name} of {repo}: {first_line(error)}") from error
    with contextlib.suppress(OSError):  # the cache may be read-only
        absent = cache_folder(repo) / ".no_exist" / commit / name
        absent.parent.mkdir(parents=True, exist_ok=True)
        absent.touch()
    return None


@functools.cache
def names_on_hub(repo: str, commit: str) -> list[str]:
    """Every file of a commit. A failed download does not show that one is absent: a mirror may answer 403."""
    import huggingface_hub

    return [file.rfilename for file in huggingface_hub.HfApi().repo_info(repo, revision=commit, timeout=30).siblings]


def read_json(files: HubFiles, name: str) -> Any:
    """What the file holds, or an empty dict if there is no such file."""
    found = path(files, name)
    try:
        return json.loads(found.read_bytes()) if found else {}
    except ValueError as error:
        raise StepError(f"{label(files, name)} is not JSON: {error}") from None


def first_line(error: BaseException) -> str:
    """A library's message as one line, with no password in it."""
    lines = str(error).strip().splitlines()
    return urls.scrubbed(lines[0]) if lines else type(error).__name__
