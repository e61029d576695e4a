"""The launches of every family of kernels but the products. Their text is in `cuda/`."""
