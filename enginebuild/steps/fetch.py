"""Resolve a hub revision to its commit, or download a file. The parent then pins the result."""

from pathlib import Path

from enginebuild.common import faults, repository, urls
from enginebuild.common.contracts import FetchFacts, FetchParams
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.store import digests
from enginebuild.store.remotes import schemes, transport
from enginebuild.store.remotes.backend import no_progress
from enginebuild.store.result import is_plain_name


def run(job: Job[FetchParams]) -> FetchFacts:
    if job.params.get("library") == "timm":
        from enginebuild.pytorch.sources import timm

        repo = timm.hub_repo(job.params["repo"])
        return {"repo": repo, "commit": repository.resolve(repo, job.params["revision"], job.warn)}
    if "repo" in job.params:
        job.phase(f"asking the hub for {job.params['repo']}@{job.params['revision']}")
        return {"commit": repository.resolve(job.params["repo"], job.params["revision"], job.warn)}
    return {"sha256": _fetch_file(job)}


def _fetch_file(job: Job[FetchParams]) -> str:
    """Download the file, and with an ONNX file its external data. Returns the digest of the file itself."""
    url = job.context["url"]
    path = job.out / job.params["name"]
    _download(url, path, job)
    digest = digests.of_file(path)
    expected = job.params["sha256"]
    if expected is not None and digest != expected:
        raise StepError(f"{urls.public(url)} has SHA-256 {digest}, and the spec says {expected}")
    if path.suffix == ".onnx":
        for name in _external_data_files(path):
            _download(_beside(url, name), job.out / name, job)
    return digest


def _download(url: str, path: Path, job: Job[FetchParams]) -> None:
    job.phase(f"downloading {urls.public(url)}")
    try:
        transport.retried(lambda: schemes.connect(url).download("", path, no_progress))
    except Exception as error:
        raise StepError(f"can't fetch {urls.public(url)}: {transport.describe(error, url)}") from None


def _beside(url: str, name: str) -> str:
    """The URL of another file in the same folder. It keeps the query, which may be a token."""
    address, question_mark, query = urls.escaped(url).partition("?")
    folder = address.rpartition("/")[0]
    return f"{folder}/{name}{question_mark}{query}"


def _external_data_files(path: Path) -> list[str]:
    """The names of the files in which an ONNX model keeps tensors."""
    from google.protobuf.message import DecodeError

    from enginebuild.graphs import protos, wire

    try:
        with path.open("rb") as file:
            model, _ = wire.read(file)
    except (DecodeError, ValueError) as error:
        faults.raise_if_machine_fault(error)
        return []  # the prepare step says what the file is instead
    names = protos.side_files(model)
    for name in names:
        if not is_plain_name(name) or name == path.name:
            raise StepError(f"the graph keeps weights in {name!r}, and only files right beside it can be fetched")
    return names
