import textwrap
from pathlib import Path

import jsonschema
import pytest
import yaml

from enginebuild import spec
from enginebuild.cli.schema import json_schema
from enginebuild.errors import UsageError
from enginebuild.spec import matrix
from enginebuild.store.database import Database
from tests.project import REPO

CLEAN = """\
version: 1
targets:
  ada: {builder: tensorrt-rtx, gpu: sm89, options: {workspace: 4GiB}}
models:
  m:
    torch: {factory: models/m.py:build, weights: a/b.pt, args: {rate: 0.001}}
    inputs:
      x: {dtype: float32, shape: [batch, 3, 224, 224]}
    outputs: [y]
    profiles:
      p: {batch: [1, 4, 8]}
    precisions: [fp16]
    tolerance: {fp16: 0.001}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, cache=None):
        (tmp_path / "engines.yaml").write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return spec.load(spec.find(), cache)

    return load


def problems(load, text):
    with pytest.raises(UsageError) as raised:
        load(text)
    return str(raised.value).splitlines()


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("[fp16]", "FP16"),
        ("[fp16]", "[half, float16]"),
        ("sm89", "sm_89"),
        ("sm89", "8.9"),
        ("sm89", "[SM89]"),
        ("[y]", "y"),
        ("4GiB", "4G"),
        ("4GiB", "4096 MiB"),
        ("0.001", "1e-3"),
        ("a/b.pt", r".\a\b.pt"),
        ("models/m.py", r"models\m.py"),
        ("[batch, 3, 224, 224]", "batchx3x224x224"),
        ("{dtype: float32, shape: [batch, 3, 224, 224]}", "[batch, 3, 224, '224']"),
        ("float32", "torch.FLOAT32"),
        ("[1, 4, 8]", "{min: 1, opt: 4, max: 8}"),
        ("version: 1\n", "---\nx-note: anything\nremote:\n"),
        ("    outputs: [y]\n", "    x-a: &a {outputs: [z], precisions: fp32}\n    <<: *a\n    outputs: [y]\n"),
        ("\n", "\r\n"),
    ],
)
def test_other_spellings_mean_the_same(load, clean, typed):
    assert clean in CLEAN
    assert load(CLEAN.replace(clean, typed)) == load(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_other_encodings_mean_the_same(load, encoding):
    text = CLEAN.replace("a/b.pt", "données/mon modèle.pt")
    assert load(text.encode(encoding)) == load(text)


def test_yaml_guesses_no_types(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    models = load("""
        targets: {on: {builder: tensorrt, version: 10.10}}
        models:
          no: {huggingface: {repo: a/b, revision: 0123456, args: {a: no, b: '1', c: 1, d: true}}, inputs: {y: 1x3}}
          1e3: {extends: no, huggingface: {repo: a/b, revision: 1.10}}
          home: {onnx: ~/m.onnx}
    """)
    assert models.targets["on"].version == "10.10"
    assert [models.models[name].source["revision"] for name in ("no", "1e3")] == ["0123456", "1.10"]
    assert models.models["no"].source["args"] == {"a": "no", "b": "1", "c": 1, "d": True}
    assert models.models["no"].inputs["y"]["shape"] == [1, 3]
    assert models.models["home"].source["url"] == "/home/me/m.onnx"


def test_later_layers_win_a_key_at_a_time_and_options_merge(load):
    models = load("""
        defaults: {precisions: fp16, options: {level: 1, tf32: false}, profiles: {d: {n: 1}}}
        targets:
          a: {builder: tensorrt, precisions: bf16, options: {level: 2, workspace: 1K}}
          b: {builder: tensorrt}
        models:
          plain: {onnx: m.onnx}
          base: {onnx: m.onnx, precisions: fp32, options: {level: 3}}
          child:
            extends: base
            torch: {program: m.pt2}
            targets: {a: {profiles: {e: {n: 2}}, options: {tf32: true}}, b: }
    """).models
    assert [build.precisions for build in models["plain"].builds.values()] == [["bf16"], ["fp16"]]
    child = models["child"]
    assert (child.kind, child.builds["a"].precisions) == ("torch", ["fp32"])
    assert child.builds["a"].options == {"level": 3, "tf32": True, "workspace": 1024}
    assert [build.profiles for build in child.builds.values()] == [{"e": {"n": [2, 2, 2]}}, {"d": {"n": [1, 1, 1]}}]


def test_braces_expand(load):
    model = load("models: {m: {onnx: m.onnx, inputs: {'past.{0..1}.{k,v}': {}}, outputs: 'o{1,2}'}}").models["m"]
    assert [*model.inputs, *model.outputs] == ["past.0.k", "past.0.v", "past.1.k", "past.1.v", "o1", "o2"]


@pytest.mark.parametrize(
    ("clean", "typed", "line", "cause"),
    [
        ("precisions", "precision", 12, "did you mean 'precisions'?"),
        ("    outputs: [y]", "    factory: m.py:f", 9, "it belongs under `torch`"),
        ("weights", "wieghts", 6, "did you mean 'weights'?"),
        ("workspace", "workspce", 3, "did you mean 'workspace'?"),
        ("dtype", "dtpe", 8, "did you mean 'dtype'?"),
        ("[fp16]", "[fp17]", 12, "not one of fp32"),
        ("[fp16]", "[int8]", 12, "add `calibration"),
        ("[fp16]", "[]", 12, "at least one"),
        ("sm89, options: {workspace: 4GiB}", "sm75, precisions: bf16}\n  b: {builder: rtx", 3, None),
        ("    outputs: [y]\n", "    outputs: [y]\n    outputs: [z]\n", 10, "duplicate key 'outputs', first on line 9"),
        ("    outputs", "\toutputs", 9, "tab"),
        ("version: 1", "```yaml", 1, "Markdown"),
        ("version: 1", "version:\xa01", 1, "no-break space"),
        ("[1, 4, 8]", "[9, 4, 8]", 11, "out of order"),
        ("[1, 4, 8]", "[1, 8]", 11, "[min, opt, max]"),
        ("{batch: [1, 4, 8]}", "{}", 11, "'batch' has no range"),
        ("{batch: [1, 4, 8]}", "{batch: 1, bacth: 2}", 11, "did you mean 'batch'?"),
        ("[batch, 3", "[-1, 3", 8, "give a dynamic dimension a name"),
        ("[batch, 3", "[batch*batch, 3", 8, "linear expression"),
        ("  m:", "  ../m:", 5, "can't be a name"),
        ("  m:", "  M: {onnx: m.onnx}\n  m:", 6, "share a file name with 'M'"),
        ("    outputs: [y]", "    onnx: m.onnx", 9, "one source"),
        ("    outputs: [y]", "    targets: adaa", 9, "did you mean 'ada'?"),
        ("    outputs: [y]", "    extends: m", 9, "circle"),
        ("{fp16: 0.001}", "{fp16: {z: 0.1}}", 13, "no such output"),
        ("builder: tensorrt-rtx, ", "", 3, "add the key `builder`"),
        ("version: 1", "version: 2", 1, "upgrade"),
        ("models/m.py:build", "models/m.py", 6, "file.py:name"),
        ("a/b.pt", '"C:\\data\\b.pt"', 6, "backslash"),
        ("a/b.pt", "!!python/name:os.system", 6, ""),
    ],
)
def test_a_mistake_gets_its_file_line_and_cause(load, clean, typed, line, cause):
    text = CLEAN.replace(clean, typed)
    if cause is None:  # the target's own precisions count only where the model has none
        text, cause = text.replace("    precisions: [fp16]\n", ""), "bf16 needs sm80"
    (problem,) = problems(load, text)
    assert problem.startswith(f"engines.yaml:{line}: ")
    assert cause in problem


def test_a_model_needs_a_source(load):
    assert problems(load, "models: {m: {}}") == [
        "engines.yaml:1: models.m: add a source: `torch`, `huggingface`, `timm` or `onnx`"
    ]


def test_all_mistakes_come_at_once(load):
    text = CLEAN.replace("{batch: [1, 4, 8]}", "{}") + "  n: {onx: m.onnx, timeout: soon}\noutptu: x\n"
    assert [problem.split(":")[1] for problem in problems(load, text)] == ["11", "14", "14", "15"]


@pytest.mark.parametrize(
    "text", ["", "[]", "text", "models:", "models: []", "models: {m: 3}", b"\x00\x01\xff", "a: *b"]
)
def test_what_is_no_spec_is_refused(load, text):
    assert problems(load, text)[0].startswith("engines.yaml")


def test_limits(load):
    bomb = "x-0: &a0 [1]\n" + "".join(f"x-{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12))
    assert "aliases expand" in problems(load, bomb)[0]
    assert "aliases expand" in problems(load, "x-a: &a [*a]")[0]
    assert "nested" in problems(load, "[" * 1000 + "]" * 1000)[0]
    assert "8 MiB" in problems(load, "#" * (9 << 20))[0]
    assert "10,000 names" in problems(load, "models: {m: {onnx: m.onnx, outputs: '{1..999}{1..999}'}}")[0]
    many = {"models": {f"m{i}": {"onnx": "m"} for i in range(400)}}
    many["targets"] = {f"t{i}": {"builder": "auto"} for i in range(400)}
    assert "100,000 engines" in problems(load, yaml.safe_dump(many))[0]


def test_included_files_have_their_own_folder_and_the_cache_follows_them(load, tmp_path):
    cache, main = Database(tmp_path / "cache", print), "include: teams/*.yaml"
    (tmp_path / "teams").mkdir()
    (tmp_path / "teams/a.yaml").write_text("models: {a: {onnx: a.onnx, compare: ../c.py:f}}")
    model = load(main, cache).models["a"]
    assert (model.source["url"], model.compare) == ("teams/a.onnx", "c.py:f")
    (tmp_path / "teams/b.yaml").write_text("models: {b: {extends: a}}")
    assert load(main, cache).models["b"].source["url"] == "teams/a.onnx"
    (tmp_path / "teams/b.yaml").write_text("models:\n  a: {onnx: b.onnx}")
    with pytest.raises(UsageError, match=r"teams/b\.yaml:2: models\.a: is already defined in teams/a\.yaml"):
        load(main, cache)


def test_the_cache_follows_the_code_that_validates(load, tmp_path, monkeypatch):
    assert {Path(folder).name for folder in spec._CODE_FOLDERS} == {"spec", "common"}
    monkeypatch.setattr(spec, "_CODE_FOLDERS", (*spec._CODE_FOLDERS, tmp_path))
    (tmp_path / "table.py").write_text("")
    cache = Database(tmp_path / "cache", print)
    load(CLEAN, cache)
    monkeypatch.setattr(matrix, "MAX_ENGINES", 0)
    assert load(CLEAN, cache).models  # from the cache, so not validated
    (tmp_path / "table.py").write_text("edited = True")
    with pytest.raises(UsageError, match="0 engines"):
        load(CLEAN, cache)


def test_the_json_schema_takes_the_examples_and_describes_every_key():
    schema = json_schema()
    for path in REPO.glob("examples/**/engines.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(CLEAN.replace("outputs", "output")), schema)
    sections = [schema, *schema["$defs"].values()]
    assert not [
        key for section in sections for key, about in section["properties"].items() if "description" not in about
    ]
