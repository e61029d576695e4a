"""Paddle's saved programs: their files, and the translation of their operators both ways."""
