"""Write list.json, the architectures of the sweep. It runs no part of enginebuild.

    python benchmarks/architectures/choose.py

The candidates are every model type of transformers that has a head in tiny.TASKS and no models inside it, and the
smallest model of each family of timm. They are taken in the order of their names' SHA-256, after those in NAMED, until
there are as many as WANTED. One that tiny.py can't make is passed over, and listed with the reason.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import timm
import tiny
import transformers

WANTED = {"transformers": 120, "timm": 30}
NAMED = {"transformers": ["mpnet", "mamba", "mixtral"], "timm": ["hiera"]}
"""Architectures whose export is known to be hard."""


def candidates(library: str) -> list[str]:
    if library == "timm":
        names = set(timm.list_modules())
    else:
        types = {name for task in tiny.TASKS.values() for name in task if name in transformers.CONFIG_MAPPING}
        names = {name for name in types if not transformers.CONFIG_MAPPING[name].sub_configs}
    rest = sorted(names - set(NAMED[library]), key=lambda name: hashlib.sha256(name.encode()).digest())
    if library == "timm":
        return [name for family in NAMED[library] + rest if (name := tiny.smallest_of_family(family))]
    return NAMED[library] + rest


def main() -> None:
    chosen = {library: [] for library in WANTED}
    passed_over = {library: {} for library in WANTED}
    for library, count in WANTED.items():
        for name in candidates(library):
            if len(chosen[library]) == count:
                break
            try:
                with tempfile.TemporaryDirectory() as folder:
                    tiny.save(library, name, Path(folder))
                chosen[library].append(name)
            except Exception as error:
                passed_over[library][name] = f"{type(error).__name__}: {' '.join(str(error).split())}"[:120]
                print(name, passed_over[library][name], flush=True)
    versions = {"transformers": transformers.__version__, "timm": timm.__version__}
    document = {"version": 1, "libraries": versions, "chosen": chosen, "passed over": passed_over}
    Path(__file__).with_name("list.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
