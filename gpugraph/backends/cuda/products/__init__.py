"""Matmul and convolution: their tiles, their epilogues and the choice among them."""
