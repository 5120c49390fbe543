"""The only code that imports TensorRT. It does so late, by the builder's name."""
