"""What Paddle converts, and what it refuses."""

import numpy as np


def _raises(call):
    try:
        call()
    except Exception:
        return True
    return False


def uint16(paddle):
    fluid, image = paddle.fluid, np.array([0, 1000, 2048, 40000], "uint16")
    holder = fluid.LoDTensor()
    holder.set(image, fluid.CPUPlace())
    loader = fluid.io.DataLoader.from_generator(capacity=2)
    loader.set_batch_generator(lambda: iter([[image]]))
    targets = [fluid.dygraph.to_variable(np.zeros(4, kind)) for kind in ("float16", "float32")]
    return {
        "to_variable": fluid.dygraph.to_variable(image),
        "copied": fluid.dygraph.to_variable(image, zero_copy=False),
        "holder": np.array(holder),
        "loaded": np.stack([fields[0].numpy() for fields in loader]),
        "set_value raises": [_raises(lambda x=x: x.set_value(image)) for x in targets],
    }


def truth(paddle):
    tensors = [paddle.fluid.dygraph.to_variable(np.float32(x)) for x in ([-1], [0], [2], [1, 1])]
    return {"one": [bool(x) for x in tensors[:3]], "two raise": _raises(lambda: bool(tensors[3]))}


def division_by_zero(paddle):
    def quotient(dtype):
        x, y = (paddle.fluid.dygraph.to_variable(np.array(v, dtype)) for v in ([6, 6], [0, 2]))
        return (x / y).numpy()

    raises = [_raises(lambda dtype=dtype: quotient(dtype)) for dtype in ("int32", "int64")]
    return {"floats": quotient("float32"), "integers raise": raises}
