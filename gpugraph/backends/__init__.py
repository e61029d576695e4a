"""Kernels over arrays, one implementation per kind of device. Nothing here knows a Tensor."""
