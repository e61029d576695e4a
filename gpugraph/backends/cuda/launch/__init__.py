"""Binds kernels to shapes, launches and replays them, and times rival ones."""
