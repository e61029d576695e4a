import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, LayerList, Linear, Sequential
from tests.support import Net, assert_close, normal, variable


def values(layer):
    return {name: p.numpy() for name, p in layer.state_dict().items()}


def test_set_dict_takes_tensors_or_arrays_by_either_name(place):
    source, target = Linear(2, 3), Linear(2, 3)
    target.set_dict(source.state_dict())
    assert_close(target.weight, source.weight)
    array = normal(2, 3)
    by_name = {target.weight.name: array, target.bias.name: normal(3), "extra": array}
    with pytest.warns(UserWarning, match="did not use extra"):
        target.set_dict(by_name, use_structured_name=False)
    array += 1
    assert_close(target.weight, normal(2, 3))


def test_a_failed_set_dict_lists_every_problem_and_changes_nothing(on_cpu):
    model = Sequential(Linear(2, 3), Linear(3, 1))
    before = values(model)
    given = {"0.weight": normal(2, 3), "0.bias": normal(4), "1.weight": np.zeros((3, 1))}
    with pytest.raises(errors.WeightsError) as caught:
        model.set_dict(given)
    for problem in ("0.bias: expected shape [3], got [4]", "got float64", "1.bias is missing"):
        assert problem in str(caught.value)
    np.testing.assert_equal(values(model), before)


def test_attributes_register_parameters_and_sublayers(on_cpu):
    net = Net(None, first=Linear(1, 1))
    net.late = None
    net.late = Linear(1, 1, bias_attr=False)
    net.scale = net.create_parameter([1])
    assert list(net.state_dict()) == ["scale", "first.weight", "first.bias", "late.weight"]
    with pytest.raises(TypeError, match="scale must be a Parameter"):
        net.scale = 2.0
    net.first = None
    del net.scale
    assert [name for name, _ in net.named_parameters()] == ["late.weight"]
    assert not hasattr(net, "scale")


def test_a_forgotten_super_init_and_a_taken_name_are_named(on_cpu):
    class Forgetful(gg.Layer):
        def __init__(self):
            self.dense = Linear(1, 1)

    with pytest.raises(errors.ArgumentError, match=r"super\(\).__init__"):
        Forgetful()
    Linear(1, 1, param_attr="w")
    with pytest.raises(errors.ArgumentError, match="'w' is taken"):
        Linear(1, 1, param_attr="w")


def test_containers(on_cpu):
    a, b, c = (Linear(1, 1) for _ in range(3))
    steps = Sequential(("a", a), ("b", b))
    assert (steps["a"], steps[-1], len(steps), list(steps)) == (a, b, 2, [a, b])
    items = LayerList([a, b])
    items.insert(1, c)
    del items[0]
    assert (list(items), list(items[1:]), items[-1]) == ([c, b], [b], b)
    assert items.state_dict()["0.weight"] is c.weight


def test_hooks_replace_inputs_and_outputs_until_removed(on_cpu):
    net, x = Net(lambda net, x: x * 10), variable([1])
    before = net.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1)
    net.register_forward_post_hook(lambda layer, inputs, out: out + 5)
    assert float(net(x)) == 25
    before.remove()
    assert float(net(x)) == 15


def test_batch_norm_warns_that_is_test_does_not_freeze_it(on_cpu):
    with pytest.warns(UserWarning, match="use_global_stats"):
        BatchNorm(2, is_test=True)(variable(normal(4, 2)))


def test_functions_fill_the_outputs_that_they_are_given(place):
    x, out = variable([1, 2]), gg.to_variable(np.int32([0]))
    assert layers.assign(x * 2, out) is out
    out.backward()
    assert (out.numpy().tolist(), x.gradient().tolist()) == ([2, 4], [2, 2])


def test_the_top_names_are_those_of_fluid():
    for name in ("guard", "no_grad", "to_variable", "Layer"):
        assert getattr(gg, name) is getattr(fluid.dygraph, name)
    assert (gg.trace, gg.Tensor) == (fluid.dygraph.jit.trace, fluid.core.VarBase)
    assert (gg.CPUPlace, gg.CUDAPlace) == (fluid.CPUPlace, fluid.CUDAPlace)


def test_subclasses_may_use_any_private_name(on_cpu):
    names = {"_changed": False, "_children": [1], "_version": 2, "_training": "yes"}
    net = Net(None, **names, dense=Linear(1, 1))
    net.eval()
    assert {name: getattr(net, name) for name in names} == names
    assert not net.dense.training


class Intercepting(Linear):
    def __getattr__(self, name):
        found = super().__getattr__(name)
        return found * 2 if name == "weight" else found


class Doubling:
    @property
    def weight(self):
        return self._parameters["weight"] * 2

    @weight.setter
    def weight(self, value):
        self.add_parameter("weight", value)


class Mixed(Linear, Doubling):
    pass


@pytest.mark.parametrize("kind", [Intercepting, Mixed])
def test_a_subclass_may_compute_its_weight(on_cpu, kind):
    layer = kind(2, 1, fluid.initializer.Constant(3.0))
    assert float(layer(layers.ones([1, 2], "float32"))) == 12  # as on Paddle 1.8.5
