"""Operators on sequences, padded or with a LoD, and recurrent cells."""
