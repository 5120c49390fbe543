"""What RTX's runtime cache saves, and what `load_engine` costs. Needs a GPU, and torch with CUDA.

enginebuild bench -f benchmarks/gpu.yaml
python benchmarks/gpu.py benchmarks/build/gpu/resnet50/resnet50.fp16.default.engine
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from enginebuild.trt.loader import load_engine
from enginebuild.trt.plan import Plan
from enginebuild.trt.session import Session

WARM_UPS, ROUNDS, CALLS = 3, 20, 50


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    return ResNetForImageClassification(ResNetConfig(num_labels=1000))


def bert():
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(), add_pooling_layer=False)


def warm_up(path, cache):
    """Seconds from a deserialised engine to the outputs at opt, and on to those at min and max too.

    It must be the process's first engine.
    """
    plan, seconds = Plan(path), []
    ranges = list(zip(plan.inputs, plan.profiles[0], strict=True))
    batches = [[np.ones(getattr(r, size), t.dtype) for t, r in ranges] for size in ("opt", "min", "max")]
    start = time.perf_counter()
    session = Session(plan, Path(f"{path}.cache").read_bytes() if cache == "kept" else None)
    for values in batches:
        session.run_arrays(values)
        seconds.append(time.perf_counter() - start)
    assert session.warm == (cache == "kept")
    session.close()
    return {"opt": seconds[0], "opt, min and max": seconds[-1]}


def compare_warm_ups(path):
    def once(cache):
        return json.loads(subprocess.check_output([sys.executable, __file__, path, cache]))

    runs = [[once(cache) for _ in range(WARM_UPS)] for cache in ("none", "kept")]
    for sizes in runs[0][0]:
        cold, warm = (statistics.median(run[sizes] for run in each) for each in runs)
        print(f"warm-up at {sizes}: no cache {cold:.3f} s, kept cache {warm:.3f} s, ratio {warm / cold:.3f}")


def compare_calls(path):
    """Against `execute_async_v3` alone, on the same context, with its shapes and addresses already set."""
    import torch

    engine = load_engine(path)
    ranges = next(iter(engine.profiles.values()))
    given = [
        torch.ones(ranges[t.name].opt, dtype=getattr(torch, t.dtype), device="cuda") for t in engine.inputs
    ]
    execute = engine._session._context.execute_async_v3

    def milliseconds(stream, call, *arguments):
        start = time.perf_counter()
        for _ in range(CALLS):
            call(*arguments)
            stream.synchronize()
        return 1000 * (time.perf_counter() - start) / CALLS

    def one_round(stream):
        ours, held = milliseconds(stream, engine, *given), engine(*given)
        bare = milliseconds(stream, execute, stream.cuda_stream)  # it writes to `held`
        del held
        return bare, ours

    print(f"{engine._plan.library} on {engine._plan.device}; inputs {[list(t.shape) for t in given]}")
    for label, stream in {"default": torch.cuda.default_stream(), "own": torch.cuda.Stream()}.items():
        with torch.cuda.stream(stream):
            rounds = [one_round(stream) for _ in range(2 * ROUNDS)][ROUNDS:]
        bare, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(
            f"call and wait, {label} stream: bare {bare:.3f} ms, ours {ours:.3f} ms, ratio {ours / bare:.3f}"
        )


if __name__ == "__main__":
    engine_path = Path(sys.argv[1])
    if sys.argv[2:]:
        print(json.dumps(warm_up(engine_path, sys.argv[2])))
    else:
        compare_calls(engine_path)
        if Path(f"{engine_path}.cache").exists():
            compare_warm_ups(engine_path)
