"""Pretrained weights for a static program, and small training aids, under PaddleX's names."""

from gpugraph.pretrained._loading import (
    PretrainedReport,
    fuse_bn_weights,
    load_pdparams,
    load_pretrain_weights,
    parse_param_file,
)
from gpugraph.pretrained._training import (
    EarlyStop,
    get_environ_info,
    seconds_to_hms,
    setting_environ_flags,
)

__all__ = [
    "EarlyStop",
    "PretrainedReport",
    "fuse_bn_weights",
    "get_environ_info",
    "load_pdparams",
    "load_pretrain_weights",
    "parse_param_file",
    "seconds_to_hms",
    "setting_environ_flags",
]
