"""A model from `jit.load` trains as the layer that it was saved from."""

import gpugraph as gg
from gpugraph import fluid
from gpugraph.fluid import dygraph
from tests.support import assert_close, normal


def test_a_loaded_model_follows_its_layer(place, tmp_path):
    x = gg.to_variable(normal(2, 3, 5, 5))
    net = dygraph.Sequential(dygraph.Conv2D(3, 4, 3), dygraph.BatchNorm(4, act="tanh"))
    net.eval()
    dygraph.jit.save(net, tmp_path, input_spec=[x])
    loaded = dygraph.jit.load(tmp_path)
    loaded.train()
    before = loaded(x).numpy()
    for model in (net, loaded):
        optimizer = fluid.optimizer.SGD(0.5, parameter_list=model.parameters())
        for _ in range(3):
            loss = fluid.layers.mean(model(x))
            loss.backward()
            optimizer.minimize(loss)
            model.clear_gradients()
    assert abs(loaded(x).numpy() - before).max() > 0.1
    assert_close(loaded(x).numpy(), net(x).numpy())
    assert sum(p.trainable for p in loaded.parameters()) == 4
