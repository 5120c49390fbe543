"""The tests in with_torch/ import torch, so they run in a process that has no TensorRT in it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import REPO


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_with_torch(marks):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        marks,
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:logging",  # with a handler on the root logger, torch.export logs its every move
        Path(__file__).parent / "with_torch",
    ]
    done = subprocess.run(command, cwd=REPO, env={**os.environ, "WITH_TORCH": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
