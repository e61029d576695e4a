"""Arithmetic, activations, products and reductions."""
