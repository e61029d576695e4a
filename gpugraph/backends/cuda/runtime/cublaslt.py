"""Products of matrices in cuBLASLt, through the bindings of `nvmath-python`.

cuBLASLt reads by columns, so it is asked for the transpose of each result: B'A'.
"""

from __future__ import annotations

import hashlib
import importlib
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpugraph.backends.cuda.runtime.library import (
    ALIGNMENT,
    MOST_WORKSPACE,
    Addresses,
    Method,
    Task,
)
from gpugraph.backends.layout import Layout
from gpugraph.backends.precision import name_of

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
_IN_FLOAT32, _IN_FLOAT64, _IN_TF32 = 68, 70, 77  # cublasComputeType_t
_MOST_ALGORITHMS = 8


class _Matrices(NamedTuple):
    """The transposes of a batch, by columns. With `turned`, these must be transposed to be so."""

    turned: bool
    rows: int
    columns: int
    leading: int
    between: int


def _by_columns(x: Layout) -> _Matrices | None:
    (batches, rows, columns), size = x.shape, x.dtype.itemsize
    between, down, across = (stride // size for stride in x.strides)
    if batches == 1:
        between = 0
    for turned, inner, outer, step, leading in (
        (False, columns, rows, across, down),
        (True, rows, columns, down, across),
    ):
        if between >= 0 and (step == 1 or inner == 1) and (leading >= inner or outer == 1):
            return _Matrices(turned, inner, outer, leading if outer > 1 else inner, between)
    return None


def _set(setter: Callable[..., None], types: Callable[..., Any], of: int, *pair: int) -> None:
    attribute, value = pair
    held = np.array([value], types(attribute))
    setter(of, attribute, held.ctypes.data, held.nbytes)


class _Product:
    """The descriptors of one task, which its methods share."""

    def __init__(self, api: Any, handle: int, task: Task, matrices: list[_Matrices]) -> None:
        self._api, self._handle, self._turn = api, handle, threading.Lock()
        double = task.a.dtype == np.float64
        self._scales = np.array([1, task.residual is not None], "f8" if double else "f4")
        compute = _IN_FLOAT64 if double else _IN_TF32 if task.tf32 else _IN_FLOAT32
        self._operation = api.matmul_desc_create(compute, _TYPES[self._scales.dtype.name])
        weakref.finalize(self, api.matmul_desc_destroy, self._operation).atexit = False
        self._describe("TRANSA", matrices[0].turned)
        self._describe("TRANSB", matrices[1].turned)
        parts = ["RELU"] * (task.activation == "relu") + ["BIAS"] * (task.bias is not None)
        self._describe("EPILOGUE", api.Epilogue["_".join(parts) or "DEFAULT"])
        if task.bias is not None:
            self._describe("BIAS_POINTER", ALIGNMENT)  # all that the heuristics read of it
        operands = task.b, task.a, task.out
        self._layouts = [self._layout(*pair) for pair in zip(operands, matrices, strict=True)]

    def _describe(self, attribute: str, value: int) -> None:
        api = self._api
        access = api.matmul_desc_set_attribute, api.get_matmul_desc_attribute_dtype
        _set(*access, self._operation, api.MatmulDescAttribute[attribute], value)

    def _layout(self, x: Layout, matrices: _Matrices) -> int:
        api, names = self._api, self._api.MatrixLayoutAttribute
        made: int = api.matrix_layout_create(_TYPES[name_of(x.dtype)], *matrices[1:4])
        weakref.finalize(self, api.matrix_layout_destroy, made).atexit = False
        access = api.matrix_layout_set_attribute, api.get_matrix_layout_attribute_dtype
        _set(*access, made, names.BATCH_COUNT, x.shape[0])
        _set(*access, made, names.STRIDED_BATCH_OFFSET, matrices.between)
        return made

    def algorithms(self) -> list[Any]:
        api, (first, second, result) = self._api, self._layouts
        wishes = {
            "MAX_WORKSPACE_BYTES": MOST_WORKSPACE,
            # The other ways to add the parts of a split sum round each part to the result's type.
            "REDUCTION_SCHEME_MASK": api.ReductionScheme.COMPUTE_TYPE,
            **{f"MIN_ALIGNMENT_{matrix}_BYTES": ALIGNMENT for matrix in "ABCD"},
        }
        access = api.matmul_preference_set_attribute, api.get_matmul_preference_attribute_dtype
        found, count = api.MatmulHeuristicResult(_MOST_ALGORITHMS), np.zeros(1, np.int32)
        preference = api.matmul_preference_create()
        try:
            for name, value in wishes.items():
                _set(*access, preference, api.MatmulPreferenceAttribute[name], value)
            api.matmul_algo_get_heuristic(
                *(self._handle, self._operation, first, second, result, result, preference),
                *(_MOST_ALGORITHMS, found.ptr, count.ctypes.data),
            )
        except api.cuBLASLtError:  # as it says that it has none
            return []
        finally:
            api.matmul_preference_destroy(preference)
        return [found[i] for i in range(count[0]) if found[i].state == 0]

    def _fact(self, algorithm: Any, getter: Any, types: Any, attribute: int) -> int:
        value, written = np.zeros(1, types(attribute)), np.zeros(1, np.uintp)
        getter(algorithm.ptr, attribute, value.ctypes.data, value.nbytes, written.ctypes.data)
        return int(value[0])

    def name(self, algorithm: Any) -> str:
        api = self._api
        access = api.matmul_algo_config_get_attribute, api.get_matmul_algo_config_attribute_dtype
        settings = [self._fact(algorithm, *access, x) for x in api.MatmulAlgoConfigAttribute]
        return f"algorithm {settings[0]} {hashlib.sha256(str(settings).encode()).hexdigest()[:8]}"

    def takes_residual(self, algorithm: Any) -> bool:
        """Whether the residual may lie elsewhere than the result."""
        api = self._api
        access = api.matmul_algo_cap_get_attribute, api.get_matmul_algo_cap_attribute_dtype
        attribute = api.MatmulAlgoCapAttribute.OUT_OF_PLACE_RESULT_SUPPORT
        return bool(self._fact(algorithm, *access, attribute))

    def enqueue(self, algorithm: Any, stream: Any, at: Addresses) -> None:
        first, second, result = self._layouts
        alpha = self._scales.ctypes.data
        with self._turn:
            if at.bias:
                self._describe("BIAS_POINTER", at.bias)
            self._api.matmul(
                *(self._handle, self._operation, alpha, at.b, first, at.a, second),
                *(alpha + self._scales.itemsize, at.residual or at.out, result, at.out, result),
                *(algorithm.ptr, at.workspace, int(algorithm.workspace_size), stream.ptr),
            )


class CublasLt:
    def __init__(self, api: Any) -> None:
        self._api, self._handle = api, api.create()
        self.version = str(api.get_version())

    def offers(self, task: Task, stream: Any) -> dict[str, Callable[[], Method]]:
        addends = [dtype for dtype in (task.bias, task.residual) if dtype is not None]
        known = task.activation in (None, "relu") and all(x == task.out.dtype for x in addends)
        if task.kind != "Matmul" or not known:
            return {}
        matrices = [found for x in (task.b, task.a, task.out) if (found := _by_columns(x))]
        if len(matrices) < 3:
            return {}
        product = _Product(self._api, self._handle, task, matrices)
        return {
            product.name(x): partial(Method, int(x.workspace_size), partial(product.enqueue, x))
            for x in product.algorithms()
            if task.residual is None or product.takes_residual(x)
        }


def open_library() -> CublasLt:
    return CublasLt(importlib.import_module("nvmath.bindings.cublasLt"))
