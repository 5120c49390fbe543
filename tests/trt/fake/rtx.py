"""A fake TensorRT-RTX 1.5: the fake classic TensorRT, with RTX's header, streamed engines and a runtime cache.

It lists only sm86 and sm89, so that any other card takes the path of an unlisted one.
FAKE_RUNTIME_CACHE=refused makes it refuse every runtime cache.
"""

import enum
import os
import struct
from types import SimpleNamespace

from tests.trt.fake import tensorrt as classic

__version__ = "1.5.0.114"
_HEADER = struct.pack("<4s20x4B", b"vtrt", 1, 5, 0, 114)
_KERNELS = b"compiled kernels"

ComputeCapability = enum.Enum("ComputeCapability", "CURRENT SM86 SM89")
DynamicShapesKernelSpecializationStrategy = enum.Enum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER NONE")


def __getattr__(name):
    return getattr(classic, name)


def site(folder):
    """Add this fake to a folder that `fake.site` made."""
    (folder / f"tensorrt_rtx-{__version__}.dist-info").mkdir()
    (folder / "tensorrt_rtx.py").write_text(f"import sys, {__name__}\nsys.modules[__name__] = {__name__}\n")


class IStreamWriter:
    """The base of enginebuild's writer."""


class IBuilderConfig(classic.IBuilderConfig):
    """Takes any compute capability."""

    def set_compute_capability(self, capability, index):
        return True


class Builder(classic.Builder):
    """An engine is RTX's header, and then a fake classic engine."""

    def __init__(self, logger):
        super().__init__(logger)
        self.create_builder_config = IBuilderConfig

    def build_serialized_network_to_stream(self, network, config, writer):
        return writer.write(_HEADER + self.build_serialized_network(network, config))


class IRuntimeCache:
    """Always holds the same kernels."""

    def serialize(self):
        return _KERNELS

    def deserialize(self, data):
        return data == _KERNELS and os.environ.get("FAKE_RUNTIME_CACHE") != "refused"

    def reset(self):
        pass


class Runtime(classic.Runtime):
    """Its engines start with a runtime config."""

    def deserialize_cuda_engine(self, data):
        engine = super().deserialize_cuda_engine(bytes(data)[len(_HEADER) :])
        if engine is None:
            return None
        start = engine.create_execution_context
        engine.create_execution_context = lambda config: start(None)
        engine.create_runtime_config = lambda: SimpleNamespace(
            create_runtime_cache=IRuntimeCache,
            set_runtime_cache=lambda cache: True,
            set_execution_context_allocation_strategy=lambda strategy: None,
        )
        return engine
