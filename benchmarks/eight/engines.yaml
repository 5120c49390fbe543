version: 1
defaults: {precisions: [fp32, fp16]}
targets:
  sm86: {builder: tensorrt-rtx, gpu: sm86}
  sm89: {builder: tensorrt-rtx, gpu: sm89}
models:
  resnet:
    torch: {factory: models.py:ResNet, weights: resnet.pt}
    inputs:
      images: {shape: [batch, 3, 224, 224]}
    profiles: {default: {batch: [1, 8, 32]}}
  minilm:
    torch: {factory: models.py:MiniLM, weights: minilm.pt}
    inputs:
      ids: {dtype: int64, shape: [batch, tokens], range: [0, 30000]}
      mask: {dtype: int64, shape: [batch, tokens], range: [1, 1]}
    profiles: {default: {batch: [1, 8, 32], tokens: [1, 128, 512]}}
