"""Wrappers that make a model of transformers do its task in one graph.

embedding.py and generation.py are for `huggingface.task`. classifying.py needs no key.

The attribute names of these modules get into the exported ONNX, so renaming one would rebuild users' engines.
"""
