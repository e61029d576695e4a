"""Says what an operator that we lack is, where its type alone would not tell a user."""

from __future__ import annotations

import re

from gpugraph.formats.paddle.importers.builder import Unsupported

#: The first pattern that matches the whole type counts.
_KINDS = {
    r"svd(vals)?": "paddle.linalg.svd, or a function built on it such as pinv",
    r"qr|eig(h|vals|valsh)?|lu|lu_unpack|lu_solve|lstsq|matrix_rank": r"paddle.linalg.\g<0>",
    r"warprnnt": "paddle.nn.RNNTLoss; export the network without its loss",
    r"py_func|pylayer|py_layer": "it calls Python code, which the file does not hold",
    r"run_program": "it calls a program that the file does not hold",
    r"faster_tokenizer": "PaddleNLP's tokenizer; export the network without it",
    r"decode_jpeg|read_file": "it reads an image file; export the network without that step",
    r"custom_op\..*": "a custom C++ operator, whose code the file does not hold",
    r"tensorrt_engine|lite_engine|.*_xpu": (
        "a part that Paddle compiled for one device; load the model as it was exported"
    ),
    r"fus(ed|ion)_.*|multihead_matmul|skip_layernorm|flash_attn.*|.*_attention": (
        "a fused kernel; export the model with plain layers, and without Paddle's optimisation"
    ),
    r"c_.*|(send|recv)(_v2|_barrier)?|all_(gather|reduce|to_all)|(pull|push|distributed)_.*": (
        "it exchanges tensors between processes; export the model from a single one"
    ),
    r"(.*\.)?sparse_.*": "paddle.sparse",
}


def unknown(type: str) -> Unsupported:
    found = ((re.fullmatch(pattern, type), text) for pattern, text in _KINDS.items())
    return Unsupported(*[match.expand(text) for match, text in found if match][:1])
