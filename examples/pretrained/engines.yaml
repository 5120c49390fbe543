# Two real models from the Hugging Face hub, for two generations of RTX card. Building them needs no GPU.
version: 1
defaults:
  precisions: [fp32, fp16]

targets:
  ampere: {builder: tensorrt-rtx, gpu: sm86}
  ada: {builder: tensorrt-rtx, gpu: sm89}

models:
  resnet:
    huggingface: {repo: microsoft/resnet-50, class: AutoModelForImageClassification}
    inputs:
      pixel_values: {dtype: float32, shape: [batch, 3, 224, 224]}
    outputs: [logits]
    profiles:
      default: {batch: [1, 8, 32]}

  minilm:
    huggingface: {repo: sentence-transformers/all-MiniLM-L6-v2}
    wrap: pooling.py:MeanPooled
    inputs:
      input_ids: {dtype: int64, shape: [batch, tokens], range: [0, 30000]}
      attention_mask: {dtype: int64, shape: [batch, tokens], range: [1, 1]}
    outputs: [embedding]
    profiles:
      default: {batch: [1, 8, 32], tokens: [1, 128, 512]}
