from tests.trt.machines import faked, rtx

__all__ = ["faked", "rtx"]
