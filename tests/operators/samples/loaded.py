"""Operators that only a loaded program has."""

#: Tested by tests/files/test_control_flow.py, and the last by test_v2_models.py there.
UNSAMPLED = {"if", "loop", "select_input", "im2sequence", "lstm", "gru", "create_array"}
UNSAMPLED |= {"array_write", "array_read", "array_length", "array_slice", "array_to_tensor"}
UNSAMPLED |= {"sequence_softmax"}
SAMPLES = []
