"""When a tensor shares memory with the outside, and when it copies."""

import copy
import pickle

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid.dygraph import Linear
from tests.support import assert_close, normal, variable


class DLPack:
    """Hides everything about an array but the DLPack protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class CudaArray:
    def __init__(self, tensor):
        self.tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__


def shares(array, tensor):
    before = tensor.numpy()
    array += 1
    return not np.array_equal(tensor.numpy(), before)


@pytest.mark.parametrize("wrap", [np.asarray, DLPack])
def test_host_memory_is_shared_on_the_cpu_only(place, wrap):
    array, on_cpu = normal(2, 3), place is gg.CPUPlace()
    assert shares(array, gg.to_variable(wrap(array))) == on_cpu
    assert not shares(array, gg.to_variable(wrap(array), zero_copy=False))
    if on_cpu:
        assert shares(array, gg.to_variable(wrap(array), zero_copy=True))
    else:
        with pytest.raises(AssertionError, match="zero_copy"):
            gg.to_variable(wrap(array), zero_copy=True)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize(
    "awkward",
    [lambda a: a[:, ::2], lambda a: a[::-1], np.transpose, read_only, lambda a: a.astype(">f4")],
    ids=["gaps", "reversed", "transposed", "read-only", "byte-swapped"],
)
def test_awkward_arrays_are_copied_by_value(place, awkward):
    base = normal(3, 4)
    array = awkward(base)
    tensor = gg.to_variable(array)
    np.testing.assert_array_equal((tensor * 1).numpy(), array)
    assert not shares(base, tensor)
    with pytest.raises(errors.ZeroCopyError):
        gg.to_variable(array, zero_copy=True)


def test_device_memory_is_shared_on_its_device_only(cuda):
    with gg.guard(cuda):
        source = gg.to_variable(np.zeros(3, np.float32))
        exported = CudaArray(source)
        shared, copied = gg.to_variable(exported), gg.to_variable(exported, zero_copy=False)
    with gg.guard(gg.CPUPlace()):
        on_host = gg.to_variable(exported)
        assert not hasattr(on_host, "__cuda_array_interface__")
    source.set_value(np.ones(3, np.float32))
    assert [x.numpy().sum() for x in (shared, copied, on_host)] == [3, 0, 0]


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]
)
@pytest.mark.parametrize("shape", [(2, 3), (0, 3), ()])
def test_round_trip(place, dtype, shape):
    array = np.asarray(np.random.default_rng(0).integers(0, 2, shape), dtype)
    tensor = gg.to_variable(array, name="given")
    assert (tensor.shape, tensor.name, tensor.stop_gradient) == (list(shape), "given", True)
    assert tensor.dtype is fluid.framework.convert_np_dtype_to_dtype_(dtype)
    assert isinstance(tensor, fluid.Variable)
    assert gg.to_variable(tensor) is tensor
    for found in (
        tensor.numpy(),
        np.asarray(tensor),
        tensor.astype("float64").astype(dtype).numpy(),
    ):
        np.testing.assert_array_equal(found, array, strict=True)
        assert not np.shares_memory(found, array)


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
@pytest.mark.parametrize("value", [2049, 65535])
def test_uint16_that_float16_cannot_hold_is_refused(on_cpu, dtype, value):
    with pytest.raises(TypeError, match=f"cannot hold its value {value}.*astype"):
        gg.to_variable(np.array([7, value], dtype))


def test_the_cpu_copies_where_it_stands_in_for_a_gpu(monkeypatch):
    buffer = np.zeros(2, "float32")

    class Foreign:
        def __dlpack__(self, **options):
            return buffer.__dlpack__(**options)

        def __dlpack_device__(self):
            return buffer.__dlpack_device__()

    monkeypatch.setenv("GPUGRAPH_PLACE", "cpu")
    with gg.guard(gg.CUDAPlace(0)):
        kept = [gg.to_variable(buffer), gg.Tensor(buffer), gg.to_variable(Foreign())]
        asked = gg.to_variable(buffer, zero_copy=True)
        gg.to_variable(buffer).set_value(np.float32([5, 5]))
        buffer += 1
    assert [x.numpy().tolist() for x in (*kept, asked)] == [[0, 0]] * 3 + [[1, 1]]


@pytest.mark.parametrize("value", [[1.0], 2.0, np.array(["a"]), np.zeros(2, complex)])
def test_other_values_are_refused(on_cpu, value):
    with pytest.raises(TypeError, match=r"numpy\.array|not supported"):
        gg.to_variable(value)


def test_a_write_through_dlpack_reaches_that_tensor_alone(on_cpu):
    layer, x = Linear(3, 2, bias_attr=False), gg.to_variable(normal(4, 3))
    before, program = gg.trace(layer, [x])
    view = fluid.layers.reshape(layer.weight, [-1])
    values = view.numpy()
    outside = gg.to_variable(DLPack(layer.weight))
    for factor in (2, 3):
        outside.set_value(values.reshape(3, 2) * factor)
        assert_close(layer(x), before.numpy() * factor)
    assert_close(program(x), before)
    assert_close(view, values)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_a_layer_are_independent(place, clone):
    layer, x = Linear(3, 2), variable(normal(4, 3))
    expected = layer(x).numpy()
    twin = clone(layer)
    assert (twin.weight.name, twin.weight.place) == (layer.weight.name, place)
    loss = twin(x)
    assert_close(loss, expected)
    loss.backward()
    fluid.optimizer.SGD(1.0, twin.parameters() + layer.parameters()).minimize(loss)
    assert layer.weight.gradient() is None
    assert_close(layer(x), expected)
    assert not np.allclose(twin(x).numpy(), expected)
