"""A plan's layer norms, which do the work of the launches before and after them: sum_norm.cu."""

from __future__ import annotations

from typing import Any

from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue
from gpugraph.backends.cuda.checks import norm_cases
from gpugraph.backends.cuda.launch.geometry import FLOAT32, index_type
from gpugraph.backends.cuda.launch.kernel import THREADS, Launch, kernel
from gpugraph.backends.cuda.ops.norms import CudaNorms, is_long, team_for
from gpugraph.backends.cuda.products import matmul
from gpugraph.backends.layout import DType
from gpugraph.backends.norms import RowNorm

_WIDTH = 4
#: A split product has few rows, and small blocks spread them over more multiprocessors.
_FEWEST_THREADS = 64


def _plan(splits: int, rows: int, length: int, rounded: DType) -> Launch:
    team = team_for(length, _WIDTH, THREADS)
    chosen = kernel(
        "sum_norm",
        max(team, _FEWEST_THREADS) if splits > 1 else THREADS,
        Index=index_type(splits * rows * length),
        Value=FLOAT32,
        WIDTH=_WIDTH,
        LONG=False,
        SPLIT=splits > 1,
        Rounded=rounded,
    )
    fixed = {"splits": splits, "rows": rows, "length": length}
    return chosen.over(rows * team, team_bits=team.bit_length() - 1, **fixed)


class CudaSumNorms(CudaNorms):
    def offers_joined_norm(self, length: int, rounded: DType) -> bool:
        suits = length % _WIDTH == 0 and not is_long(length)
        return suits and norm_cases.sum_norm.passes(self, rounded, "short rows")

    def norm_of_sum(
        self, parts: Array, added: Epilogue, norm: RowNorm, y: Array | None, copy: Array | None
    ) -> None:
        """The first axis of `parts` counts the terms. Of `added`, only the addends are used."""
        splits, rounded = parts.shape[0], FLOAT32 if copy is None else copy.dtype
        rows = parts.size // (splits * norm.length)
        given = parts, added.bias, added.residual, norm.scale, norm.shift
        complaint, what = self.complaints.thread.overflow
        launch = self.planned(_plan, splits, rows, norm.length, rounded)
        self.run(launch, [*map(self._given, given), y, copy, complaint], [what, norm.epsilon])

    def layer_norm_with_copy(self, x: Array, norm: RowNorm, *, out: Any) -> Any:
        self.norm_of_sum(self.reshape(x, (1, *x.shape)), NO_EPILOGUE, norm, *out)
        return out

    def matmul_layer_norm(
        self, a: Array, b: Array, epilogue: Epilogue, norm: RowNorm, *, out: Any
    ) -> Any:
        self.norm_of_sum(matmul.in_parts(self, a, b), epilogue, norm, *out)
        return out
