# Mask R-CNN and RetinaNet with seeded weights, so that no download is needed. detection.py writes their files.
version: 1
output: build/detection/engines
defaults:
  inputs: {images: {shape: [1, 3, 800, 800]}}
  samples: build/detection/pictures.npz
  detect: {max: 100}
  precisions: [fp32, fp16]
targets:
  default: {builder: auto}
  no_tf32: {builder: auto, precisions: [fp32], options: {tf32: false}}
models:
  maskrcnn:
    torch:
      factory: torchvision.models.detection:maskrcnn_resnet50_fpn
      args: {weights: null, weights_backbone: null}
      weights: build/detection/maskrcnn.pt
  retinanet:
    torch:
      factory: torchvision.models.detection:retinanet_resnet50_fpn
      args: {weights: null, weights_backbone: null}
      weights: build/detection/retinanet.pt
