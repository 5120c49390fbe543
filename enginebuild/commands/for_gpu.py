"""`pull --for-gpu`: which of the locked engines a GPU can run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common import gpu, words
from enginebuild.common.compatibility import BuiltFor, Card, Fit
from enginebuild.errors import Error, UsageError
from enginebuild.outputs import artifact, judge
from enginebuild.plan import goals, machine

if TYPE_CHECKING:
    from enginebuild.commands.session import Session
    from enginebuild.core.step import Name

_MOST_LINES = 12


def suitable(session: Session, paths: list[str], gpu_name: str) -> list[str]:
    """Those of `paths` that a GPU can run, with their graphs. An empty name means this machine, with all its GPUs.

    A model that has no such engine is a warning, as a fleet may not run every model everywhere. It is an error if a
    goal names only such models, or if there is no other.
    """
    lock = session.existing_lock()
    names = {path: session.judge.expected[path] for path in paths}
    engines = [path for path in paths if names[path].target]
    built = {path: BuiltFor.of(lock.artifacts[path]["manifest"]) for path in engines if path in lock.artifacts}
    cards = _named_cards(gpu_name, list(built.values())) if gpu_name else _own_cards(session)

    chosen: set[str] = set()
    for card in cards:
        for model in dict.fromkeys(name.model for name in names.values()):
            own = {path: each for path, each in built.items() if names[path].model == model}
            chosen.update(_for_card(session, own, card, is_this_machine=not gpu_name))
    # A record that is missing or stale can't say what it is for. If the spec's target may suit, `pull` must refuse it.
    stale = session.judge.locked(engines, judge.SERVING)
    chosen.update(path for path in stale if _may_suit(session, names[path], cards))

    served = [names[path] for path in chosen]
    models = {name.model for name in served}
    nothing_suits = f"suits {words.joined([str(card) for card in cards], 'or')}"
    for goal in session.options.goals or ["*"]:
        if not any(goals.matches(goal, name) for name in served):
            others = [path for path in built if goals.matches(goal, names[path])]
            lines = [f"{path}: {_problem(session, built[path], cards[0], not gpu_name)}" for path in others]
            subject = f"no engine of {goal}" if session.options.goals else "no engine"
            raise Error(f"{subject} in {lock.path.name} {nothing_suits}:\n{words.lines(lines, _MOST_LINES, '  ')}")
    for model in sorted({name.model for name in names.values()} - models):
        session.listener.warn(f"no engine of {model} {nothing_suits}, so it is left out")
    chosen.update(artifact.onnx_path(name.model, str(name.precision)) for name in served)
    return [path for path in paths if path in chosen]


def _own_cards(session: Session) -> list[Card]:
    if not session.machine.gpus:
        raise Error("--for-gpu sees no GPU here: name the one that is to run the engines, as in `--for-gpu L4`")
    return list(dict.fromkeys(Card(card.name, card.sm) for card in session.machine.gpus))


def _named_cards(name: str, built: list[BuiltFor]) -> list[Card]:
    """The cards that built the engines and have this name, or else a well-known card."""
    builders = (Card(each.card_name, each.capabilities[0]) for each in built if each.card_name and each.capabilities)
    matching = [card for card in dict.fromkeys(builders) if gpu.has_words(str(card.name), name)]
    sm = gpu.capability(name)
    if sm is None and len({card.sm for card in matching}) != 1:
        fix = "give its compute capability, such as sm89. Put goals before --for-gpu"
        raise UsageError(f"--for-gpu does not know the GPU {name!r}: {fix}")
    if matching or sm is None:
        return matching
    is_capability = name.strip().lower().startswith("sm")
    return [Card(None if is_capability else name, sm)]


def _for_card(session: Session, built: dict[str, BuiltFor], card: Card, is_this_machine: bool) -> list[str]:
    """Those of one model's engines that a GPU can run.

    An engine for another version of the installed builder, or for another model of GPU, is taken only if no other
    will do. The first kind may be meant for a container, or for a Triton server, that has its own TensorRT.
    """
    paths = [path for path, each in built.items() if not _problem(session, each, card, is_this_machine)]
    if is_this_machine:
        paths = [path for path in paths if not _is_for_another_version(session, built[path])] or paths
    if better := [path for path in paths if built[path].fit(card) != Fit.OTHER_CARD]:
        return better
    for path in paths:
        session.listener.warn(f"{session.shown(path)}: {built[path].other_card_warning(card)}")
    return paths


def _problem(session: Session, built: BuiltFor, card: Card, is_this_machine: bool) -> str | None:
    problem = built.gpu_problem(card)
    if is_this_machine and not problem:
        return built.platform_problem(session.machine.python().platform)
    return problem


def _is_for_another_version(session: Session, built: BuiltFor) -> bool:
    installed = machine.installed(session.machine.python(), built.builder)
    return installed is not None and built.builder_problem(installed) is not None


def _may_suit(session: Session, engine: Name, cards: list[Card]) -> bool:
    """By what the spec says of an engine's target."""
    if "hardware_compatibility" in session.spec.models[engine.model].builds[str(engine.target)].options:
        return True
    capabilities = [gpu.capability(wanted) for wanted in session.spec.targets[str(engine.target)].gpu]
    return not capabilities or None in capabilities or any(card.sm in capabilities for card in cards)
