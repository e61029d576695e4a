"""Recognises the model files of other tools, so that they are not taken for damaged ones."""

from __future__ import annotations

import re

_EXPORTED = "use the Paddle model that it was made from"
_RESAVED = "save its arrays as .safetensors or .npz"
_UNPACKED = "unpack it, or use a tar or zip file"
_LITE = "a Paddle-Lite model", _EXPORTED
_TORCH = "a PyTorch file", _RESAVED

#: How each kind of file starts, what it is, and what to do.
_STARTS = {
    # The number of the format, then the version or commit of the tool.
    rb"[\0-\2]\0[\w./-]{4}": _LITE,
    # The zeros would be those of a 64-bit length, with which safetensors and merged models start.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x3a](?!.\0{4})": ("an ONNX model", _EXPORTED),
    rb"PK\x03\x04.{26}[^/\0]+/(data\.pkl|data/0|version|\.format_version)(?![a-z./])": _TORCH,
    rb"\x80[\2-\5](\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19": _TORCH,
    rb"\x89HDF\r\n": ("an HDF5 file, as Keras writes", _RESAVED),
    rb".{4}TFL3": ("a TensorFlow Lite model", _EXPORTED),
    rb"GGUF[\1-\x09]\0": ("a GGUF model", _RESAVED),
    rb"[fp]trt": ("a TensorRT engine", _EXPORTED),
    rb"RKNN\0": ("an RKNN model", _EXPORTED),
    rb"7767517\s": ("an ncnn model", _EXPORTED),
    rb"\x93NUMPY": ("a single NumPy array", "give it a name with numpy.savez"),
    rb"Rar!\x1a\x07": ("a RAR archive", _UNPACKED),
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", _UNPACKED),
    rb"\x28\xb5\x2f\xfd": ("a Zstandard archive", _UNPACKED),
}
_ANY_START = b"|".join(_STARTS)
#: Kinds with no mark of their own.
_SUFFIXES = {
    ".caffemodel": ("a Caffe model", "convert it with X2Paddle"),
    ".mnn": ("an MNN model", _EXPORTED),
    ".nb": _LITE,
}


def described(start: bytes, suffix: str) -> str | None:
    """What a file is and what to do about it, if it is of a kind that gpugraph does not read."""
    # Paddle 1.6's checkpoints start with stray bytes, and tar files with a name.
    if start[256:260] == b"TNUM" or start[257:262] == b"ustar":
        return None
    marks = _STARTS.items() if re.match(_ANY_START, start, re.DOTALL) else ()
    found = next((kind for mark, kind in marks if re.match(mark, start, re.DOTALL)), None)
    if found is None and any(start[:4]):  # unlike a tensor, whose file may have any name
        found = _SUFFIXES.get(suffix)
    return found and f"{found[0]}, which gpugraph does not read; {found[1]}"
