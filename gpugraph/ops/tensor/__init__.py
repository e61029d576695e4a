"""Operators that make, reshape and index tensors."""
