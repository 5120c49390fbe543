# Takes every kind of step that has a key, with every key of the spec that reaches one. Nothing here is really built.
version: 1
targets:
  ada: {builder: tensorrt-rtx, gpu: sm89}
  hopper:
    builder: tensorrt
    gpu: H100
    options: {workspace: 1GiB, level: 4, flags: [STRICT_NANS], plugins: plugin.so, timing_cache: tactics.cache}
defaults:
  targets: [ada]
  profiles: {online: {batch: [1, 4, 8]}}
models:
  plain:
    onnx: model.onnx
  edited:
    onnx: model.onnx
    inputs: {x: {dtype: float32, shape: [batch, width], range: [0, 1]}, size: {values: [batch]}}
    outputs: [y]
    profiles: {online: {batch: [1, 4, 8], width: 8}, offline: {batch: [8, 32, 64], width: 8}}
    graph: {freeze: {ratio: [2.0]}, cut: [y], allow: [dynamic_quantisation], surgery: "model.py:edit"}
    convert: {keep_fp32: [Softmax], method: entropy, io: {x: float16}}
    calibration: "model.py:samples"
    compare: "model.py:compare"
    deps: [notes.txt]
    env: [GOLDEN_KEYS_VARIABLE]
    precisions: [fp32, int8]
    targets: [hopper]
    triton: {precision: int8, version: 3, config: {dynamic_batching: {}}}
  refused:
    onnx: {url: "https://user:secret@models.example/refused.onnx?token=secret"}
  mended:
    torch: {factory: "model.py:build", args: {width: 8}, weights: weights.pt, key: ema}
    wrap: "model.py:wrap"
    call: {method: encode, kwargs: {causal: true}}
    export: {exporter: torchscript, opset: 17}
    inputs: {x: {shape: [batch, 8]}}
    outputs: [y]
    calibration: samples.npz
    tolerance: {fp16: {y: 0.01}}
    precisions: [fp16, bf16, fp8, int4]
  downloaded:
    torch: {factory: "model.py:build", weights: "s3://bucket/weights.pt"}
    inputs: {x: {shape: [batch, 8]}}
  program:
    torch: {program: weights.pt}
  hub:
    huggingface: {repo: org/name, revision: v2, subfolder: encoder, class: AutoModelForMaskedLM}
    inputs: {x: {dtype: int64, shape: [batch, 8], range: [0, 99]}}
    samples: samples.npz
  saved:
    huggingface: saved
    inputs: {x: {shape: [batch, 8]}}
  widened:
    onnx: model.onnx
    calibration: samples.npz
    convert: {placement: layers}
    precisions: [fp8]
    targets: [ada, hopper]
  texts:
    onnx: model.onnx
    preprocess: {hub: org/name}
    calibration: {files: texts.csv, text: [query, passage], label: relevant, limit: 100}
    precisions: [int8]
  tuned:
    onnx: model.onnx
    precisions: [best]
    tune: {precisions: [fp16], minutes: 5}
    budget: {latency: 2ms, size: 1MiB, memory: 1GiB}
    targets: [hopper]
