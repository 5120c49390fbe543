"""Shrink a graph that fails to build, and write what a bug report needs."""

import platform
import shutil
from importlib import metadata
from pathlib import Path

import onnx_graphsurgeon as gs

from enginebuild import __version__
from enginebuild.common import adapting
from enginebuild.common.contracts import AdaptParams, DiagnoseFacts, DiagnoseParams, TensorInfo
from enginebuild.common.filenames import MODEL
from enginebuild.core.job import Job
from enginebuild.diagnosis import attempt, explain, messages, shrink, trtexec
from enginebuild.diagnosis.attempt import Attempt
from enginebuild.diagnosis.refused_graph import RefusedGraph
from enginebuild.errors import StepError
from enginebuild.graphs import files, nodes, typing
from enginebuild.steps import adapt


class Attempts:
    """Builds graphs as the engine step would, and counts the builds."""

    def __init__(self, job: Job[DiagnoseParams]) -> None:
        self._job = job
        self.count = 0

    def build_file(self, path: Path, inputs: list[TensorInfo], label: str) -> Attempt:
        """Build the ONNX file at `path`, whose inputs are `inputs`. `label` is shown as the step's phase."""
        self.count += 1
        self._job.phase(f"build {self.count}: {label}")
        params = self._job.params.copy()
        params["inputs"] = inputs
        return attempt.run(path, params, self._job.context.get("gpu"), self._job.scratch)

    def build_piece(self, piece: gs.Graph) -> Attempt:
        folder = self._job.scratch / "piece"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        path = files.write(piece, folder / MODEL)
        return self.build_file(path, typing.signature(piece)["inputs"], f"{len(piece.nodes)} nodes")


def run(job: Job[DiagnoseParams]) -> DiagnoseFacts:
    attempts = Attempts(job)
    model, whole = _build_whole_graph(job, attempts)
    if not whole.failure:
        return {"failed": False}

    refused = RefusedGraph(model, job.params["profiles"])
    names = refused.names()
    fault = whole.faults(names)[0]

    def has_the_fault(other: Attempt) -> bool:
        return fault in other.faults(names)

    suspects = explain.suspects(refused, whole.complaints.parser_errors, whole.complaints.whole_log)
    piece = shrink.shrink(
        shrink.Pieces(refused),
        [suspect.node for suspect in suspects],
        fails=lambda candidate: has_the_fault(attempts.build_piece(candidate)),
    )
    if job.params["randomise"]:
        shrink.randomise(piece)

    path = files.write(piece, job.out / MODEL)
    inputs = typing.signature(piece)["inputs"]
    small = attempts.build_file(path, inputs, "the result")
    reproduced = has_the_fault(small)
    if not reproduced:
        job.warn(
            "the small graph does not fail as the whole one does: the fault may depend on the weights, or on chance"
        )

    reported = small if reproduced else whole
    facts: DiagnoseFacts = {
        "failed": True,
        "reproduced": reproduced,
        "failure": reported.failure,
        "explanation": _explanation(job, model, reported),
        "nodes": [nodes.describe(node) for node in piece.nodes],
        "of": len(refused.graph.nodes),
        "builds": attempts.count,
        "command": trtexec.command(MODEL, inputs, job.params),
    }
    (job.out / "build.log").write_text(small.output, encoding="utf-8")
    (job.out / "whole.log").write_text(whole.output, encoding="utf-8")
    (job.out / "README.md").write_text(_readme(job, facts), encoding="utf-8")
    return facts


def _build_whole_graph(job: Job[DiagnoseParams], attempts: Attempts) -> tuple[Path, Attempt]:
    """Build the graph as `make` would: if the parser refuses it, adapt it and build again.

    Returns the graph whose build `make` would report, and what came of that.
    """
    model = job.inputs["model"] / MODEL
    whole = attempts.build_file(model, job.params["inputs"], "the whole graph")
    without_widening = False
    must_split = adapting.must_split_products(job.params["builder"], job.params["options"])
    is_split = False
    for index in range(adapting.MAX_ROUNDS):
        refused = whole.complaints.refused_nodes()
        if refused["operators"]:
            params = adapting.params(refused, without_widening, without_tf32=is_split)
        elif must_split and not is_split:
            params = adapting.splitting_params()
            is_split = True
        else:
            break
        folder = job.scratch / f"adapted-{index}"
        folder.mkdir()
        adapt_job: Job[AdaptParams] = Job(
            params=params,
            inputs={"model": model.parent},
            out=folder,
            scratch=job.scratch,
            context=job.context,
            phase=job.phase,
            warn=job.warn,
            uses=job.uses,
        )
        adapted = adapt.run(adapt_job)
        if not adapted["rewrites"]:
            break
        again = attempts.build_file(folder / MODEL, job.params["inputs"], "the whole graph, adapted")
        without_widening = adapting.widened_in_vain(refused, adapted, again.complaints.refused_nodes())
        if not without_widening:
            model = folder / MODEL
            whole = again
    if whole.setup_failed:
        raise StepError(whole.failure)
    return model, whole


def _explanation(job: Job[DiagnoseParams], model: Path, failed: Attempt) -> str:
    """What `make` would say of the failure, without its advice to run `diagnose`. Empty after a crash or a hang."""
    if not failed.complaints.parser_errors and not failed.complaints.whole_log:
        return ""
    explanation = explain.explain(model, failed.complaints, job.params["profiles"])
    return explanation.replace(messages.RUN_DIAGNOSE, "").strip()


def _readme(job: Job[DiagnoseParams], facts: DiagnoseFacts) -> str:
    """The text of the bug report."""
    gpu = job.context.get("gpu")
    gpu_text = "none"
    if gpu:
        gpu_text = ", ".join(f"{key} {value}" for key, value in gpu.items() if key != "uuid")
    versions = {
        job.params["builder"]: job.context.get("version"),
        "GPU": gpu_text,
        "platform": platform.platform(),
        "Python": platform.python_version(),
        "onnx": metadata.version("onnx"),
        "enginebuild": __version__,
    }
    weights = "random" if job.params["randomise"] else "the model's own"
    sections = [
        f"# A graph that {job.params['builder']} fails to build",
        f"`model.onnx` holds {len(facts['nodes'])} of a model's {facts['of']} nodes. Its weights are {weights}. "
        "`build.log` is from building it, and `whole.log` from building the whole model.",
        "\n".join(f"- {node}" for node in facts["nodes"]),
        "## Failure",
        f"```\n{facts['failure']}\n```",
        "## To reproduce",
        f"```\n{facts['command']}\n```",
        "## Versions",
        "\n".join(f"- {name}: {version}" for name, version in versions.items()),
    ]
    return "\n\n".join(sections) + "\n"
