# The models of speed.py, with seeded random weights. That script writes the calibration data.
version: 1
output: build/speed/engines
defaults:
  precisions: [fp16, best]
  tune: {precisions: [fp16, int8, fp8, int4]}  # fp8 must be named, as the target is portable
  profiles:
    online: {batch: [1, 1, 8], tokens: [8, 128, 128]}
    bulk: {batch: [8, 32, 32], tokens: [8, 128, 128]}
  x-pictures: &pictures
    inputs:
      pixel_values: {dtype: float32, shape: [batch, 3, 224, 224]}
    outputs: [logits]
    calibration: build/speed/pictures.npz
models:
  resnet50:
    torch: {factory: gpu.py:resnet50}
    <<: *pictures
  vit:
    torch: {factory: gpu.py:vit}
    <<: *pictures
  bert:
    torch: {factory: gpu.py:bert}
    inputs:
      input_ids: {dtype: int64, shape: [batch, tokens], range: [0, 30000]}
      attention_mask: {dtype: int64, shape: [batch, tokens], range: [1, 1]}
    outputs: [last_hidden_state]
    calibration: build/speed/tokens.npz
