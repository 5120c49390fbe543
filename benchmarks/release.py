"""Build and verify twelve small models on this machine's GPU: with this checkout, and with another.

    git worktree add ../old 91e2b92
    python benchmarks/release.py ../old

Each build has an empty cache, CUDA's own included, and as many jobs as `enginebuild make` takes by itself.
"""

import collections
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent


def build(checkout, origin, folder):
    """The seconds that a build from nothing takes. It prints the sum for each kind of step."""
    shutil.copytree(origin, folder)
    compileall.compile_dir(checkout / "enginebuild", quiet=1)
    env = os.environ | {"ENGINEBUILD_CACHE_DIR": f"{folder}-cache", "CUDA_CACHE_PATH": f"{folder}-cuda"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), env.get("PYTHONPATH")]))
    started = time.perf_counter()
    command = [sys.executable, "-m", "enginebuild", "make", "--json"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"{checkout} failed:\n{done.stderr[-3000:]}")
    steps = json.loads(done.stdout)["steps"]
    verified = sum(step["kind"] == "verify" and step["status"] == "built" for step in steps)
    by_kind = collections.Counter()
    for step in steps:
        by_kind[step["kind"]] += step["seconds"] or 0
    sums = ", ".join(f"{kind} {total:.0f}" for kind, total in by_kind.most_common())
    print(f"{checkout}: {seconds:.1f} s, {verified} engines verified. Seconds in steps: {sums}", flush=True)
    return seconds


def main(other):
    with tempfile.TemporaryDirectory() as folder:
        origin = Path(shutil.copytree(HERE / "twelve", Path(folder, "origin")))
        subprocess.run([sys.executable, "scripts.py", "models"], cwd=origin, check=True, capture_output=True)
        spec = yaml.safe_load((origin / "engines.yaml").read_text())
        del spec["targets"]
        (origin / "engines.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
        # This checkout goes first, so that any file that is not yet in memory counts against it.
        ours = build(HERE.parent, origin, Path(folder, "ours"))
        theirs = build(Path(other).resolve(), origin, Path(folder, "theirs"))
    print(f"ratio: {ours / theirs:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
