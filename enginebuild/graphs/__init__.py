"""ONNX graphs in workers: reading, writing, typing and running them, at any size."""
