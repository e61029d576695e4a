"""Paddle 1.8 lacks the first two, and has no gradient for the last."""

#: Tested by tests/files/test_quantised.py.
UNSAMPLED = {"quantize_linear", "dequantize_linear", "fake_dequantize_max_abs"}
SAMPLES = []
