"""The constructors of Paddle 1.6, against today's layers, which real Paddle's recordings check."""

import copy
import inspect
import pickle

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError, WeightsError
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from tests.support import assert_close, normal

IMAGE, VOLUME = (2, 4, 5, 5), (1, 2, 3, 3, 3)


def tensor(*shape, seed=0):
    return gg.to_variable(normal(*shape, seed=seed))


#: The class, 1.6's arguments after the scope, today's, the inputs, and 1.6's name for a weight.
TWINS = [
    (D.Conv2D, (6, 3, 2, 1, 1, 2), (4, 6, 3, 2, 1, 1, 2), [IMAGE], "_filter_param"),
    (D.Conv3D, (3, 2, 1, 1), (2, 3, 2, 1, 1), [VOLUME], "_filter_param"),
    (D.Conv2DTranspose, (2, None, 3, 1, 2), (4, 2, 3, None, 1, 2), [IMAGE], "_img_filter"),
    (D.Conv2DTranspose, (2, 10, None, 1, 2), (4, 2, 4, None, 1, 2), [IMAGE], "_img_filter"),
    (
        D.Conv3DTranspose,
        (3, 4, None, 0, 1, 1, 1, None, True),
        (2, 3, 2, 0, 1, 1, 1, None, True),
        [VOLUME],
        "_img_filter",
    ),
    (D.Pool2D, (2, "avg", 2, 1), (2, "avg", 2, 1), [IMAGE], None),
    (D.BatchNorm, (4, "relu"), (4, "relu"), [IMAGE], "_scale"),
    (D.LayerNorm, (True, False, 2), ([5, 5], True, False), [IMAGE], "_scale_w"),
    (D.GroupNorm, (2, 1e-3, True), (4, 2, 1e-3, True), [IMAGE], "_scale"),
    (D.PRelu, ("channel",), ("channel", 4), [IMAGE], "_alpha"),
    (D.PRelu, ("all",), ("all",), [IMAGE], "_alpha"),
    (D.SpectralNorm, (1, 2), (IMAGE, 1, 2), [IMAGE], "u"),
    (D.BilinearTensorProduct, (3,), (4, 5, 3), [(2, 4), (2, 5)], "_w"),
]


@pytest.mark.parametrize(("kind", "old", "new", "shapes", "alias"), TWINS)
def test_computes_what_todays_layer_does(on_cpu, kind, old, new, shapes, alias):
    inputs, twin, layer = [tensor(*shape) for shape in shapes], kind(*new), kind("net", *old)
    for i, parameter in enumerate(twin.parameters()):
        parameter.set_value(abs(normal(*parameter.shape, seed=i)))
    layer.set_dict(twin.state_dict())
    assert_close(layer(*inputs).numpy(), twin(*inputs).numpy())
    assert layer.full_name() == f"net/{kind.__name__}_0"
    assert "name_scope" not in inspect.signature(kind).parameters
    if alias:
        assert getattr(layer, alias) is layer.parameters()[0]


def test_fc_flattens_and_sums_its_inputs(on_cpu):
    x, y = normal(2, 3, 4, 5), normal(2, 3, 2, seed=1)
    bias = fluid.initializer.Constant(0.5)
    fc = D.FC(name_scope="fc", size=3, num_flatten_dims=2, bias_attr=bias, act="relu")
    out = fc(input=[gg.to_variable(x), gg.to_variable(y)])
    expected = x.reshape(2, 3, 20) @ fc._w.numpy() + y @ fc._w1.numpy() + 0.5
    assert_close(out.numpy(), np.maximum(expected, 0))
    assert [p.name for p in fc.parameters()] == [f"fc/FC_0.{n}" for n in ("w_0", "w_1", "b_0")]


def test_embedding_takes_a_column_of_ids(on_cpu):
    first, second = (D.Embedding("net", [5, 3], param_attr="table") for _ in range(2))
    ids = np.array([[[1], [4]]])
    assert_close(first(gg.to_variable(ids)).numpy(), first._w.numpy()[ids[..., 0]])
    assert second.weight.name == "net/Embedding_1.table"
    with pytest.raises(ShapeError, match="last axis of 1"):
        first(gg.to_variable(ids[..., 0]))


def test_prelu_has_a_slope_for_each_element_of_the_batch(on_cpu):
    x, slopes = normal(2, 3), normal(2, 3, seed=1)
    layer = D.PRelu(
        "net", mode="element", param_attr=fluid.initializer.NumpyArrayInitializer(slopes)
    )
    assert_close(layer(gg.to_variable(x)).numpy(), np.where(x > 0, x, x * slopes))


def test_batch_norm_honours_is_test_and_no_grad(on_cpu):
    x = tensor(4, 3)
    assert_close(D.BatchNorm("net", 3, is_test=True, epsilon=0)(x).numpy(), x.numpy())
    norm = D.BatchNorm("net", 3, epsilon=0)
    with gg.no_grad():
        assert_close(norm(x).numpy(), x.numpy())
    assert_close(norm(x).numpy().std(0), np.ones(3, "float32"))


def test_parameters_take_the_first_inputs_dtype(on_cpu):
    layer = D.LayerNorm("net")
    assert layer(tensor(2, 3).astype("float64")).dtype == layer.weight.dtype


def test_a_computed_weight_hides_the_parameter(on_cpu):
    conv, x = D.Conv2D("net", 2, 1), tensor(*IMAGE)
    before, parameter = conv(x), conv.weight
    conv._filter_param = parameter * 2
    assert_close(conv(x).numpy(), 2 * before.numpy())
    assert conv.parameters()[0] is parameter


def test_tree_conv_is_zero_past_the_tree_and_checks_its_edges(on_cpu):
    bias = fluid.initializer.NumpyArrayInitializer(np.array([1.0, 2.0]))
    layer, x = D.TreeConv("net", 3, 2, act=None, bias_attr=bias), tensor(1, 4, 5)
    out = layer(x, gg.to_variable(np.array([[[1, 2], [0, 0]]], "int32"))).numpy()
    assert (out[0, 2:] == [1, 2]).all()
    with pytest.raises(ArgumentError, match="nodes 1 to 4"):
        layer(x, gg.to_variable(np.array([[[1, 5]]], "int32")))


def test_mistakes_are_explained(on_cpu):
    with pytest.raises(ArgumentTypeError, match=r"num_channels.*Paddle 1\.6"):
        D.Conv2D("net", num_channels=3, num_filters=2, filter_size=1)
    conv = D.Conv2D("net", 2, 1)
    with pytest.raises(AttributeError, match="until its first call"):
        _ = conv.weight
    with pytest.raises(ArgumentTypeError, match="to_variable"):
        conv(normal(*IMAGE))
    with pytest.raises(ShapeError, match="4 axes"):
        conv(tensor(2, 3))
    conv(tensor(*IMAGE))
    assert conv.weight.name == "net/Conv2D_0.w_0"


class Block(fluid.Layer):
    def __init__(self, name_scope):
        super().__init__(name_scope)
        self.conv = D.Conv2D(self.full_name(), 3, 3)
        self.norm = D.BatchNorm(self.full_name() + "_norm", 3)
        self.gain = self.create_parameter(fluid.ParamAttr("gain"), [1], "float32")

    def forward(self, x):
        return self.norm(self.conv(x)) * self.gain


class Model(fluid.Layer):
    def __init__(self, name_scope="model"):
        super().__init__(name_scope)
        self.blocks = D.Sequential(Block(self.full_name()), Block(self.full_name()))

    def _build_once(self, x):
        self.head = D.FC(self.full_name(), 2)
        self.shift = self.create_parameter(attr=None, shape=[2], dtype="float32")

    def forward(self, x):
        return self.head(self.blocks(x)) + self.shift


#: Paddle 1.6 joins the scope, a slash and the class, and puts that before a given name too.
BLOCK_NAMES = [".gain", "/Conv2D_0.w_0", "/Conv2D_0.b_0"]
BLOCK_NAMES += [f"_norm/BatchNorm_0.{name}" for name in ("w_0", "b_0", "w_1", "w_2")]
OLD_NAMES = [
    "model/Model_0.w_0",
    *(f"model/Model_0/Block_{i}{name}" for i in (0, 1) for name in BLOCK_NAMES),
    *("model/Model_0/FC_0.w_0", "model/Model_0/FC_0.b_0"),
]


@pytest.mark.parametrize("keys", ["paths", "1.6's names", "live"])
def test_weights_set_before_the_first_call(place, tmp_path, keys):
    x, trained = tensor(*IMAGE), Model()
    expected = trained(x).numpy()
    state = trained.state_dict()
    assert [p.name for p in state.values()] == OLD_NAMES
    if keys == "1.6's names":
        state = dict(zip(OLD_NAMES, (p.numpy() for p in state.values()), strict=True))
    elif keys == "paths":
        gg.save_dygraph(state, tmp_path / "m")
        state = gg.load_dygraph(tmp_path / "m")[0]
    with fluid.unique_name.guard():
        model = Model()
        model.set_dict(state)
        trained.head.weight.set_value(trained.head.weight * 0)
        assert_close(
            copy.deepcopy(model)(x).numpy() if keys == "live" else model(x).numpy(), expected
        )


def test_an_early_parameter_loads_by_its_name_in_1_6(on_cpu):
    layer = fluid.Layer("net")
    layer.w = layer.create_parameter([2])
    layer.fc = D.FC(layer.full_name(), 1, bias_attr=False)
    weights = {"net/Layer_0.w_0": normal(2), "net/Layer_0/FC_0.w_0": normal(3, 1)}
    layer.set_dict(weights)
    layer.fc(tensor(1, 3))
    for parameter, expected in zip(layer.parameters(), weights.values(), strict=True):
        assert_close(parameter.numpy(), expected)


def test_a_missing_weight_stops_every_call(on_cpu):
    fc = D.FC("net", 2)
    fc.set_dict({"weight": normal(3, 2)})
    for _ in range(2):
        with pytest.raises(WeightsError, match="bias is missing"):
            fc(tensor(1, 3))


def test_an_unbuilt_model_is_copied_traced_and_compiled(on_cpu):
    x, models = tensor(*IMAGE), [Model(), pickle.loads(pickle.dumps(Model()))]
    for model in models:
        model(x)
        model.eval()
    traced, compiled = Model(), Model()
    for model in traced, compiled:
        model.set_dict(models[1].state_dict())
        model.eval()
    expected = models[1](x).numpy()
    assert_close(gg.trace(traced, [x])[1](x).numpy(), expected)
    assert_close(gg.compile(compiled)(x).numpy(), expected)


def test_trains_without_a_parameter_list(on_cpu):
    model, x, optimizer, losses = Model(), tensor(*IMAGE), fluid.optimizer.SGD(0.01), []
    for _ in range(3):
        loss = L.reduce_mean(L.square(model(x) - 1))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        losses.append(float(loss))
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.parametrize(
    "listing",
    [
        lambda a, b: fluid.dygraph.Sequential(a, b).parameters(),
        lambda a, b: a.parameters() + b.parameters(),
        lambda a, b: b.parameters() + a.parameters(),
    ],
)
def test_an_optimizer_trains_parameters_that_are_made_after_it(on_cpu, listing):
    layers = fluid.dygraph.Linear(2, 2), fluid.dygraph.FC("late", 2)
    other = fluid.dygraph.FC("other", 1)
    optimizer = fluid.optimizer.SGD(0.5, listing(*layers))
    loss = other(layers[1](layers[0](fluid.layers.ones([1, 2], "float32"))))
    loss.backward()
    expected = [layer.weight.numpy() - 0.5 * layer.weight.gradient() for layer in layers]
    expected.append(other.weight.numpy())
    optimizer.minimize(loss)
    for layer, want in zip((*layers, other), expected, strict=True):
        np.testing.assert_allclose(layer.weight.numpy(), want, atol=1e-6)


def test_a_filtered_list_that_lacks_late_parameters_is_warned_of(on_cpu):
    model = fluid.dygraph.Sequential(fluid.dygraph.Linear(2, 2), fluid.dygraph.FC("late", 2))
    with pytest.warns(UserWarning, match="lacks the layers .* such as late/FC_0"):
        fluid.optimizer.SGD(0.5, [p for p in model.parameters() if p.trainable])
