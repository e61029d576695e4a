"""The device and NVIDIA's libraries: memory, streams, compilation and exchanges."""
