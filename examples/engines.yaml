# Three small models that need no network. With no `targets`, the builder is chosen for this machine.
version: 1
defaults:
  precisions: [fp32, fp16]

models:
  digits:                                 # trained by train.py
    torch: {factory: models/digits.py:build, weights: checkpoints/digits.pt}
    inputs:
      images: {dtype: float32, shape: [batch, 1, 8, 8]}
    outputs: [logits]
    profiles:
      online: {batch: [1, 4, 8]}          # min, opt, max
      bulk: {batch: [16, 64, 128]}
    samples: data/*.npz

  encoder:
    torch: {factory: models/encoder.py:Encoder}
    inputs:
      ids: {dtype: int64, shape: [batch, tokens], range: [0, 999]}
    outputs: [hidden, pooled]
    profiles:
      default: {batch: [1, 4, 16], tokens: [1, 32, 128]}

  linear:
    onnx: vendor/linear.onnx
    profiles:
      default: {batch: [1, 8, 64]}
