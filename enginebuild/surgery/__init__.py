"""Repair ONNX graphs for TensorRT, and explain the ones that it still refuses."""
