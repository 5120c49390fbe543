"""Why an artifact changed: the differences between the provenance of its two records."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from enginebuild.core import reasons as wording
from enginebuild.core.discovery.observe import ABSENT
from enginebuild.outputs import artifact, file_sets
from enginebuild.spec import patterns

if TYPE_CHECKING:
    from enginebuild.outputs.formats import ArtifactEntry, Record
    from enginebuild.outputs.spec_values import SpecValues

ReasonKind = Literal["weights", "code", "data", "input", "spec", "builder", "tool", "result"]
"""What changed.

weights: the checkpoint or ONNX file, or the commit or the download that is pinned.
code:    a Python file.
data:    `samples` or `calibration`.
input:   any other file, folder or variable that was read.
spec:    a key of the spec.
builder: TensorRT's version, or the GPU or the platform that it built for.
tool:    the version of torch, onnx or our own steps.
result:  what came of all those, such as the nodes that are kept in a higher precision.
"""

_WEIGHT_SUFFIXES = (".onnx", ".onnx.data", ".onnx_data", ".pt", ".pt2", ".pth", ".ckpt", ".safetensors", ".bin")
_ORDERED_KEYS = ("inputs", "profiles")
"""The keys whose values are kept as lists of pairs, because their order counts."""
_LONGEST_VALUE = 80
_NOT_RECORDED = "not recorded"


class Reason(NamedTuple):
    """One cause of a change."""

    kind: ReasonKind
    subject: str
    """The file, the tool, or the dotted key."""
    text: str
    old: object = None
    new: object = None
    """Values and versions. None for a file, and where a key is unset or its value is not recorded."""


def between(old: Record, new: Record, values: SpecValues) -> list[Reason]:
    """Each reason, in the order of ReasonKind. `values` has those of both lock files."""
    found = [*_of_inputs(old, new, values), *_of_spec(old, new, values), *_of_builder(old, new)]
    is_same_file = old["manifest"]["sha256"] == new["manifest"]["sha256"]
    if not is_same_file:
        found += _of_tools(old, new)
    if not is_same_file and not found:
        found.append(_of_last_resort(old["manifest"], new["manifest"]))
    return found + list(_of_result(old["manifest"], new["manifest"]))


def value_of(record: Record, key: str, values: SpecValues) -> Any:
    """A key's value: empty if it is unset, and None if it is not recorded."""
    if key not in record["spec"]:
        return {}
    value = values.get(key, record["spec"][key])
    if value is None:  # every release has these in an engine's entry
        return {"profiles": record["manifest"].get("profiles"), "options": record["manifest"].get("options")}.get(key)
    return dict(value) if key in _ORDERED_KEYS else value


def _of_inputs(old: Record, new: Record, values: SpecValues) -> list[Reason]:
    before = _in_terms_of(old, new)
    after = _in_terms_of(new, old)
    found = []
    for name in sorted(before.keys() | after.keys()):
        was = before.get(name, ABSENT)
        now = after.get(name, ABSENT)
        if was != now:
            subject = wording.subject(name)
            found.append(Reason(_input_kind(name, (old, new), values), subject, _input_change(name, before, after)))
    return sorted(dict.fromkeys(found), key=lambda reason: ("weights", "code", "data", "input").index(reason.kind))


def _in_terms_of(record: Record, other: Record) -> dict[str, str]:
    """A record's inputs and sets of data. Release 91e2b92 listed the files of a set, so they are gathered into one."""
    found = dict(record["inputs"])
    own_sets = record.get("sets", {})
    for name in other.get("sets", {}).keys() | own_sets.keys():
        if not name.startswith(file_sets.DATA):
            continue  # the files of `deps` are listed one by one
        if name in own_sets:
            found[name] = own_sets[name]
        elif members := file_sets.listed(record, name):
            found[name] = file_sets.value({each: record["inputs"][each] for each in members})
            found = {each: value for each, value in found.items() if each not in members or each in other["inputs"]}
    return found


def _input_change(name: str, before: dict[str, str], after: dict[str, str]) -> str:
    subject = wording.subject(name)
    if name not in before:
        return f"{subject} is a new input"
    if name not in after:
        return f"{subject} is no longer an input"
    if file_sets.is_set(name):
        return file_sets.change(name, before[name], after[name])
    if name.startswith("pin:"):
        return f"{subject} moved from {before[name][:12]} to {after[name][:12]}"
    return wording.observed(name, before[name], after[name])


def _input_kind(name: str, records: tuple[Record, Record], values: SpecValues) -> ReasonKind:
    kind, _, path = name.partition(":")
    if kind == "pin":
        return "weights"
    if kind in ("code", "module") or path.endswith(".py"):
        return "code"
    if file_sets.is_set(name):
        return "data"
    if kind not in ("file", "bytes"):
        return "input"
    for record in records:
        for key in ("samples", "calibration"):
            if any(patterns.covers(each, path) for each in (value_of(record, key, values) or {}).get("files", [])):
                return "data"
        source = value_of(record, "source", values) or {}
        if (source.get("weights") or source.get("program") or source).get("url") == path:
            return "weights"
    return "weights" if path.lower().endswith(_WEIGHT_SUFFIXES) else "input"


def _of_spec(old: Record, new: Record, values: SpecValues) -> Iterator[Reason]:
    for key in sorted(old["spec"].keys() | new["spec"].keys()):
        if old["spec"].get(key) == new["spec"].get(key):
            continue
        before = value_of(old, key, values)
        after = value_of(new, key, values)
        name = key
        if key == "source" and old["spec"].get("kind") == new["spec"].get("kind"):
            name = value_of(new, "kind", values) or key  # the key that the spec has it under, such as `torch`
        if before is None or after is None:
            yield _unrecorded(name, before, after)
        else:
            yield from list(_differences(name, before, after)) or [Reason("spec", name, f"{name}: in another order")]
    sizes = [record["sizes"]["digest"] for record in (old, new) if "sizes" in record]
    if len(set(sizes)) > 1 and old["spec"] == new["spec"]:
        yield Reason("spec", "profiles", "profiles: its graph is checked at other sizes")


def _unrecorded(name: str, before: Any, after: Any) -> Reason:
    old, new = (_NOT_RECORDED if value is None else _shown(value) for value in (before, after))
    text = f"{name} changed" if before is None and after is None else f"{name}: {old} -> {new}"
    return Reason("spec", name, text, _plain(before), _plain(after))


def _differences(name: str, before: Any, after: Any) -> Iterator[Reason]:
    """A reason for each innermost value that differs. An unset one is an empty table."""
    if not isinstance(before, dict) or not isinstance(after, dict):
        if before != after:
            yield Reason("spec", name, f"{name}: {_shown(before)} -> {_shown(after)}", _plain(before), _plain(after))
        return
    for key in sorted(before.keys() | after.keys()):
        inner = name if key == "*" else f"{name}.{key}"
        yield from _differences(inner, before.get(key, {}), after.get(key, {}))


def _plain(value: Any) -> object:
    """None for an unset value, and one number for a tolerance of every output."""
    if value == {}:
        return None
    return value["*"] if isinstance(value, dict) and value.keys() == {"*"} else value


def _shown(value: Any) -> str:
    plain = _plain(value)
    text = "unset" if plain is None else json.dumps(plain, ensure_ascii=False).replace('"', "")
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _of_builder(old: Record, new: Record) -> Iterator[Reason]:
    before, after = (_builder_facts(record["manifest"]) for record in (old, new))
    for subject in before:
        if before[subject] != after[subject]:
            text = f"{before[subject]} -> {after[subject]}"
            text = text if subject == "builder" else f"{subject} {text}"
            yield Reason("builder", subject, text, before[subject], after[subject])


def _builder_facts(entry: ArtifactEntry) -> dict[str, str | None]:
    builder = f"{entry['builder']} {entry['builder_version']}" if entry["target"] else None
    return {"builder": builder, "gpu": entry.get("gpu"), "platform": entry.get("platform")}


def _of_tools(old: Record, new: Record) -> Iterator[Reason]:
    """A tool that only one record has says nothing: releases differ in which they list."""
    told_already = {"gpu", "platform", new["manifest"].get("builder")}
    for tool in sorted(old["tools"].keys() & new["tools"].keys() - told_already):
        before = old["tools"][tool]
        after = new["tools"][tool]
        if before != after:
            text = "another release of enginebuild" if tool == "steps" else f"{tool} {before} -> {after}"
            yield Reason("tool", tool, text, before, after)


def _of_last_resort(old: ArtifactEntry, new: ArtifactEntry) -> Reason:
    if new["kind"] == "onnx":
        return Reason("result", "file", "it came out differently, although nothing that the lock files record changed")
    if old["onnx_sha256"] != new["onnx_sha256"]:
        return Reason("result", "graph", "it was built from another graph")
    return Reason("result", "file", "it was built again from the same graph, and no two builds are alike")


def _of_result(old: ArtifactEntry, new: ArtifactEntry) -> Iterator[Reason]:
    before, after = (_result_facts(entry) for entry in (old, new))
    for subject in before:
        if before[subject] != after[subject]:
            shown = ["none" if facts[subject] in ([], None) else _shown(facts[subject]) for facts in (before, after)]
            yield Reason("result", subject, f"{subject}: {' -> '.join(shown)}", before[subject], after[subject])


def _result_facts(entry: ArtifactEntry) -> dict[str, object]:
    chosen: Any = dict(entry).get("chosen", {})
    return {
        "the choice of best": chosen.get("name"),
        "nodes kept in a higher precision": len(entry["kept"]),
        "repairs": sorted({rewrite["name"] for rewrite in entry["rewrites"]}),
        "earlier versions": sorted(artifact.triton_versions(entry["beside"])),
    }
