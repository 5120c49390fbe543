import os
import shutil
import sys

import pytest

from enginebuild.core import process
from tests.project import Project

LONGEST_FIRST = ("tests/pytorch/test_apart.py", "tests/test_keys.py", "tests/e2e/")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Many tests run the builder in their own process, so start those with the settings of malloc that workers get."""
    os.environ.setdefault("GLIBC_TUNABLES", process._DEFAULT_ENVIRONMENT["GLIBC_TUNABLES"])


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no core is left with one at the end."""
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in LONGEST_FIRST])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_marked = any(map(item.get_closest_marker, ("plain", "gpu", "slow")))
    Project.plain = is_marked or sys.platform != "linux" or bool(os.environ.get("PLAIN"))


@pytest.fixture
def project(tmp_path):
    """An empty project folder, with a cache of its own."""
    return Project(tmp_path / "project", tmp_path / "cache")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """As `project`, for a whole module whose tests share one build."""
    folder = tmp_path_factory.mktemp("shared")
    return Project(folder / "project", folder / "cache")


@pytest.fixture
def checkout(origin, tmp_path):
    """A clone of the test module's `origin` project, with an empty cache and its own copy of the remote."""
    shutil.copytree(origin / "../remote", tmp_path / "remote")
    return origin.clone(tmp_path / "checkout", tmp_path / "cache")
