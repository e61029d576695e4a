"""Weight files: checkpoints, tensor streams, pickles, safetensors and `.npz`."""
