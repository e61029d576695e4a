"""Places, tensors, the tape and the per-thread modes. Nothing here knows an operator."""
