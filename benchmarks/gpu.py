"""What RTX's runtime cache saves, and what `load_engine` costs. Needs a GPU, and torch with CUDA.

enginebuild bench -f benchmarks/gpu.yaml
python benchmarks/gpu.py benchmarks/build/gpu/resnet50/resnet50.fp16.default.engine
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from enginebuild.trt.runtime.context import ExecutionContext, Speedups
from enginebuild.trt.runtime.deserialised import DeserialisedEngine
from enginebuild.trt.runtime.loader import load_engine

WARM_UPS = 3
ROUNDS = 20
CALLS = 50


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    return ResNetForImageClassification(ResNetConfig(num_labels=1000))


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    return ViTForImageClassification(ViTConfig(num_labels=1000))


def bert():
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(), add_pooling_layer=False)


def warm_up(path, cache, specialise):
    """Seconds from a deserialised engine to the outputs at opt, and on to those at min and max too.

    It must be the process's first engine.
    """
    engine = DeserialisedEngine(path)
    inputs = list(zip(engine.inputs, engine.profiles[0], strict=True))
    batches = []
    for corner in ("opt", "min", "max"):
        batches.append([np.ones(getattr(sizes, corner), tensor.dtype) for tensor, sizes in inputs])
    seconds = []
    start = time.perf_counter()
    runtime_cache = Path(f"{path}.cache").read_bytes() if cache == "kept" else None
    context = ExecutionContext(engine, runtime_cache, Speedups(specialise="LAZY" if specialise else "NONE"))
    for values in batches:
        context.run_arrays(values)
        seconds.append(time.perf_counter() - start)
    assert context.cache_accepted == (cache == "kept")
    context.close()
    return {"opt": seconds[0], "opt, min and max": seconds[-1]}


def compare_warm_ups():
    """Print the warm-up times with and without the runtime cache. Each run is a process of its own."""

    def once(cache):
        return json.loads(subprocess.check_output([sys.executable, *sys.argv, "--warm-up", cache]))

    cold_runs = [once("none") for _ in range(WARM_UPS)]
    warm_runs = [once("kept") for _ in range(WARM_UPS)]
    for sizes in cold_runs[0]:
        cold = statistics.median(run[sizes] for run in cold_runs)
        warm = statistics.median(run[sizes] for run in warm_runs)
        print(f"warm-up at {sizes}: no cache {cold:.3f} s, kept cache {warm:.3f} s, ratio {warm / cold:.3f}")


def compare_calls(path, specialise):
    """Time our call against `execute_async_v3` alone, on the same context, with its shapes and addresses set."""
    import torch

    engine = load_engine(path, specialise=specialise, cuda_graphs=False)
    ranges = next(iter(engine.profiles.values()))
    given = [torch.ones(ranges[t.name].opt, dtype=getattr(torch, t.dtype), device="cuda") for t in engine.inputs]
    execute = engine._context.launcher.trt_context.execute_async_v3

    def milliseconds(stream, call, *arguments):
        start = time.perf_counter()
        for _ in range(CALLS):
            call(*arguments)
            stream.synchronize()
        return 1000 * (time.perf_counter() - start) / CALLS

    def one_round(stream):
        ours = milliseconds(stream, engine, *given)
        held = engine(*given)
        bare = milliseconds(stream, execute, stream.cuda_stream)  # it writes to `held`
        del held
        return bare, ours

    deserialised = engine._deserialised
    print(f"{deserialised.library} on {deserialised.device}; inputs {[list(t.shape) for t in given]}")
    for label, stream in {"default": torch.cuda.default_stream(), "own": torch.cuda.Stream()}.items():
        with torch.cuda.stream(stream):
            rounds = [one_round(stream) for _ in range(2 * ROUNDS)][ROUNDS:]
        bare, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"call and wait, {label} stream: bare {bare:.3f} ms, ours {ours:.3f} ms, ratio {ours / bare:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("--specialise", action="store_true", help="with RTX's specialised kernels")
    parser.add_argument("--warm-up", choices=["none", "kept"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.warm_up:
        print(json.dumps(warm_up(args.engine, args.warm_up, args.specialise)))
    else:
        compare_calls(args.engine, args.specialise)
        if Path(f"{args.engine}.cache").exists():
            compare_warm_ups()
