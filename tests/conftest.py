import pytest

from tests.project import Project


@pytest.fixture
def project(tmp_path):
    """An empty project folder, with a cache of its own."""
    return Project(tmp_path / "project", tmp_path / "cache")
