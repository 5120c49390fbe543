"""Time an engine at the opt of each of its profiles, as `load_engine` runs it."""

from enginebuild.common.contracts import BenchFacts, BenchParams
from enginebuild.core.job import Job
from enginebuild.trt.harness import WrongGpu, default_speedups, start


def run(job: Job[BenchParams]) -> BenchFacts:
    speedups = default_speedups(job.params.get("found", {}))
    if job.params["specialise"]:
        speedups = speedups._replace(specialised_graphs=True, specialise="EAGER")
    try:
        with start(job) as harness, harness.execution_context(speedups) as context:
            return {"latency": harness.measure_latency(context, job.params["seconds"], required=True)}
    except WrongGpu as reason:
        return {"skipped": str(reason)}
