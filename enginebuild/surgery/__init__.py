"""Rewrite ONNX graphs, so that TensorRT takes them."""
