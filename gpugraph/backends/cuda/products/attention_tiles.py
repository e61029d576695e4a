"""Choosing a variant of attention.cu, and launching it or the formula in its place."""

from __future__ import annotations

from typing import NamedTuple

from gpugraph.backends.base import Array, Backend
from gpugraph.backends.cuda.launch.geometry import (
    FLOAT32,
    INT32,
    aligned,
    ceil_div,
    index_type,
    placed,
    power_of_two,
    steps,
)
from gpugraph.backends.cuda.launch.kernel import Kernel, Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.launch.signature import Fixed
from gpugraph.backends.cuda.products.tensor_tiling import FIRST_CAPABILITY, Card
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import DType, Layout, Shape
from gpugraph.backends.precision import HALVES, name_of

_WARPS, _WARP_ROWS = 4, 16
#: The bytes in which the warps compare their largest scores, and vote.
_NOTES = 384
#: attention.cu says why.
HIGHEST_FLOOR = -40.0
#: So many keys take a block longer than the launches that it saves.
_MANY_KEYS = 2048


class Operands(NamedTuple):
    q: Array
    k: Array
    v: Array
    mask: Array | None
    out: Array


class Problem(NamedTuple):
    """The layouts of the operands. The rows of all but the mask are contiguous."""

    q: Layout
    k: Layout
    v: Layout
    mask: Layout | None
    out: Layout

    @staticmethod
    def of(operands: Operands) -> Problem:
        return Problem._make(None if x is None else placed(x) for x in operands)


class Recipe(NamedTuple):
    """All that is compiled into one variant. attention.cu explains the fields."""

    dtype: DType
    mask: DType | None
    result: DType
    head: int
    key_warps: int
    packed: bool
    #: Whether the card has tensor cores and asynchronous copies.
    recent: bool

    def __str__(self) -> str:
        mask = "no mask" if self.mask is None else f"{name_of(self.mask)} mask"
        types = map(name_of, (self.dtype, self.result))
        copies = ("packs" if self.packed else "elements") + " from sm_80" * self.recent
        return ", ".join([self.tile, f"heads of {self.head}", mask, copies, *types])

    @property
    def on_tensor_cores(self) -> bool:
        return self.recent and self.dtype in HALVES

    @property
    def rows(self) -> int:
        return _WARPS // self.key_warps * _WARP_ROWS

    @property
    def keys(self) -> int:
        """Of one step. Long heads leave fewer registers for the scores."""
        if self.key_warps > 1:
            return 128 if self.on_tensor_cores else 64
        return 64 if self.on_tensor_cores and self.head <= 64 else 32

    @property
    def tile(self) -> str:
        return f"{self.rows} rows by {self.keys} keys"

    def kernel(self) -> Kernel:
        tensor = self.on_tensor_cores
        stored = self.dtype if tensor else FLOAT32
        tiles = (self.rows + 2 * self.keys) * power_of_two(self.head) * stored.itemsize
        relay = 128 if tensor else 4 * self.rows * self.keys  # an empty struct takes room too
        board = _WARPS * _WARP_ROWS * (power_of_two(self.head) + 1) * 4
        return kernel(
            "attention",
            32 * _WARPS,
            ENGINE='"tensor_attention.cuh"' if tensor else '"mad_attention.cuh"',
            Index=INT32,
            Value=self.dtype,
            Mask=FLOAT32 if self.mask is None else self.mask,
            Result=self.result,
            Stored=stored,
            HEAD=self.head,
            KEY_WARPS=self.key_warps,
            WARP_KEYS=self.keys // self.key_warps,
            MASKED=self.mask is not None,
            PACKED=self.packed,
            ASYNC=self.packed and self.recent,
            SHARED_BYTES=max(tiles + relay, board) + _NOTES,
        )


class Plan(NamedTuple):
    recipe: Recipe
    launch: Launch


def _blocks(scores: Shape, rows: int) -> int:
    return scores[0] * scores[1] * ceil_div(scores[2], rows)


def fits(card: Card, scores: Shape, head: int, dtype: DType) -> bool:
    """Longer heads would outgrow the registers, or the shared memory of an older card."""
    longest = 128 if card.capability >= FIRST_CAPABILITY else 64
    return dtype in (FLOAT32, *HALVES) and head <= longest and max(scores) < 2**30


def pays(card: Card, scores: Shape) -> bool:
    """Not for a few queries over very many keys, which separate products spread over the card."""
    return scores[3] <= _MANY_KEYS or 2 * _blocks(scores, _WARP_ROWS) >= card.processors


def bind(recipe: Recipe, problem: Problem) -> Plan:
    q, k, v, mask, out = problem
    fixed: dict[str, Fixed] = {
        "rows": q.shape[2],
        "keys": k.shape[2],
        "depth": q.shape[3],
        "width": v.shape[3],
        "row_tiles": ceil_div(q.shape[2], recipe.rows),
        "heads": q.shape[1],
        "mask_strides": (0, 0) if mask is None else steps(mask)[2:],
        "mask_heads": (0, 0) if mask is None else steps(mask)[:2],
    }
    for name, x in {"q": q, "k": k, "v": v, "out": out}.items():
        fixed[f"{name}_heads"], fixed[f"{name}_stride"] = steps(x)[:2], steps(x)[2]
    return Plan(recipe, Launch(recipe.kernel(), _blocks(q.shape, recipe.rows), fixed))


def is_packed(x: Layout) -> bool:
    pack = 16 // x.dtype.itemsize
    return aligned(x, pack, (x.shape[3], *steps(x)[:3]))


def plans(card: Card, problem: Problem) -> list[Plan]:
    """The likelier to be fastest comes first."""
    q, k, v, mask, out = problem
    head = max(q.shape[3], v.shape[3])
    if not fits(card, (*q.shape[:3], k.shape[2]), head, q.dtype):
        return []
    # The kernel counts within a head in 32 bits.
    spans = (
        abs((n - 1) * s)
        for x in problem
        if x
        for n, s in zip(x.shape[2:], steps(x)[2:], strict=True)
    )
    if index_type(2 * max(spans)) != INT32:
        return []
    tall = Recipe(
        q.dtype,
        None if mask is None else mask.dtype,
        out.dtype,
        ceil_div(head, 32) * 32,
        1,
        all(map(is_packed, (q, k, v, out))),
        card.capability >= FIRST_CAPABILITY,
    )
    recipes = [tall, tall._replace(key_warps=_WARPS)]
    # Short tiles read the keys four times as often, but leave no processor and no warp idle.
    idle = 2 * _blocks(q.shape, tall.rows) <= card.processors or q.shape[2] <= _WARP_ROWS
    return [bind(recipe, problem) for recipe in recipes[:: -1 if idle else 1]]


def run(gpu: Launcher, plan: Plan | None, operands: Operands, scale: float, floor: float) -> Array:
    """Without a plan, the formula runs in float32."""
    out = operands.out
    if plan is not None:
        complaint, what = gpu.complaints.thread.overflow
        gpu.run(plan.launch, [*operands, complaint], (what, scale, floor))
        return out
    q, k, v, mask = (
        x if x is None or x.dtype == FLOAT32 else gpu.fused([x], Formula.single("to_float32", 1))
        for x in operands[:4]
    )
    result = Backend.attention(gpu, q, k, v, mask, scale, floor)
    return gpu.fused([result], Formula.single(f"to_{name_of(out.dtype)}", 1), out=out)
