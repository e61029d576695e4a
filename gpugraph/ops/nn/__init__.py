"""The operators of layers: convolution, pooling, norms, softmax and dropout. Also metrics."""
