"""What `huggingface.task` makes of a model of transformers: embedding.py, and generation.py for the other two.

The attribute names of these modules get into the exported ONNX, so renaming one would rebuild users' engines.
"""
