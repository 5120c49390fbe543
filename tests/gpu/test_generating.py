"""The example's greedy loop, over small seeded models that went through `init` and `make`."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.by_name.graphs import GREEDY
from tests.project import Project

NAMES = ("llama", "bart", "t5")

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generating")
    project = Project(folder / "project", folder / "cache")
    project.python(f"from tests.by_name import small; list(map(small.save_generator, {NAMES}))")
    for name in NAMES:
        project.run("init", name, "--add")
    print((project / "engines.yaml").read_text())
    print(project.run("make", "-k", code=None).text)
    return project


def expected(project, name):
    return json.loads((project / name / "expected.json").read_text())


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_engines_give_the_tokens_of_generate(built, name):
    wanted = expected(built, name)
    command = [sys.executable, GREEDY, name, *wanted["given"], "--steps", str(len(wanted["tokens"][0]))]
    done = subprocess.run(command, cwd=built.root, env=built.env, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == wanted["texts"], done.stderr
    engines = [entry for path, entry in built.manifest.items() if path.startswith(name) and path.endswith(".engine")]
    assert engines
    assert all(entry["verified"] for entry in engines)


@pytest.mark.slow
def test_graphs_give_the_tokens_of_generate(built):
    wanted = {name: expected(built, name) for name in NAMES}
    built.python(f"""
        from tests.by_name.graphs import Graph, greedy

        for name, wanted in {wanted}.items():
            assert greedy().generate(name, wanted["given"], len(wanted["tokens"][0]), Graph) == wanted["tokens"], name
    """)
