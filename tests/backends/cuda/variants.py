"""The kernels that the backend asks for when it is given every kind of work."""

import itertools

import numpy as np

from gpugraph.backends.base import Epilogue, Fold, Window
from gpugraph.backends.cpu.functions import FUNCTIONS
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.device import IdleDevice
from gpugraph.backends.cuda.launch.geometry import placed
from gpugraph.backends.cuda.products import problems, vendors
from gpugraph.backends.cuda.products.epilogue import Form
from gpugraph.backends.cuda.products.gemm import Recipe
from gpugraph.backends.cuda.products.problems import Access
from gpugraph.backends.formula import DTYPES, Formula, Step
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.backends.norms import Norm, RowNorm
from gpugraph.backends.precision import BFLOAT16, name_of
from gpugraph.backends.updates import Update
from gpugraph.fluid.optimizer._base import _whole
from gpugraph.fluid.regularizer import L2Decay
from gpugraph.ops.math.unary import GELUS
from gpugraph.primitives import loss_scaling, update_rules
from gpugraph.primitives.multi_tensor import _upcast_rule
from gpugraph.primitives.update_rules import centered_rmsprop

HALF, FLOAT, DOUBLE, LONG = map(np.dtype, ("float16", "float32", "float64", "int64"))
SAME = Window((3, 3), (1, 1), (1, 1), (1, 1))
HALVING = Window((3, 3), (2, 2), (1, 1), (1, 1))
ARITIES = {
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "remainder", "power"], 2),
    **dict.fromkeys(["maximum", "minimum", "leaky_relu", "swish"], 2),
    "multiply_add": 3,
    "clip": 3,
    "hard_swish": 4,
}
ON_INTEGERS = list(itertools.takewhile(lambda name: name != "exp", FUNCTIONS))
ON_FLOATS = list(itertools.takewhile(lambda name: name != "logical_and", FUNCTIONS))


class Collector(IdleDevice):
    """Notes each kernel, and runs none."""

    def __init__(self, capability=90):
        super().__init__()
        self.capability, self.kernels = capability, {}

    def launch(self, kernel, blocks, arguments):
        self.kernels[kernel] = None


def collect(work, *args, capability=90):
    device = Collector(capability)
    work(CudaBackend(device), *args)
    return list(device.kernels)


def chain(functions):
    """Each function applied to the result before it, with operand 1 for its other arguments."""
    steps = [
        Step(name, (i + 1 if i else 0, *[1] * (ARITIES.get(name, 1) - 1)))
        for i, name in enumerate(functions)
    ]
    return Formula(2, tuple(steps))


def elementwise(gpu):
    for dtype in DTYPES:
        x = gpu.empty((8, 32), dtype)
        if dtype.kind == "b":
            steps = [
                Step("logical_xor", (0, 1)),
                Step("logical_not", (2,)),
                Step("where", (3, 0, 1)),
            ]
            gpu.fused([x, x], Formula(2, tuple(steps)))
        else:
            gpu.fused([x, x], chain(ON_FLOATS if dtype == FLOAT else ON_INTEGERS))
    gpu.fused([x, x], chain(ON_FLOATS))
    x = gpu.empty((32, 32), FLOAT)
    gpu.fused([x, gpu.empty((32,), FLOAT)], chain(["add"]))
    gpu.fused([gpu.transpose(x, (1, 0)), x], Formula.single("less_equal", 2))
    gpu.fused([x, 0], chain([f"to_{dtype.name}" for dtype in reversed(DTYPES)]))
    gpu.copy(gpu.transpose(x, (1, 0)))
    gpu.fill(1, out=gpu.empty((9,), HALF))
    gpu.uniform((9,), 1, 2)


def walks(gpu, dtype):
    x, lengths = gpu.empty((2, 40, 3), dtype), gpu.empty((2, 1), LONG)
    for moves in (gpu.empty((2, 5, 3), dtype), gpu.empty((5, 3), dtype)):
        totals, alphas = gpu.path_sums(x, moves, lengths)
        gpu.path_sums_grad(x, moves, lengths, alphas, totals)
    path = gpu.best_path(x, moves, lengths)
    gpu.edit_distance(path, path, lengths, lengths)
    gpu.running(x, "sum", 1)


def reductions(gpu, dtype):
    x = gpu.empty((4, 16, 40, 40), dtype, CHANNELS_LAST)
    gpu.reduce(x, "mean", (0, 2, 3))
    gpu.reduce(x, "max", (1,))
    gpu.reduce(x, "prod", (0, 3))
    gpu.argmax(gpu.empty((2, 50000), dtype), True)
    rows, index = gpu.empty((2, 9, 8), dtype), gpu.empty((2, 9), LONG)
    gpu.argsort(rows, False)
    gpu.concat([rows] * 8, 1)
    gpu.region_argmax(gpu.empty((9, 8), dtype), gpu.empty((2, 3), LONG), 3)
    if dtype in (FLOAT, DOUBLE):
        gpu.suppress(gpu.empty((2, 9, 4), dtype), gpu.empty((2, 9), np.dtype(bool)), 0.5, 1, 0, 9)
        walks(gpu, dtype)
    shapes = (2, 2, 3, 8), (1, 5, 7, 8), (2, 2, 5), (2, 3, 7)
    for wanted, shape in enumerate(shapes):
        given = [gpu.empty(other, dtype) for other in shapes if other != shape]
        gpu.region_product(*given, gpu.empty((2, 8, 2), LONG), wanted, shape)
    gpu.gather(rows, index, "index")
    gpu.scatter_add(rows, index, 5, "index")
    if dtype in (HALF, FLOAT, DOUBLE):
        for width in (8, 3):
            ids, sums = gpu.merge_rows(gpu.empty((9,), LONG), gpu.empty((9, width), dtype), 5)
            gpu.put_rows(gpu.empty((5, width), dtype), ids, sums)


def pooling(gpu, dtype):
    x = gpu.empty((2, 8, 9, 9), dtype, CHANNELS_LAST)
    dy = gpu.max_pool(x, HALVING)
    gpu.max_pool_pick(x, x, HALVING)
    gpu.max_pool_grad(x, dy, HALVING)
    gpu.avg_pool(x, HALVING, True)
    gpu.avg_pool_grad(dy, HALVING, True, (9, 9))
    vector = gpu.empty((8,), dtype)
    gpu.fold_batch_norms([Fold(x, (1, 2, 8, 81), *[vector] * 5, 1e-5)])


def updates(gpu, dtype):
    """The longest of the optimizers' rules, with weight decay, and the norms for clipping."""
    x, state = gpu.empty((8, 32), dtype), gpu.empty((8, 32), np.promote_types(dtype, FLOAT))
    update = _upcast_rule(
        _whole(centered_rmsprop, L2Decay, False), (dtype == HALF,) * 2 + (False,) * 9, 0
    )
    gpu.update_all([[x, x, 0.1, state, state, state, *[0.5] * 5]], update)
    gpu.sums_of_squares([x])


def batch_norm(gpu, x, activation):
    norm = Norm(1, *[gpu.empty(x.shape[1:2], FLOAT)] * 4, 1e-5, activation)
    gpu.batch_norm_training(x, norm, 0.9)
    gpu.batch_norm_grad(x, x, norm, True, True)


def rows(gpu, x, soft):
    scale = gpu.empty(x.shape[1:], FLOAT)
    gpu.layer_norm(x, scale, scale, 1, 1e-5)
    gpu.layer_norm_grad(x, x, scale, 1, 1e-5, FLOAT)
    gpu.softmax_grad(gpu.softmax(x, -64.0, soft), x, soft)
    label = x if soft else gpu.empty((x.shape[0], 1), LONG)
    loss, statistics = gpu.cross_entropy(x, label, -100, "label")
    gpu.cross_entropy_grad(x, label, -100, statistics, loss)


def sum_norms(gpu, rounded, shapes=((1, 4, 64), (3, 4, 64))):
    for shape in shapes:
        results = (gpu.empty(shape[1:], dtype) for dtype in (FLOAT, rounded))
        norm = RowNorm(shape[2], None, None, 1e-5)
        gpu.norm_of_sum(gpu.empty(shape, FLOAT), Epilogue(), norm, *results)


def norms(gpu, dtype):
    batch_norm(gpu, gpu.empty((2, 16, 8, 8), dtype, CHANNELS_LAST), "relu")
    rows(gpu, gpu.empty((4, 64), dtype), False)
    sum_norms(gpu, dtype)


def unusual_norms(gpu, dtype):
    batch_norm(gpu, gpu.empty((2, 16, 8, 8), dtype), "clip")
    batch_norm(gpu, gpu.empty((9, 5), dtype), "leaky_relu")
    for length, soft in ((63, True), (8000, True), (8001, False)):
        rows(gpu, gpu.empty((4, length), dtype), soft)
    sum_norms(gpu, dtype, [(3, 4, 2048), (3, 4, 4096)])


def attention(gpu, dtype, head=64, masked=True, result=None):
    """Both tiles."""
    for batch in (1, 256):
        x = gpu.empty((batch, 2, 40, head), dtype)
        mask = gpu.empty((batch, 2, 40, 40), FLOAT) if masked else None
        gpu.attention(x, x, x, mask, 0.5, -64.0, out=gpu.empty(x.shape, result or dtype))


def convolve(gpu, dtype, channels, window, groups=1, order=CHANNELS_LAST, size=8):
    x = gpu.empty((2, channels, size, size), dtype, order)
    weight = gpu.empty((16, channels // groups, *window.size), dtype, CHANNELS_LAST)
    dy = gpu.conv2d(x, weight, window, groups, Epilogue(activation="relu"))
    gpu.conv2d_data_grad(dy, weight, window, groups, (size, size))
    gpu.conv2d_weight_grad(x, dy, window, groups)


def depthwise(gpu, dtype):
    convolve(gpu, dtype, 16, SAME, 16, size=64)
    convolve(gpu, dtype, 16, Window((5, 5), (2, 2)), 16)


def products(gpu, dtype):
    """What networks use: windows with and without a stride, pointwise, and RGB input."""
    convolve(gpu, dtype, 16, SAME)
    convolve(gpu, dtype, 16, HALVING)
    convolve(gpu, dtype, 16, Window((1, 1)))
    convolve(gpu, dtype, 3, HALVING, order=None)


def ragged_products(gpu, dtype):
    convolve(gpu, dtype, 5, SAME)
    a = gpu.empty((7, 7), dtype)
    gpu.matmul(a, a, Epilogue(activation="hard_swish", parameters=(6, 6, 3)))


def gelus(gpu, dtype):
    a = gpu.empty((64, 64), dtype)
    x = gpu.empty((2, 16, 8, 8), dtype, CHANNELS_LAST)
    for name in GELUS:
        epilogue = Epilogue(activation=name)
        gpu.matmul(a, a, epilogue)
        for channels in (1, 4, 16):
            weight = gpu.empty((16, channels, 3, 3), dtype, CHANNELS_LAST)
            gpu.conv2d(x, weight, SAME, 16 // channels, epilogue)


def between_products(gpu, dtype):
    """What a model compiled in 16 bits runs beside its products."""
    wide = gpu.empty((2, 16, 64, 64), FLOAT, CHANNELS_LAST)
    x = gpu.fused([wide], Formula.single(f"to_{name_of(dtype)}", 1))
    gpu.fused([x, 0], chain(["to_float32", "relu", f"to_{name_of(dtype)}"]))
    if dtype == HALF:
        with gpu.complaints.of_overflow("an input"):
            gpu.fused([wide], Formula.single("to_float16", 1), out=x)
    gpu.max_pool(x, HALVING)
    gpu.avg_pool(x, HALVING, True)
    gpu.avg_pool(x, Window((64, 64)), True)
    epilogue = Epilogue(gpu.empty((16,), FLOAT), None, "clip", (0, 6))
    for window in (SAME, HALVING, Window((5, 5)), Window((7, 7), (2, 2))):
        gpu.conv2d(x, gpu.empty((16, 1, *window.size), dtype, (1, 2, 3, 0)), window, 16, epilogue)


def watch(gpu, x, out):
    """For overflows in `out`, as if a library had made it from the square matrix `x`."""
    where, (complaint, what) = placed(x), gpu.complaints.thread.overflow
    product, form = problems.matmul(where, where, where), Form.plain(HALF)
    job = vendors.Job("Matmul", product, where, where, where, None, (), form, True, True, (), False)
    gpu.run(vendors.watching(gpu, job), [out, x, x, x, x, complaint], [what])


def after_a_library(gpu, dtype):
    watch(gpu, *[gpu.empty((8, 8), HALF)] * 2)


def in_bfloat16(gpu):
    """What training in bfloat16 runs beside its products and norms."""
    x = gpu.empty((2, 16, 9, 9), BFLOAT16, CHANNELS_LAST)
    gpu.fused([x, 0.5], chain(["multiply_add", "relu", "tanh", "erf", "swish"]))
    gpu.fill(1, out=x)
    gpu.reduce(x, "sum", (0, 2, 3))
    gpu.reduce(x, "mean", (2, 3))
    dy = gpu.max_pool(x, HALVING)
    gpu.max_pool_grad(x, dy, HALVING)
    gpu.avg_pool_grad(dy, HALVING, True, (9, 9))
    rows, index = gpu.empty((2, 9, 8), BFLOAT16), gpu.empty((2, 9), LONG)
    gpu.scatter_add(gpu.gather(rows, index, "index"), index, 5, "index")
    depthwise(gpu, BFLOAT16)


def scaled_steps(gpu):
    x, number = gpu.empty((8, 32), FLOAT), gpu.empty((), FLOAT)
    adam = loss_scaling.skipping(update_rules.corrected(update_rules.adam, 2, 2))
    for rule, job in (
        (adam, [x, x, 0.1, x, x, number, number, *[0.5] * 5, number]),
        (update_rules.adam_corrections, [*[number] * 3, *[0.5] * 4]),
        (loss_scaling.rescale, [*[number] * 4, *[0.5] * 4]),
    ):
        gpu.update_all([job], Update(rule, len(job)))


#: Each kind of product, and whether its operands are contiguous along the depth.
KINDS = [
    ("Forward", True, True),
    ("Matmul", True, True),
    ("DataGrad", True, False),
    ("Matmul", True, False),
    ("StridedDataGrad", True, False),
    ("Matmul", False, False),
    ("WeightGrad", False, False),
    ("Matmul", False, True),
]


def recipes(dtype, copied, tile, turn=0):
    """Each kind on one tensor-core tile. The epilogues, which come after the sums, take turns."""
    forms = [
        (Form(FLOAT, dtype, dtype, "relu"), 16 // dtype.itemsize),
        (Form.plain(FLOAT), 4),
        (Form(FLOAT, FLOAT, dtype, "clip", 2), 16 // dtype.itemsize),
        (Form.plain(dtype), 1),
        (Form(FLOAT, dtype, dtype, "hard_swish", 3), 16 // dtype.itemsize),
    ]
    for i, (kind, *along_k) in enumerate(KINDS, turn):
        form, out_width = forms[i % len(forms)]
        if kind.endswith("Grad"):
            form = Form.plain(form.result)
        a, b = (Access(each, copied // dtype.itemsize) for each in along_k)
        yield Recipe(kind, dtype, tile, a, b, out_width, form)
