"""`paddle.v2.data_type`: what an input holds. A merged model keeps only its size."""

from __future__ import annotations

from dataclasses import dataclass

__all__ = [
    "DataType",
    "InputType",
    "SequenceType",
    "dense_array",
    "dense_vector",
    "dense_vector_sequence",
    "integer_value",
    "integer_value_sequence",
    "sparse_binary_vector",
    "sparse_binary_vector_sequence",
    "sparse_float_vector",
    "sparse_float_vector_sequence",
]


class DataType:
    Dense, SparseNonValue, SparseValue, Index = range(4)


class SequenceType:
    NO_SEQUENCE, SEQUENCE, SUB_SEQUENCE = range(3)


@dataclass(frozen=True)
class InputType:
    dim: int
    seq_type: int
    type: int


def dense_vector(dim: int, seq_type: int = SequenceType.NO_SEQUENCE) -> InputType:
    """`dim` floats."""
    return InputType(dim, seq_type, DataType.Dense)


def dense_vector_sequence(dim: int) -> InputType:
    """A sequence of `dense_vector`."""
    return dense_vector(dim, SequenceType.SEQUENCE)


def sparse_binary_vector(dim: int, seq_type: int = SequenceType.NO_SEQUENCE) -> InputType:
    """`dim` zeros and ones."""
    return InputType(dim, seq_type, DataType.SparseNonValue)


def sparse_binary_vector_sequence(dim: int) -> InputType:
    """A sequence of `sparse_binary_vector`."""
    return sparse_binary_vector(dim, SequenceType.SEQUENCE)


def sparse_float_vector(dim: int, seq_type: int = SequenceType.NO_SEQUENCE) -> InputType:
    """`dim` floats, most of them zero."""
    return InputType(dim, seq_type, DataType.SparseValue)


def sparse_float_vector_sequence(dim: int) -> InputType:
    """A sequence of `sparse_float_vector`."""
    return sparse_float_vector(dim, SequenceType.SEQUENCE)


def integer_value(value_range: int, seq_type: int = SequenceType.NO_SEQUENCE) -> InputType:
    """One integer below `value_range`."""
    return InputType(value_range, seq_type, DataType.Index)


def integer_value_sequence(value_range: int) -> InputType:
    """A sequence of `integer_value`."""
    return integer_value(value_range, SequenceType.SEQUENCE)


dense_array = dense_vector
