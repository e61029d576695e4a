"""Every operator at a realistic size, for gpugraph and, in Python 3.7, for Paddle 1.8.5.

The first sample of each operator is enlarged by one rule. `SIZED` has those for which the rule
gives nothing that a user would run, and the operators that have no sample.
"""

from bench.operator_cases.dense import DENSE, LAYERS, LOSSES, RANDOM
from bench.operator_cases.sizing import SAMPLES, enlarged, fixed
from bench.operator_cases.structured import DETECTION, SEQUENCES
from tests.operators.samples.record import Sample, function

#: Samples that only try a corner, or several operators that have cases of their own.
LEFT_OUT = """operators comparison sums index constants shape, sizes linspace, no increment Pool2D
    Dropout PRelu InstanceNorm GroupNorm SpectralNorm BilinearTensorProduct image_resize_short
    multiclass_nms2 has_inf,""".split()  # noqa: SIM905
SIZED = [
    *DENSE,
    *LAYERS,
    *LOSSES,
    *RANDOM,
    *DETECTION,
    *SEQUENCES,
    *(function(name, fixed(256, 1280)) for name in ("has_inf", "has_nan", "isfinite")),
    Sample("allclose", lambda F, x: F.layers.allclose(x, x), fixed(256, 1280)),
    enlarged(SAMPLES["where"]),
]


def _cases():
    sized = {sample.name: sample for sample in SIZED}
    # An operator's cases replace its sample, except for these, whose cases are further uses.
    extra = {"elementwise_add", "elementwise_mul", "elementwise_mod", "pow", "cast", "softmax"}
    extra |= {"reduce_sum", "reduce_mean", "reduce_max", "pad2d"}
    seen = ({name.split()[0] for name in sized} - extra) | set(LEFT_OUT)
    for name in sorted(SAMPLES, key=lambda name: " " in name):
        if name.split()[0] not in seen:
            seen.add(name.split()[0])
            sized[name] = enlarged(SAMPLES[name])
    return sized


CASES = _cases()
