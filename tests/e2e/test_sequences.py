"""Whatever a command calls current equals a clean build, and no file of the user's is lost, after any sequence.

A sequence has edits, commands, accidents and kills, in two checkouts and a serving host that share a remote.

These call an artifact current: exit status 0 of `make`, `lock`, `pull`, `make --locked`, `-q` and `lock --check`, for
their goals; `-n` with nothing stale; `fresh` or `up_to_date` in `status`; and `up_to_date` in a manifest that a command
has just written. After SIGKILL, only the entries that it changed count. `-q GOAL` speaks of its goals and of what has
left the spec, and of nothing else.

The host has no inputs, so its clean build is that of its own spec, with each input as of the newest `lock` that read
that input, among those that its lock file descends from by copies and merges. "Newest" goes by descent, and not by the
clock. Where two were made apart, either will do. A merge may also stay with the inputs of the checkout that it runs
in; or, if the other files were locked for another spec, with those that its own file had.

    SEEDS=200 pytest -m slow -n auto tests/e2e/test_sequences.py

SHRINK=1 cuts each failure down to a short sequence, and PRODUCT=FOLDER tests another version of enginebuild.

The last tests are of PyTorch models and their weights: see tests/sequences/weights.py.
"""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import pytest

from tests.project import linux_only
from tests.sequences import weights
from tests.sequences.actions import Writer
from tests.sequences.commands import Launcher
from tests.sequences.oracle import Oracle
from tests.sequences.world import World

pytestmark = linux_only

QUICK = 3
SEEDS = int(os.environ.get("SEEDS", 25))
COMMANDS = 18
"""A sequence has at least these, and then the seven of its last release."""

KNOWN = {
    "clean beside a stale model": "one run make; one set a.weights 1; one run clean b",
    "a user's file stops the publishing": """
        one run make; one set a.weights 1; one set b.weights 1; one set a.precisions 2
        one put a/a.fp16.onnx; one run make a""",
    "a file is added under deps": """
        one set a.precisions 2; one run lock a; one set extra 1; one run lock a:fp32
        host sync one all; host run pull a:fp16""",
    "a file is removed from deps": """
        one set a.precisions 2; one set extra 1; one run lock a; one set extra 0; one run lock a:fp32
        host sync one all; host run pull a:fp16""",
    "a new Triton version in a build that fails": """
        one set a.triton 1; one set targets 1; one run make a; one set a.triton 2; one far off; one run make a -k""",
    "a new Triton version after the manifest is lost": """
        one set a.triton 1; one run make a; one delete manifest.json; one set a.triton 2; one run make a""",
    "the same graph is locked with other samples": """
        one set b.precisions 1; one run lock; host sync one all; host run pull; one set samples 1; one run lock
        host sync one all; host run pull a; host run status""",
    "lock after gc and prune": """
        one run lock; one run cache gc --max-size 1; one set samples 1; one run lock; one revert 1
        one run cache prune --keep engines.lock; one need lock""",
}
"""Short sequences that have each shown a fault, and that few seeds come upon."""


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """Plays a sequence in a new world."""
    folder = tmp_path_factory.mktemp("sequences")
    with contextlib.closing(Launcher(folder)) as launcher:
        oracle = Oracle(launcher, folder / "clean")

        def play(sequence):
            with tempfile.TemporaryDirectory(dir=folder) as place:
                return World(Path(place), launcher, oracle).play(sequence)

        yield play


def shrunk(play, sequence, kind):
    """`sequence` without the actions that a fault of this kind does not need."""
    for size in (8, 3, 1):
        for end in range(len(sequence) - 1, 0, -size):
            shorter = sequence[: max(0, end - size)] + sequence[end:]
            if any(fault.kind == kind for fault in play(shorter).faults):
                sequence = shorter
    return sequence


def story(world):
    """The actions up to the last fault, each with its faults."""
    lines = []
    for index, action in enumerate(world.played[: world.faults[-1].index + 1]):
        lines += [action, *(f"    FAULT {fault.text}" for fault in world.faults if fault.index == index)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(QUICK, QUICK + SEEDS))]
)
def test_what_is_called_current_equals_a_clean_build(play, seed):
    sequence = Writer(seed).write(COMMANDS)
    world = play(sequence)
    print(f"seed {seed} checked {dict(world.counts)}")
    if world.faults and os.environ.get("SHRINK"):
        first = world.faults[0]
        world = play(shrunk(play, sequence[: first.index + 1], first.kind))
    if world.faults:
        pytest.fail(f"seed {seed}:\n{story(world)}", pytrace=False)
    assert world.counts["must succeed"] >= 6
    for claim in ("make", "-q", "lock", "lock --check", "--locked", "pull", "status", "manifest"):
        assert world.counts[claim], claim


@pytest.mark.parametrize("name", KNOWN)
def test_a_sequence_that_has_shown_a_fault(play, name):
    world = play([action.strip() for action in re.split("[;\n]", KNOWN[name].strip())])
    assert not world.faults, story(world)
    assert world.counts["manifest"]


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    return weights.Player(tmp_path_factory.mktemp("weights"))


def test_new_weights_are_bound_to_the_kept_program_unless_the_code_takes_another_branch(player):
    actions = ["start -j1", "set plain ones", "set patcher negative", "make -j1"]
    assert player.play(actions) == [{"plain"}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actions", "rebound"),
    [
        *((f"set {key} {weights.CHOICES[key][1]}; make", set()) for key in ("file", "module", "variable")),
        ("damage; make", set()),
        ("gc; make", set()),
        ("make -B", set()),
        ("set name renamed; make", {"plain", "patcher"}),
        ("set deps yes; make; set plain ones; set patcher ones; make", {"plain"}),
    ],
)
def test_what_keeps_new_weights_from_the_kept_program(player, actions, rebound):
    assert player.play(f"start; set plain other; set patcher other; {actions}".split("; "))[-1] == rebound


@pytest.mark.slow
@pytest.mark.parametrize("habit", list(weights.HABITS)[1:])
def test_code_that_learns_from_the_weights_is_traced_again(player, habit):
    actions = f"set habit {habit}; start; set plain other; make; set plain negative; make".split("; ")
    same_sign, other_sign = player.play(actions)
    assert bool(same_sign) == (habit in ("wrap_branch", "wrap_fold"))
    assert bool(other_sign) == (habit == "wrap_fold")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(max(1, SEEDS // 10)))
def test_any_sequence_of_new_weights_gives_clean_exports(player, seed):
    rebound = player.play(weights.write(seed))
    print(f"seed {seed} took the kept programs of {rebound}")
    assert any(rebound)
