"""Turns finished operators of Paddle 1.8 into those of Paddle 2, where the two differ."""

from __future__ import annotations

from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.builder import Builder
from gpugraph.formats.paddle.exporters.operators import finished
from gpugraph.formats.paddle.exporters.rewrites import END
from gpugraph.formats.paddle.exporters.tensors import renamed
from gpugraph.formats.paddle.program_desc import Floats, Longs
from gpugraph.graph.program import Op
from gpugraph.ops.declare import OPERATORS

#: Defaults that `paddle.jit.load` does not fill in.
_DEFAULTS: dict[str, dict[str, object]] = {
    "cast": {"use_mkldnn": False},
    "conv2d_transpose": {"output_padding": []},
    "conv3d_transpose": {"output_padding": []},
    "temporal_shift": {"data_format": "NCHW"},
    "affine_grid": {"align_corners": True},
    "pixel_shuffle": {"data_format": "NCHW"},
}


def _reshaping(b: Builder, type: str, x: str, out: str, **attrs: list[int]) -> Op:
    return finished(b, Op(type, {"X": [x]}, {"Out": [out]}, attrs))


def _pad(b: Builder, op: Op) -> list[Op]:
    """As a volume of depth 1."""
    (x,), (out,), last = op.input("X"), op.output("Out"), op.attrs["data_format"] == "NHWC"
    axis = 1 if last else 2
    top, bottom, left, right = [0] * 4 if op.input("Paddings") else op.attrs["paddings"]
    volume, padded = (
        b.fresh("tmp", (*b.shape(name)[:axis], 1, *b.shape(name)[axis:]), b.dtype(x))
        for name in (x, out)
    )
    attrs = {
        "paddings": [left, right, top, bottom, 0, 0],
        "mode": op.attrs["mode"].replace("edge", "replicate"),
        "value": op.attrs["pad_value"],
        "data_format": "NDHWC" if last else "NCDHW",
    }
    inputs, before = {"X": [volume]}, []
    if given := op.input("Paddings"):
        rows, columns, none, sides = (b.fresh("tmp", (n,), VarType.INT32) for n in (2, 2, 2, 6))
        steps = [
            Op("split", {"X": given}, {"Out": [rows, columns]}, {"num": 2}),
            Op("fill_constant", {}, {"Out": [none]}, {"shape": [2], "dtype": int(VarType.INT32)}),
            Op("concat", {"X": [columns, rows, none]}, {"Out": [sides]}),
        ]
        before = [finished(b, replace(step, attrs=step.all_attrs())) for step in steps]
        inputs["Paddings"] = [sides]
    return [
        *before,
        _reshaping(b, "unsqueeze2", x, volume, axes=[axis]),
        Op("pad3d", inputs, {"Out": [padded]}, attrs),
        _reshaping(b, "squeeze2", padded, out, axes=[axis]),
    ]


def _recurrent(b: Builder, op: Op) -> Op:
    unused = {
        slot: [b.fresh("unused", (-1,), VarType.UINT8)] for slot in ("DropoutState", "Reserve")
    }
    features = b.shape(op.input("WeightList")[0])[-1]
    attrs = {"input_size": features, "dropout_prob": 0.0, "is_test": True, "seed": 0}
    # `paddle.jit.load` looks up the unused slot.
    inputs = {"SequenceLength": [], **op.inputs}
    return Op(op.type, inputs, {**op.outputs, **unused}, {**op.attrs, **attrs})


def _resize(op: Op) -> Op:
    volume = op.type == "trilinear_interp"
    sized = op.input("OutSize") or op.input("SizeTensor") or op.attrs["scale"] <= 0
    scale = Floats([] if sized else [op.attrs["scale"]] * (3 if volume else 2))
    inputs = {slot: names for slot, names in op.inputs.items() if slot != "Scale"}
    type = f"{op.attrs['interp_method']}_interp_v2"
    return Op(
        type,
        inputs,
        op.outputs,
        {**op.attrs, "scale": scale, "out_d": op.attrs["out_d"] if volume else -1},
    )


def _with_an_axis(b: Builder, op: Op) -> list[Op]:
    outputs, after = dict(op.outputs), []
    for slot, (name, *_) in op.outputs.items():
        if b.shape(name) == (1,):
            outputs[slot] = [scalar := b.fresh("tmp", (), b.dtype(name))]
            after.append(_reshaping(b, "reshape2", scalar, name, shape=[1]))
    return [replace(op, outputs=outputs), *after]


def modernised(b: Builder, op: Op) -> list[Op]:
    op = renamed(b, op)
    if op.type == "pad2d":
        return _pad(b, op)
    if op.type == "rnn":
        return [_recurrent(b, op)]
    if op.type.endswith("_interp"):
        return [_resize(op)]
    if op.type in ("expand", "layer_norm"):
        # `paddle.jit.load` looks up their unused slots.
        unused: dict[str, list[str]] = {slot.name: [] for slot in OPERATORS[op.type].inputs}
        return [replace(op, inputs={**unused, **op.inputs})]
    if op.type in _DEFAULTS:
        return [replace(op, attrs={**op.attrs, **_DEFAULTS[op.type]})]
    if op.type in ("uniform_random", "gaussian_random", "randint") and op.input("ShapeTensor"):
        return [replace(op, attrs={**op.attrs, "shape": Longs([])})]  # or else that would count
    if op.type == "multiclass_nms2":
        counts = {"NmsRoisNum": [b.fresh("unused", (-1,), VarType.INT32)]}
        return [replace(op, type="multiclass_nms3", outputs={**op.outputs, **counts})]
    if op.type == "strided_slice" and (op.attrs["ends"], op.attrs["strides"]) == ([-END], [-1]):
        # Paddle 2 and 3 share no way to say "up to the start".
        return [Op("flip", {"X": op.input("Input")}, op.outputs, {"axis": op.attrs["axes"]})]
    if op.type == "reduce_sum" and b.dtype(op.input("X")[0]) == VarType.INT32:
        op = replace(op, attrs={**op.attrs, "out_dtype": int(VarType.INT32)})
    if OPERATORS[op.type].paddle_scalar and not op.attrs.get("keep_dim"):
        return _with_an_axis(b, op)
    return [op]
