"""Operators that only a program has."""

#: Tested by tests/files/test_control_flow.py, and the last by test_v2_models.py there.
UNSAMPLED = {"if", "loop", "select_input", "im2sequence", "lstm", "gru", "create_array"}
UNSAMPLED |= {"array_write", "array_read", "array_length", "array_slice", "array_to_tensor"}
UNSAMPLED |= {"sequence_softmax"}
#: Tested by the scenarios of `lod_sequences`, since they take a LoD.
UNSAMPLED |= {"beam_search", "beam_search_decode", "lstmp", "sequence_concat", "sequence_conv"}
UNSAMPLED |= {"sequence_enumerate", "sequence_erase", "sequence_expand_as", "sequence_pad"}
UNSAMPLED |= {"sequence_pool", "sequence_reshape", "sequence_reverse", "sequence_scatter"}
UNSAMPLED |= {"filter_by_instag", "sequence_slice", "sequence_unpad"}
#: Tested by the scenarios of `static_control_flow` and `static_recurrence`.
UNSAMPLED |= {"array_sum", "lod_rank_table", "max_sequence_len", "shrink_rnn_memory"}
UNSAMPLED |= {"lod_tensor_to_array", "array_to_lod_tensor", "reorder_lod_tensor_by_rank"}
UNSAMPLED |= {"split_lod_tensor", "merge_lod_tensor"}
#: Paddle 1.8 lacks these. Tested by test_later_operators.py.
UNSAMPLED |= {"inverse", "solve", "determinant", "slogdeterminant", "cholesky", "viterbi_decode"}
UNSAMPLED |= {"cumprod", "cummax", "cummin", "logcumsumexp", "searchsorted"}
SAMPLES = []
