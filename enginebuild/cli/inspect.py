"""`enginebuild inspect`. It needs no spec, and takes engines that other tools built."""

import argparse
from pathlib import Path

from enginebuild.cli import flags, text
from enginebuild.commands.inspecting import Inspection, Signature, inspect
from enginebuild.common import gpu

_ANSWERS = {True: "yes", False: "no", None: "unknown"}


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("engine", type=Path, metavar="FILE", help="an engine of TensorRT or TensorRT-RTX")
    flag("--plugin", dest="plugins", action="append", default=[], metavar="LIB", help="a library to load first")
    flag("--host-code", action="store_true", help="let a version-compatible engine run its code on the CPU")
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    found = inspect(args.engine, args.plugins, args.host_code)
    for warning in found.warnings:
        text.warn(warning)
    if args.json:
        text.print_json(_document(args.engine, found))
        return 0
    rows = _rows(found)
    text.say(text.table(["file", f"{args.engine} ({text.size(found.size)})"], rows))
    return 0


def _rows(found: Inspection) -> list[list[str]]:
    built = found.built
    rows = [["sha256", found.sha256]]
    if entry := found.entry:
        rows.append(["goal", f"{entry['model']}:{entry['precision']}:{entry['target']}"])
    rows.append(["built with", f"{built.built_by} on {built.platform}" if built.platform else built.built_by])
    rows.append(["built for", built.gpus])
    if entry and entry.get("options"):
        rows.append(["options", ", ".join(f"{key}: {value}" for key, value in entry["options"].items())])
    if entry:
        verification = entry.get("verification", {})
        if "gpu" in verification:
            rows.append(["verified", f"on the {gpu.name_in(verification['gpu'])}"])
        else:
            rows.append(["verified", f"no: {verification.get('reason')}"])
    if found.signature:
        rows += _signature_rows(found.signature)
    else:
        rows.append(["inputs", "unknown: no manifest describes this file, and it was not loaded"])
    rows.append(["loads here", f"{_ANSWERS[found.loads]}: {found.reason}"])
    return rows


def _signature_rows(signature: Signature) -> list[list[str]]:
    rows = []
    for role, tensors in (("input", signature["inputs"]), ("output", signature["outputs"])):
        for tensor in tensors:
            rows.append([role, f"{tensor['name']}: {tensor['dtype']}[{', '.join(map(str, tensor['shape'] or []))}]"])
    for profile, ranges in signature["profiles"].items():
        for name, (low, usual, high) in ranges.items():
            if low != high or len(signature["profiles"]) > 1:
                rows.append([f"profile {profile}", f"{name}: min {low}, opt {usual}, max {high}"])
    return rows


def _document(path: Path, found: Inspection) -> dict[str, object]:
    built = found.built
    return {
        "version": 1,
        "ok": True,
        "path": str(path),
        "size": found.size,
        "sha256": found.sha256,
        "builder": built.builder,
        "builder_version": built.version,
        "gpu": built.gpus,
        "capabilities": built.capabilities,
        **(found.signature or dict.fromkeys(Signature.__annotations__)),
        "loads": found.loads,
        "reason": found.reason,
        "manifest": found.entry,
        "warnings": found.warnings,
    }
