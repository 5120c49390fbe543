# ResNet-50 and BERT-base with seeded random weights, so that no download is needed. See gpu.py.
version: 1
output: build/gpu
defaults: {precisions: [fp32, fp16]}
models:
  resnet50:
    torch: {factory: gpu.py:resnet50}
    inputs:
      pixel_values: {dtype: float32, shape: [batch, 3, 224, 224]}
    outputs: [logits]
    profiles: {default: {batch: [1, 8, 32]}}
  bert:
    torch: {factory: gpu.py:bert}
    inputs:
      input_ids: {dtype: int64, shape: [batch, tokens], range: [0, 30000]}
      attention_mask: {dtype: int64, shape: [batch, tokens], range: [1, 1]}
    outputs: [last_hidden_state]
    profiles: {default: {batch: [1, 8, 16], tokens: [8, 128, 256]}}
