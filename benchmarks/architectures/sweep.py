"""Take each architecture of list.json through `init` and `make`, with no edit, and see whether it gives an fp16 engine.

    python benchmarks/architectures/sweep.py FOLDER [NAME...] [--jobs N]

Needs the `hf`, `timm`, `data` and `rtx` extras, Linux, and no network or GPU. FOLDER gets a result for each
architecture, and a folder with its spec and its logs. One that has a result is left out, unless it is named.
table.py turns the results into the table of docs/architectures.md.
"""

import argparse
import contextlib
import hashlib
import importlib.metadata
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent
sys.path.insert(0, str(REPOSITORY))

import forks  # noqa: E402

from enginebuild import cli  # noqa: E402

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_LIBRARIES = (
    "tensorrt-rtx",
    "tensorrt-rtx-cu12",
    "tensorrt-rtx-cu13",
    "torch",
    "transformers",
    "timm",
    "onnxscript",
    "onnxruntime",
)


def command(project: Path, *words: str, seconds: int) -> tuple[int, str]:
    """Run enginebuild in a fork of this process. Returns its exit status and what it printed."""
    output = project / f"{words[0]}.out"
    pid = os.fork()
    if not pid:
        status = 1
        try:
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            os.dup2(os.open(project / f"{words[0]}.err", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            os.chdir(project)
            os.environ["ENGINEBUILD_CACHE_DIR"] = str(project / "cache")
            signal.alarm(seconds)
            status = cli.main(list(words))
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), output.read_text()


def outcome(library: str, name: str, project: Path, seconds: int) -> dict:
    """Either `engines`, or the step at which it `failed` with its `error`."""
    log = project / "tiny.log"
    if forks.Fork("torch", project, log, lifeline=0, call=[library, name, str(project / "model")]).wait():
        return {"failed": "tiny.py", "error": log.read_text()[-500:]}
    if command(project, "init", "model", seconds=seconds)[0]:
        return {"failed": "init", "error": (project / "init.err").read_text()[-1500:]}
    status, printed = command(project, "make", "--json", "-j", "1", "*:fp16", seconds=seconds)
    if not printed:
        error = f"not done after {seconds} s" if status == -signal.SIGALRM else (project / "make.err").read_text()
        return {"failed": "make", "error": error[-1500:]}
    for step in json.loads(printed)["steps"]:
        if step["status"] == "failed":
            return {"failed": step["id"].partition(":")[0], "error": step["error"][:1500]}
    artifacts = json.loads((project / "build/manifest.json").read_text())["artifacts"]
    methods = [each["export"] for each in artifacts if "export" in each]
    engines = [each for each in artifacts if each["kind"] == "engine"]
    assert engines and not status, f"{name} has no engine, and no step failed"
    return {
        "engines": len(engines),
        "kv_cache": any(tensor["name"].startswith("past.") for each in engines for tensor in each["inputs"]),
        "export": sorted({", ".join([each["exporter"], *each["adjustments"]]) for each in methods}),
        "unchecked": [each["check"]["reason"] for each in engines if each["check"]["status"] != "passed"],
        "error": max((error for each in engines for error in each["check"].get("errors", {}).values()), default=None),
        "share": min((each["share"] for each in engines if each["share"] is not None), default=None),
    }


def run(library: str, name: str, folder: Path, seconds: int, versions: dict[str, str]) -> None:
    project = folder / name
    shutil.rmtree(project, ignore_errors=True)
    project.mkdir()
    started = time.monotonic()
    result = {"library": library, "name": name, "versions": versions, **outcome(library, name, project, seconds)}
    result["seconds"] = round(time.monotonic() - started)
    (folder / f"{name}.json").write_text(json.dumps(result) + "\n")
    print(json.dumps(result), flush=True)
    if "failed" not in result:
        for large in ("model", "build", "cache/blobs"):
            shutil.rmtree(project / large, ignore_errors=True)


def versions() -> dict[str, str]:
    """The libraries', and a digest of enginebuild's code, which unlike a commit is the same after a rebase."""
    code = b"".join(path.read_bytes() for path in sorted(REPOSITORY.glob("enginebuild/**/*.py")))
    found = {"code": hashlib.sha256(code).hexdigest()[:8]}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="run these, whether or not they have a result")
    parser.add_argument("--jobs", type=int, default=1, help="how many architectures to run at once")
    parser.add_argument("--timeout", type=int, default=900, help="seconds for one command")
    args = parser.parse_args()
    folder = args.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    chosen = json.loads((HERE / "list.json").read_text())["chosen"]
    library_of = {name: library for library, names in chosen.items() for name in names}
    if unknown := set(args.names) - set(library_of):
        parser.error(f"list.json has no {min(unknown)}")
    names = args.names or [name for name in library_of if not (folder / f"{name}.json").exists()]

    os.environ.update(_ENVIRONMENT, PYTHONPATH=os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")]))
    os.environ.pop("ENGINEBUILD_REMOTE", None)
    found = versions()
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as sockets, forks.servers(Path(sockets)), context.Pool(args.jobs) as processes:
        processes.starmap(run, [(library_of[name], name, folder, args.timeout, found) for name in names], 1)


if __name__ == "__main__":
    main()
