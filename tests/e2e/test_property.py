"""After any sequence of edits, reverts, deletions and kills, a build equals a clean one, and repeats no work."""

import json
import random
import shutil
import time

import pytest

from tests.models import ADA, AMPERE, linear, onnx_model, torch_model

pytestmark = pytest.mark.plain

HOOK = """
import json
import helper

def edit(graph):
    weight = graph.tensors()["w"]
    weight.values = weight.values * helper.FACTOR * json.load(open("config.json"))
"""
MODEL = """
import json
import torch
import helper

def build():
    layer = torch.nn.Linear(8, 8)
    layer.weight.data *= helper.FACTOR * json.load(open("config.json"))
    return layer
"""
CHOICES = {"a": 3, "b": 3, "factor": 2, "config": 2, "comment": 3, "max": 2, "target": 2}


def lay_out(project, state, with_torch):
    project.write("a.onnx", linear(state["a"]))
    project.write("b.onnx", linear(10 + state["b"]))
    project.write("hook.py", HOOK)
    project.write("helper.py", f"FACTOR = {2 + state['factor']}  # {state['comment']}")
    project.write("config.json", str(5 + 2 * state["config"]))
    models = {
        "a": onnx_model("a.onnx", graph={"surgery": "hook.py:edit"}),
        "b": onnx_model("b.onnx", precisions=["fp16"], profiles={"p": {"batch": [1, 4, 8 << state["max"]]}}),
    }
    if with_torch:
        project.write("model.py", MODEL)
        models["c"] = torch_model(profiles=models["b"]["profiles"])
    project.spec(models, targets={"card": [ADA, AMPERE][state["target"]]})


def inputs(state):
    """What each step truly depends on, worked out apart from the product."""
    a = (state["a"], state["factor"], state["config"])
    c = a[1:]
    return {
        "prepare:a": a,
        "convert:a:fp32": a,
        "engine:a:fp32:card": (a, state["target"]),
        "prepare:b": state["b"],
        "convert:b:fp16": state["b"],
        "engine:b:fp16:card": (state["b"], state["max"], state["target"]),
        "export:c": c,
        "prepare:c": c,
        "convert:c:fp32": c,
        "engine:c:fp32:card": (c, state["max"], state["target"]),
    }


def fingerprint(project):
    journal = json.loads((project / "build/.enginebuild/journal.json").read_text())["steps"]
    keys = {name: step["key"] for name, step in journal.items() if name.startswith("engine:")}
    return keys, {path: project.digest(f"build/{path}") for path in project.manifest if path.endswith(".onnx")}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_any_history_ends_where_a_clean_build_does(project, tmp_path, seed):
    rng, history, done = random.Random(seed), [dict.fromkeys(CHOICES, 0)], set()
    with_torch = seed % 2 == 1
    for turn in range(15):
        name = rng.choice(list(CHOICES))
        state = rng.choice(history) if rng.random() < 0.3 else {**history[-1], name: rng.randrange(CHOICES[name])}
        history.append(state)
        lay_out(project, state, with_torch)
        outputs = [path for path in (project / "build").rglob("*.*") if path.is_file()]
        accident = rng.choice(["none", "delete", "scribble", "wipe", "kill", "kill"]) if outputs else "none"
        if accident == "kill":
            process = project.start("make", "--no-check")
            time.sleep(rng.uniform(0.1, 5 if with_torch else 1.5))
            process.kill()
            process.communicate()
        elif accident == "wipe":
            shutil.rmtree(project / "build")
        elif accident != "none":
            victim = rng.choice(sorted(outputs))
            victim.unlink() if accident == "delete" else victim.write_bytes(b"scribble")
        built = project.make("--no-check").built
        assert not {(step, inputs(state)[step]) for step in built} & done, f"turn {turn}"
        done |= set(inputs(state).items())
        project.assert_sound()
        if turn % 5 == 4:
            clean = project.clone(tmp_path / f"clean{turn}", tmp_path / f"cache{turn}")
            clean.make("--no-check")
            assert fingerprint(project) == fingerprint(clean), f"turn {turn}"
