"""Writes a Program as an ONNX model. Only `gpugraph.export_onnx` imports it."""
