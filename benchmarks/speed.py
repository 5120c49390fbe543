"""`best` and `load_engine` beside hand-made static engines and torch.compile. Needs a GPU, RTX, and torch with CUDA.

    python benchmarks/speed.py [resnet50] [vit] [bert]

It starts from an empty cache. All that is not timed is made first, side by side: graphs, hand-made engines, and
torch.compile's kernels. Then each search runs alone, and last the calls are timed in turns.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import gpu as factories
import numpy as np

HERE = Path(__file__).parent
FOLDER = HERE / "build/speed"
MODELS = ("resnet50", "vit", "bert")
BATCHES = (1, 32)
OPSETS = (18, 23)
TOKENS = 128
TURNS = 15
CALLS = 20

peers = {batch: {} for batch in BATCHES}
"""In a model's own process: by batch size and name, the calls that ours are compared with."""
keep = []
"""What those calls need to stay alive."""


def arrays(model, batch):
    random = np.random.default_rng(batch)
    if model != "bert":
        return {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}
    return {"input_ids": random.integers(0, 30000, (batch, TOKENS)), "attention_mask": np.ones((batch, TOKENS), int)}


def tensors(model, batch, device, half):
    import torch

    given = [torch.from_numpy(array).to(device) for array in arrays(model, batch).values()]
    return [each.half() if half and each.is_floating_point() else each for each in given]


def half_module(model):
    """The model in fp16, returning one tensor."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = getattr(factories, model)()

        def forward(self, *inputs):
            return self.inner(*inputs)[0]

    torch.manual_seed(0)
    return FirstOutput().eval().half()


def by_hand(model, batch, opset):
    return FOLDER / f"by-hand/{model}-{batch}-{opset}"


def export_by_hand(model, batch, opset):
    import torch

    path = by_hand(model, batch, opset).with_suffix(".onnx")
    inputs = tuple(tensors(model, batch, "cpu", half=True))
    torch.onnx.export(half_module(model), inputs, path, opset_version=opset, dynamo=True, verbose=False)


def build_by_hand(model, batch, opset):
    import tensorrt_rtx as trt

    path = by_hand(model, batch, opset)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(path.with_suffix(".onnx")))
    path.with_suffix(".engine").write_bytes(builder.build_serialized_network(network, builder.create_builder_config()))


def compile_with_torch(model):
    import torch

    module = torch.compile(half_module(model).cuda().requires_grad_(False), mode="reduce-overhead", dynamic=False)
    for batch in BATCHES:
        inputs = tensors(model, batch, "cuda", half=True)
        peers[batch]["torch.compile"] = lambda inputs=inputs: module(*inputs)
        for _ in range(3):
            module(*inputs)


def load_by_hand(model, batch, opset):
    """Add a call that replays a static engine as a CUDA graph, with nothing around it."""
    import tensorrt_rtx as trt
    import torch

    from enginebuild.trt.runtime.library import load

    path = by_hand(model, batch, opset).with_suffix(".engine")
    inputs = tensors(model, batch, "cuda", half=True)
    runtime = trt.Runtime(load("tensorrt-rtx").logger)
    engine = runtime.deserialize_cuda_engine(path.read_bytes())
    context = engine.create_execution_context()
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    output = torch.empty(tuple(engine.get_tensor_shape(names[-1])), dtype=torch.half, device="cuda")
    for name, tensor in zip(names, [*inputs, output], strict=True):
        context.set_tensor_address(name, tensor.data_ptr())
    assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    keep.extend([runtime, engine, context, inputs, output])
    peers[batch][f"opset {opset}"] = graph.replay


def time_calls(model):
    """By batch size and by what is called, the median milliseconds.

    At batch 1 each call is waited for. At batch 32 calls follow each other, as they do where throughput counts.
    """
    import torch

    from enginebuild import load_engine

    engines = {
        name: load_engine(FOLDER / f"engines/{model}/{model}.{name}.default.engine") for name in ("best", "fp16")
    }
    wait = torch.cuda.current_stream().synchronize
    medians = {}
    for batch in BATCHES:
        inputs = tensors(model, batch, "cuda", half=False)
        calls = {name: lambda engine=engine, inputs=inputs: engine(*inputs) for name, engine in engines.items()}
        calls |= peers[batch]
        times = {name: [] for name in calls}
        for _ in range(1 + TURNS):
            for name, call in calls.items():
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                    if batch == 1:
                        wait()
                wait()
                times[name].append(1000 * (time.perf_counter() - start) / CALLS)
        medians[batch] = {name: statistics.median(each[1:]) for name, each in times.items()}
    return medians


def make(*arguments):
    """The steps of one `enginebuild make`, and its seconds."""
    command = [sys.executable, "-m", "enginebuild", "make", "--json", "-f", HERE / "speed.yaml", *arguments]
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)["steps"], time.perf_counter() - start


def own_process(function, *arguments):
    """torch's exporter and TensorRT's builder crash each other in one process."""
    with new_process() as process:
        process.submit(function, *arguments).result()


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def make_by_hand(process, model, batch, opset):
    own_process(export_by_hand, model, batch, opset)
    own_process(build_by_hand, model, batch, opset)
    process.submit(load_by_hand, model, batch, opset).result()


def prepare(models, processes):
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "by-hand").mkdir(parents=True)
    np.savez(FOLDER / "pictures.npz", **arrays("vit", 8))
    np.savez(FOLDER / "tokens.npz", **arrays("bert", 8))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        work = [processes[model].submit(compile_with_torch, model) for model in models]
        work.append(threads.submit(make, "--until", "onnx", *(f"{model}:best" for model in models)))
        for model in models:
            opsets = OPSETS[:1] if model == "resnet50" else OPSETS  # it has no attention
            work += [
                threads.submit(make_by_hand, processes[model], model, batch, opset)
                for batch in BATCHES
                for opset in opsets
            ]
        for each in work:
            each.result()


def search(model):
    _, seconds = make(f"{model}:best")
    make(model)
    again, _ = make(model)
    return seconds, sum(step["status"] == "built" for step in again)


def report(model, seconds, steps_again, medians):
    manifest = json.loads((FOLDER / "engines/manifest.json").read_text())
    entry = next(each for each in manifest["artifacts"] if each["model"] == model and "chosen" in each)
    print(f"{model} on {entry['chosen']['gpu']}, {entry['builder']} {entry['builder_version']}")
    print(f"  best is {entry['chosen']['name']}; search {seconds:.0f} s; a second make ran {steps_again} steps")
    for batch, by_name in medians.items():
        fastest = min(ms for name, ms in by_name.items() if name.startswith("opset"))
        ratios = f"best / by hand {by_name['best'] / fastest:.3f}, best / fp16 {by_name['best'] / by_name['fp16']:.3f}"
        print(f"  batch {batch}: {', '.join(f'{name} {ms:.3f} ms' for name, ms in by_name.items())}; {ratios}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    models = parser.parse_args().models
    os.environ["ENGINEBUILD_CACHE_DIR"] = str(FOLDER.absolute() / "cache")
    processes = {model: new_process() for model in models}
    prepare(models, processes)
    for model in models:
        seconds, steps_again = search(model)
        report(model, seconds, steps_again, processes[model].submit(time_calls, model).result())


if __name__ == "__main__":
    main()
