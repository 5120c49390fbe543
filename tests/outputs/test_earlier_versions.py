"""Which of a Triton model's versions may stay beside a new one."""

import pytest

from enginebuild.outputs.earlier_versions import choose

ENTRY = {
    "path": "triton/ada/m/9/model.plan",
    "sha256": "nine",
    "beside": {"triton/ada/m/config.pbtxt": "config", "triton/ada/m/2/model.plan": "two"},
    "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 8]}],
    "outputs": [{"name": "y", "dtype": "float32", "shape": [-1, 8]}],
    "profiles": {"online": {"batch": [1, 4, 8]}},
    "builder": "tensorrt",
    "builder_version": "11.4",
    "gpu": "L4",
}


@pytest.mark.parametrize(
    ("version", "keep", "kept"), [(10, 2, {9: "nine"}), (10, 5, {9: "nine", 2: "two"}), (9, 2, {2: "two"}), (1, 3, {})]
)
def test_the_highest_below_the_current_one(version, keep, kept):
    assert choose({"version": version, "keep": keep}, ENTRY, [ENTRY], lambda digest: True) == (kept, [])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"profiles": {"renamed": {"batch": [2, 2, 4]}}}, None),
        ({"profiles": {"online": {"batch": [1, 4, 16]}}}, "lacks some of the new profiles' sizes"),
        ({"profiles": {"a": {"batch": [1, 1, 1]}, "b": {"batch": [2, 2, 2]}}}, "lacks some"),
        ({"outputs": [{"name": "y", "dtype": "float16", "shape": [-1, 8]}]}, "inputs or outputs differ"),
        ({"builder_version": "11.5"}, "another TensorRT"),
        ({"gpu": "H100"}, "another GPU"),
    ],
)
def test_it_must_load_with_the_new_config_in_the_same_server(change, cause):
    found = choose({"version": 10, "keep": 2}, ENTRY | change, [ENTRY], lambda digest: True)
    assert found.kept == ({} if cause else {9: "nine"})
    assert [cause in warning for warning in found.warnings] == ([True] if cause else [])


def test_a_version_whose_file_is_gone_is_named():
    found = choose({"version": 10, "keep": 3}, ENTRY, [ENTRY], lambda digest: digest == "two")
    assert found.kept == {2: "two"}
    assert "version 9 is not kept" in found.warnings[0]
