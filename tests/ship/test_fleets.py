"""Which engine suits which GPU: `pull --for-gpu`, and `inspect` with no GPU. See also tests/gpu/test_folders.py."""

import json
import shutil
from types import SimpleNamespace

import pytest

from enginebuild.commands.inspecting import inspect
from enginebuild.commands.pull import pull
from enginebuild.common import gpu
from enginebuild.common.compatibility import BuiltFor, Card, Fit
from enginebuild.errors import Error, UsageError
from enginebuild.trt.runtime import choice, header
from tests.models import ADA
from tests.ship.conftest import BIG, MODELS, TARGETS, Recorder

L4 = "NVIDIA L4, sm89, 7424 cores, 22 GiB"
CARDS = {"L4": Card("NVIDIA L4", 89), "L40S": Card("NVIDIA L40S", 89), "A10": Card("NVIDIA A10", 86)}
CARDS |= {"T4": Card("Tesla T4", 75), "H100": Card("NVIDIA H100", 90)}
CLASSIC = {"builder": "tensorrt", "builder_version": "10.16.1.11", "gpu": L4, "precision": "fp16"}
RTX = {"builder": "tensorrt-rtx", "builder_version": "1.7.1.116", "gpu": "portable", "precision": "fp16"}
ON_ADA = {BIG, "m/m.fp16.ada.engine", "m/m.fp16.any.engine", "triton/ada/m/1/model.plan"}
ON_AMPERE = {"m/m.fp16.ampere.engine", "m/m.fp16.any.engine"}


@pytest.mark.parametrize(
    ("entry", "fits"),
    [
        (CLASSIC, {"L4": Fit.CARD, "L40S": Fit.OTHER_CARD}),
        (
            CLASSIC | {"options": {"hardware_compatibility": "same_compute_capability"}},
            dict.fromkeys(["L4", "L40S"], Fit.CAPABILITY),
        ),
        (
            CLASSIC | {"options": {"hardware_compatibility": "ampere_plus"}},
            dict.fromkeys(["L4", "L40S", "A10", "H100"], Fit.PORTABLE),
        ),
        (RTX, dict.fromkeys(["L4", "L40S", "A10"], Fit.PORTABLE)),
        (RTX | {"builder_version": "1.5.0.114"}, dict.fromkeys(["L4", "L40S", "A10", "H100"], Fit.PORTABLE)),
        (RTX | {"precision": "fp8"}, dict.fromkeys(["L4", "L40S"], Fit.PORTABLE)),
        (RTX | {"precision": "best", "chosen": {"precision": "fp8"}}, dict.fromkeys(["L4", "L40S"], Fit.PORTABLE)),
        (RTX | {"gpu": "sm75"}, {"T4": Fit.CAPABILITY}),
        (RTX | {"gpu": "sm75, sm86"}, dict.fromkeys(["T4", "A10"], Fit.SEVERAL)),
    ],
)
def test_the_rules_for_gpus(entry, fits):
    built = BuiltFor.of(entry)
    assert {name: built.fit(card) for name, card in CARDS.items() if not built.gpu_problem(card)} == fits


def test_the_rules_for_versions_and_systems():
    versions = [None, "10.3.0", "10.16.1.11.post1", "11.4.0.106"]
    exact = BuiltFor.of(CLASSIC | {"platform": "linux-x86_64"})
    forward = BuiltFor.of(CLASSIC | {"options": {"version_compatible": True}})
    assert [each for each in versions if not exact.builder_problem(each)] == versions[2:3]
    assert [each for each in versions if not forward.builder_problem(each)] == versions[2:]
    assert exact.platform_problem("linux-aarch64")
    assert not BuiltFor.of(RTX | {"platform": "linux-x86_64"}).platform_problem("win-amd64")


@pytest.fixture
def gpus(monkeypatch):
    """FAKE cards for this process to see. There are none at first."""
    cards = []
    monkeypatch.setattr(gpu, "visible", lambda: cards)
    return cards


def fake_gpu(name):
    return gpu.Gpu("GPU-0", *CARDS[name], cores=1, memory_gib=24, driver="580.1", cuda="13.0")


def edit_lock(project, path, **fields):
    lock = json.loads((project / "engines.lock").read_text())
    lock["artifacts"][path]["manifest"] |= fields
    project.write("engines.lock", json.dumps(lock))


def test_pull_for_a_named_gpu(ci):
    assert "no engine of big suits the RTX 3090 (sm86)" in ci.run("pull", "--for-gpu", "RTX 3090", "--onnx").err
    assert set(ci.manifest) == ON_AMPERE | {"m/m.fp16.onnx"}


def test_pull_for_the_gpus_of_this_machine(ci, call, gpus):
    with pytest.raises(Error, match="sees no GPU here"):
        call(pull, ci, False, "")
    gpus.append(fake_gpu("L4"))
    assert {made.path for made in call(pull, ci, False, "").artifacts} == set(ci.manifest) == ON_ADA
    gpus.append(fake_gpu("A10"))
    assert {made.path for made in call(pull, ci, False, "").artifacts} == ON_ADA | ON_AMPERE


def test_an_engine_for_another_version_or_card_is_the_last_resort(ci, call, gpus):
    gpus.append(fake_gpu("A10"))
    edit_lock(ci, "m/m.fp16.any.engine", builder_version="1.0.0.1")
    assert [made.path for made in call(pull, ci, False, "").artifacts] == ["m/m.fp16.ampere.engine"]
    edit_lock(ci, BIG, builder="tensorrt", gpu=L4)
    for name, is_warned in {"L4": False, "sm89": False, "L40S": True}.items():
        heard = Recorder()
        assert [made.path for made in call(pull, ci, False, name, goals=["big"], listener=heard).artifacts] == [BIG]
        assert any("may be slow or fail" in warning for warning in heard.warnings) == is_warned


def test_where_nothing_suits(ci, call):
    with pytest.raises(
        Error, match=r"no engine in engines.lock suits the T4 \(sm75\):(.|\n)*ada.engine: it is for sm89"
    ):
        call(pull, ci, False, "T4")
    with pytest.raises(Error, match="no engine of big in"):
        call(pull, ci, False, "sm86", goals=["m", "big"])
    with pytest.raises(UsageError, match="Put goals before --for-gpu"):
        call(pull, ci, False, "big")
    assert not (ci / "build").exists()


def test_a_stale_record_counts_only_where_its_target_may_suit(ci, call):
    ci.spec(MODELS, targets=TARGETS | {"ampere": ADA})
    with pytest.raises(Error, match="out of date"):
        call(pull, ci, False, "L4")
    assert [made.path for made in call(pull, ci, False, "A100").artifacts] == ["m/m.fp16.any.engine"]


def test_the_header_of_a_real_engine_says_what_it_is_for(released):
    found = {name: header.read(released / f"build/m/m.fp16.{name}.engine").capabilities for name in TARGETS}
    assert found == {"ada": (89,), "ampere": (86,), "any": ()}


@pytest.mark.parametrize("has_manifest", [True, False])
def test_the_most_specific_real_engine_is_chosen_for_a_fake_gpu(released, tmp_path, monkeypatch, has_manifest):
    folder = released / "build/m" if has_manifest else shutil.copytree(released / "build/m", tmp_path / "m")
    monkeypatch.setattr(choice, "Device", lambda index: SimpleNamespace(name="card", sm=[89, 86, 120, 75][index]))
    chosen = [choice.choose(folder, index).name for index in range(3)]
    assert chosen == [f"m.fp16.{name}.engine" for name in TARGETS]
    with pytest.raises(Error, match=r"no engine in .* suits the card \(sm75\).*\n.*ada.*sm89.*\n.*ampere.*\n.*any"):
        choice.choose(folder, 3)
    monkeypatch.setattr(choice, "installed", lambda builder: "1.0.0.1")
    with pytest.raises(Error, match=r"it needs tensorrt-rtx .*, and 1\.0\.0\.1 is installed"):
        choice.choose(folder, 0)


def test_inspect_with_no_gpu(released):
    shown = released.run("inspect", "build/triton/ada/m/1/model.plan", env={"CUDA_VISIBLE_DEVICES": ""}).out
    rows = [" ".join(line.split()) for line in shown.splitlines()]
    assert {"goal m:fp16:ada", "built for sm89", "input x: float32[batch, 8]"} <= set(rows)
    assert "profile online x: min [1, 8], opt [4, 8], max [8, 8]" in rows
    assert rows[-1].startswith("loads here unknown")
    assert "is not a TensorRT engine" in released.run("inspect", "m.onnx", "--json", code=1).json["error"]


def test_inspect_believes_a_manifest_only_about_the_same_bytes(released, tmp_path, gpus):
    shutil.copytree(released / "build/m", tmp_path / "m")
    shutil.copy(released / "build/manifest.json", tmp_path)
    shutil.copy(tmp_path / "m/m.fp16.ampere.engine", tmp_path / "copy.trt")
    assert inspect(tmp_path / "copy.trt").entry["target"] == "ampere"
    engine = tmp_path / "m/m.fp16.ada.engine"
    engine.write_bytes(engine.read_bytes() + b"\0")
    found = inspect(engine)
    assert (found.entry, found.signature, found.built.gpus) == (None, None, "sm89")
    assert "is not the file that the manifest lists" in found.warnings[0]
    engine.write_bytes(b"ftrt" + bytes(20) + bytes([9, 0, 1, 4]))
    found = inspect(engine)
    assert found.loads is False
    assert "it needs tensorrt 9.0.1.4" in found.reason
