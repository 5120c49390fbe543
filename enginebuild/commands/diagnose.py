"""`diagnose`: shrink the graph of an engine that fails to build, and write the files for a bug report."""

from pathlib import Path
from typing import NamedTuple

from enginebuild.commands.session import Session
from enginebuild.common import words
from enginebuild.common.contracts import DiagnoseFacts, DiagnoseParams
from enginebuild.common.filenames import MODEL
from enginebuild.common.precisions import BEST
from enginebuild.core.step import Name
from enginebuild.core.task import Recipe, Task, ordered
from enginebuild.errors import Error, UsageError
from enginebuild.outputs import saved_files
from enginebuild.plan import goals, kinds, widening
from enginebuild.plan.engine import EngineTasks
from enginebuild.plan.graph import Checked
from enginebuild.store.result import Result

FILES = (MODEL, "README.md", "build.log", "whole.log")
"""What the diagnose step writes for every graph that fails. A large graph has a file of weights too."""


class Diagnosis(NamedTuple):
    """What `diagnose` came to."""

    engine: Name
    facts: DiagnoseFacts
    folder: Path | None
    """Where the files are. None if the graph builds."""


def run(session: Session, output: str | None, randomise: bool) -> Diagnosis:
    """Diagnose the one engine that the goals name. The files go to the folder `output`, or to the output folder."""
    name = _only_engine(session)
    folder = Path(output or session.shown(f"diagnosis/{name.model}.{name.precision}.{name.target}"))
    inputs = session.judge.checkout.declared_inputs()
    protected = [session.spec.root / path for path in inputs]
    # Shrinking can take hours, so a file that is in the way is refused before it as well as after.
    saved_files.require_free(session.store, [folder / file for file in FILES], inputs=protected)
    result = _shrink(session, session.planner().engine(name), randomise)
    if not result.files:
        return Diagnosis(name, result.facts, None)
    contents = {folder / file: session.store.need(digest) for file, digest in result.files.items()}
    saved_files.write(session.store, contents, inputs=protected)
    return Diagnosis(name, result.facts, folder)


def _only_engine(session: Session) -> Name:
    names = goals.select(session.spec, session.options.goals, session.options.targets)
    if len(names) != 1:
        raise UsageError(f"name one engine, such as {words.few([name.goal for name in names])}")
    if names[0].precision == BEST:
        raise UsageError("`best` stands for many engines: add the precision that fails to `precisions`, and name that")
    return names[0]


def _shrink(session: Session, engine: EngineTasks, randomise: bool) -> Result[DiagnoseFacts]:
    def recipe(graph: Checked) -> Recipe[Result[DiagnoseFacts]]:
        model = yield from widening.for_builder(engine, graph.result)
        params: DiagnoseParams = {**engine.build_params(graph, model), "randomise": randomise}
        step = engine.build_step(kinds.DIAGNOSE, params, graph, model)
        step.cache = "never"
        return (yield from step.result())

    task = Task(engine.named("diagnose"), (engine.graph.task,), recipe, blocked=engine.build_task.blocked)
    scheduler = session.scheduler()
    scheduler.run(ordered([task]))
    if not scheduler.is_done(task):
        failed = [report.name.id for report in scheduler.reports.values() if report.status == "failed"]
        raise Error(f"no graph was shrunk, because {words.few(failed)} failed")
    return scheduler.value(task)
