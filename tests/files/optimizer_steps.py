"""Five steps of each optimizer, away from its defaults. Runs on gpugraph and on Paddle 1.8.5."""

import sys

import numpy as np

SETTINGS = [
    ("Adadelta", {"epsilon": 1e-3, "rho": 0.8}),
    ("Adagrad", {"epsilon": 0.1, "initial_accumulator_value": 0.3}),
    ("Adam", {"beta1": 0.7, "epsilon": 0.01, "name": "named"}),
    ("Adamax", {"beta1": 0.7, "beta2": 0.8, "epsilon": 0.1}),
    ("DecayedAdagrad", {"decay": 0.7, "epsilon": 0.1}),
    ("Ftrl", {"l1": 0.3, "l2": 0.3}),
    ("Ftrl", {"l1": 0.01, "l2": 0.01, "lr_power": -0.7}),
    ("Lamb", {"lamb_weight_decay": 0.5, "beta2": 0.9, "epsilon": 0.01}),
    ("Lamb", {"exclude_from_weight_decay_fn": lambda p: p.name.endswith("w_0")}),
    ("Momentum", {"momentum": 0.8, "use_nesterov": True}),
    ("RMSProp", {"rho": 0.8, "epsilon": 0.01, "momentum": 0.5}),
    ("RMSProp", {"rho": 0.8, "momentum": 0.5, "centered": True}),
]


def run(fluid, folder, save=False, resume=False):
    """The final parameters and accumulators. Saving and resuming happen after two steps."""
    results, dygraph = {}, fluid.dygraph
    for index, (kind, settings) in enumerate(SETTINGS):
        rng, path = np.random.RandomState(index), f"{folder}/{index}"
        batches = rng.randn(5, 4, 6).astype("float32")
        with dygraph.guard(fluid.CPUPlace()):
            model = dygraph.Linear(6, 3, bias_attr=fluid.ParamAttr(learning_rate=0.5))
            model.weight.set_value(rng.randn(6, 3).astype("float32"))
            rates = dygraph.PiecewiseDecay([1, 3], [0.1, 0.05, 0.02], 0)
            optimizer = getattr(fluid.optimizer, kind)(
                rates, parameter_list=model.parameters(), **settings
            )
            if resume:
                params, state = dygraph.load_dygraph(path)
                model.set_dict(params)
                optimizer.set_dict(state)
            for step in range(2 if resume else 0, 5):
                if save and step == 2:
                    dygraph.save_dygraph(model.state_dict(), path)
                    dygraph.save_dygraph(optimizer.state_dict(), path)
                out = model(dygraph.to_variable(batches[step]))
                loss = fluid.layers.mean(out * out)
                loss.backward()
                optimizer.minimize(loss)
                model.clear_gradients()
            results[f"{index} rate"] = np.array(optimizer.current_step_lr())
            for key, value in {**model.state_dict(), **optimizer.state_dict()}.items():
                plain = value["step_num"] if key == "LR_Scheduler" else value.numpy()
                results[f"{index} {kind} {key}"] = plain
    return results


if __name__ == "__main__":
    from paddle import fluid

    np.savez(sys.argv[1] + "/whole.npz", **run(fluid, sys.argv[1]))
    np.savez(sys.argv[1] + "/resumed.npz", **run(fluid, sys.argv[1], resume=True))
