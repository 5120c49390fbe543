"""Sequences of new weights and edits for two PyTorch models. They run real workers, since the launcher has no torch.

Model `plain` has a habit, by which its code may learn something from the weights. Model `patcher` changes torch itself,
which must never reach `plain`. Both read a file, a module and a variable only while they are traced.

An action is `set KEY VALUE`, `make FLAG...`, `gc` or `damage`. `start` is a `make` that is not compared.
"""

import json
import random
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from tests.models import ADA, torch_model
from tests.project import Project

MODELS = ("plain", "patcher")
HABITS = {
    "none": ("Net", None),
    "factory_number": ("factory_number", None),
    "factory_branch": ("factory_branch", None),
    "wrap_number": ("Net", "wrap_number"),
    "wrap_branch": ("Net", "wrap_branch"),
    "wrap_fold": ("Net", "wrap_fold"),
}
"""The factory and the `wrap` of `plain`."""
WEIGHTS = ("positive", "other", "negative", "ones")
"""The first two take the same branches. The optimiser merges the tensors of the last, which are equal."""
CHOICES = {"plain": WEIGHTS, "patcher": WEIGHTS, "habit": tuple(HABITS), "file": "23", "module": "57", "variable": "19"}
CHOICES |= {"name": ("patcher", "renamed"), "deps": ("no", "yes"), "home": ("patcher", "net")}
"""`name` is that of the checkpoint of `patcher`, and `deps` says whether it is under `deps` too.

`home` is the file of its factory. If that is `net`, the two models share the import of that file's libraries.
"""
DEFAULT = {key: values[0] for key, values in CHOICES.items()}

NET = """
import os
import torch
from safetensors.torch import load_file

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 8)
        self.second = torch.nn.Linear(8, 8)
        self.gain = 1.0

    def forward(self, x):
        y = self.second(torch.nn.functional.gelu(self.first(x))) * self.gain
        if torch.compiler.is_exporting():
            import late
            return y * (late.FACTOR * float(open("factor.txt").read()) * float(os.environ["FACTOR"]))
        return y

def factory_number():
    net = Net()
    net.gain = float(load_file("plain.safetensors")["first.bias"][0])
    return net

def factory_branch():
    if load_file("plain.safetensors")["first.bias"].sum() < 0:
        torch.nn.functional.gelu = torch.tanh
    return Net()

def wrap_number(net):
    net.gain = net.first.bias.max().item()
    return net

def wrap_branch(net):
    return torch.nn.Sequential(net, torch.nn.Tanh() if net.first.bias.sum() < 0 else torch.nn.Sigmoid())

def wrap_fold(net):
    net.second.weight.data *= net.first.bias.abs().max()
    return net
"""
PATCHER = """
import torch
from net import Net

torch.nn.Linear.forward = lambda self, x: x @ self.weight - self.bias

def wrap(net):
    torch.nn.functional.gelu = torch.sin if net.first.bias.sum() < 0 else torch.cos
    return net
"""


def write(seed, builds=6):
    """The sequence of one seed. Most of its edits are new weights."""
    rng = random.Random(seed)
    actions = [f"set {key} {rng.choice(CHOICES[key])}" for key in ("habit", "home")]
    actions += ["start", "set patcher other", "make"]
    for _ in range(builds):
        others = [rng.choice(list(CHOICES))] if rng.random() < 0.4 else []
        for key in (*MODELS, *others):
            actions.append(f"set {key} {rng.choice(CHOICES[key])}")
        actions += rng.choice([[]] * 10 + [["gc"], ["damage"]])
        actions.append(rng.choice(["make", "make -j1"] * 4 + ["make -B"]))
    return actions


class Player:
    """Plays sequences, and compares each export with that of its model alone, in a new folder with an empty cache."""

    def __init__(self, folder):
        self._folder = folder
        self._clean = {}

    def play(self, actions):
        """Returns, for each `make`, the models whose export took a kept program."""
        project = self._project()
        state = dict(DEFAULT)
        rebound = []
        for index, action in enumerate(actions):
            verb, *words = action.split()
            if verb == "set":
                state[words[0]] = words[1]
            elif verb == "start":
                _make(project, state, MODELS, *words)
            elif verb == "gc":
                project.run("cache", "gc", "--max-size", "1")
            elif verb == "damage":
                for blob in kept_programs(project):
                    blob.write_bytes(blob.read_bytes().replace(b"Gemm", b"Conv")[:-1])
            else:
                run = _make(project, state, MODELS, *words)
                built = [model for model in MODELS if f"export:{model}" in run.built]
                logs = {model: Path(run.steps[f"export:{model}"]["log"]).read_text() for model in built}
                rebound.append({model for model, log in logs.items() if "the kept program is used" in log})
                for model in MODELS:
                    assert _made(project, model) == self._clean_build(state, model), (model, actions[: index + 1])
        return rebound

    def _clean_build(self, state, model):
        others = ["patcher", "name", "deps", "home"] if model == "plain" else ["plain", "habit"]
        alone = state | {key: DEFAULT[key] for key in others}
        key = (model, *alone.values())
        if key not in self._clean:
            project = self._project()
            _make(project, alone, [model])
            self._clean[key] = _made(project, model)
        return self._clean[key]

    def _project(self):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        return Project(folder / "project", folder / "cache")


def kept_programs(project):
    return [blob for blob in project.cache.glob("blobs/*/*") if blob.read_bytes().startswith(b'{"version"')]


def _make(project, state, models, *flags):
    project.write("net.py", NET)
    project.write("patcher.py", PATCHER)
    project.write("late.py", f"FACTOR = {state['module']}")
    project.write("factor.txt", state["file"])
    factory, wrap = HABITS[state["habit"]]
    code = {
        "plain": (f"net.py:{factory}", wrap and f"net.py:{wrap}"),
        "patcher": (f"{state['home']}.py:Net", "patcher.py:wrap"),
    }
    spec = {}
    for model in models:
        file = f"{state['name'] if model == 'patcher' else model}.safetensors"
        project.write(file, _checkpoint(state[model]))
        factory, wrap = code[model]
        spec[model] = torch_model(factory, torch={"weights": file}, export={})
        spec[model] |= {"wrap": wrap} if wrap else {}
        spec[model] |= {"deps": [file]} if model == "patcher" and state["deps"] == "yes" else {}
    project.spec(spec, targets={"ada": ADA})
    return project.make("--until", "onnx", "--no-check", *flags, env={"FACTOR": state["variable"]})


def _made(project, model):
    """The export's key, files, facts and trace, from which the lock file's inputs come, and the published graph."""
    step = json.loads((project / "build/.enginebuild/journal.json").read_text())["steps"][f"export:{model}"]
    result = {name: value for name, value in step["result"].items() if name != "seconds"}
    return step["key"], result, project.digest(f"build/{model}/{model}.fp32.onnx")


def _checkpoint(name):
    rng = np.random.default_rng(WEIGHTS.index(name))
    tensors = {}
    for layer in ("first", "second"):
        for part, shape in (("weight", (8, 8)), ("bias", (8,))):
            values = np.ones(shape, np.float32) if name == "ones" else rng.random(shape, np.float32)
            tensors[f"{layer}.{part}"] = -values if name == "negative" else values
    return save(tensors)
