"""Runs the text of `cuda/` on the CPU, to check GPU code where there is no GPU."""
