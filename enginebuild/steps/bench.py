"""Time an engine at the opt of each of its profiles."""

from enginebuild.core.job import Facts, Job
from enginebuild.trt.trial import Elsewhere, start

SECONDS = 1.0


def run(job: Job) -> Facts:
    try:
        with start(job) as trial, trial.session("EAGER") as session:
            return {"latency": trial.latency(session, job.params.get("seconds", SECONDS))}
    except Elsewhere as reason:
        return {"skipped": str(reason)}
