"""Operators that pad, resize and sample images."""
