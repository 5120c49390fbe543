"""Tell from its first bytes what a file is, for a message about a file that is not what was expected.

Each kind of file is a constant, whose text completes the sentence "FILE is ...". Compare with the constants.
"""

import re

LFS_POINTER = "a Git LFS pointer, not the file itself: run `git lfs pull`"
WEB_PAGE = "a web page, not the file itself: download it again"
ZIP = "a zip archive, such as a PyTorch checkpoint"
PICKLE = "a pickle, such as a PyTorch checkpoint"
ENGINE = "a TensorRT engine"
CALIBRATION_CACHE = (
    "a TensorRT calibration cache. It holds no data, only scales for the tensors of another graph. "
    "Give `calibration` the pictures or arrays that it was made from, and the scales are measured again"
)
ONNX = "an ONNX model, it seems"

HEAD_BYTES = 256
"""How much of a file `identify` needs."""

_FIRST_BYTES = {
    LFS_POINTER: rb"version https://git-lfs",
    WEB_PAGE: rb"\s*<[!?A-Za-z][\s -~]{2}",
    ZIP: rb"PK\x03\x04",
    ENGINE: rb"[a-z]trt",
    CALIBRATION_CACHE: rb"(\xef\xbb\xbf)?TRT-\d+-\w*Calibration",
    PICKLE: rb"\x80",
    ONNX: rb"\x08",
}


def identify(head: bytes) -> str | None:
    """One of the kinds above, or None. PICKLE and ONNX rest on one byte, which may start a safetensors file too."""
    for kind, pattern in _FIRST_BYTES.items():
        if re.match(pattern, head):
            return kind
    return None
