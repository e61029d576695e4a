"""Run by Paddle 1.8, 2 or 3: `python export_quantised.py FOLDER`.

Quantises a small network with each of that release's tools, and saves each quantising operator by
itself. Each model gets a folder, and beside it an `.npz` with an input `x` and Paddle's results.
"""

import os
import shutil
import sys

import numpy as np
import paddle

MAJOR = int(paddle.__version__[0])
if MAJOR == 1:
    from paddle import fluid
    from paddle import fluid as static
    from paddle.fluid import core
    from paddle.fluid.contrib.slim import quantization
    from paddle.fluid.framework import IrGraph
    from paddle.fluid.layer_helper import LayerHelper
else:
    from paddle import nn, static
    from paddle.base import core
    from paddle.base.framework import IrGraph
    from paddle.base.layer_helper import LayerHelper
    from paddle.static import quantization

PLACE = core.CPUPlace()
#: How many inputs of an operator hold what it learns.
STATE = {"linear": 2, "average": 2, "range": 1}
ROOT = sys.argv[1]
IMAGES = np.random.RandomState(0).randn(4, 3, 3, 6, 6).astype("float32")


def folder_of(name):
    return os.path.join(ROOT, name)


def results(folder, x):
    executor = static.Executor(PLACE)
    with static.scope_guard(core.Scope()):
        if MAJOR == 1:
            combined = "__params__" if os.path.exists(folder + "/__params__") else None
            loaded = fluid.io.load_inference_model(folder, executor, None, combined)
        else:
            loaded = static.load_inference_model(folder + "/model", executor)
        return executor.run(loaded[0], {loaded[1][0]: x}, loaded[2])


def record(name, x=IMAGES[0] * 1.2, twin=None):
    """`twin` is the model to run, where Paddle can write this one only for Paddle-Lite."""
    found = results(folder_of(twin or name), x)
    np.savez(folder_of(name), x=x, **{"y" + str(i): y for i, y in enumerate(found)})


def save(name, program, x, outputs):
    executor = static.Executor(PLACE)
    if MAJOR == 1:
        fluid.io.save_inference_model(folder_of(name), [x.name], outputs, executor, program)
    else:
        path = folder_of(name) + "/model"
        static.save_inference_model(path, [x], outputs, executor, program=program)


def network():
    layers = fluid.layers if MAJOR == 1 else static.nn
    main, start = static.Program(), static.Program()
    main.random_seed = start.random_seed = 1
    with static.program_guard(main, start):
        x = static.data("x", [None, 3, 6, 6])
        y = layers.batch_norm(layers.conv2d(x, 4, 3, padding=1), act="relu")
        y = y + layers.batch_norm(layers.conv2d(y, 4, 3, padding=1, groups=4, bias_attr=False))
        pool = layers.pool2d(y, 2, "avg", 2) if MAJOR == 1 else nn.functional.avg_pool2d(y, 2)
        out = layers.fc(pool, 5)
    return main, start, x, out


def graph_of(program, for_test):
    return IrGraph(core.Graph(program.desc), for_test=for_test)


def aware(name, activations, weights, frozen, linear=False):
    main, start, x, out = network()
    executor, scope = static.Executor(PLACE), static.global_scope()
    executor.run(start)
    graphs = [graph_of(main, False), graph_of(main.clone(for_test=True), True)]
    version = "V2" if linear else ""
    for graph in graphs:
        getattr(quantization, "QuantizationTransformPass" + version)(
            scope, PLACE, activation_quantize_type=activations, weight_quantize_type=weights
        ).apply(graph)
        getattr(quantization, "AddQuantDequantPass" + version)(scope, PLACE).apply(graph)
    if not linear:
        quantization.OutScaleForTrainingPass(scope, PLACE).apply(graphs[0])
    training = graphs[0].to_program()
    for images in IMAGES:
        executor.run(training, {"x": images}, [out.name])
    graph = graphs[1]

    def write(name):
        program = graph.to_program()
        block = program.global_block()
        save(name, program, block.var(x.name), [block.var(out.name)])

    if not linear:
        quantization.OutScaleForInferencePass(scope).apply(graph)
    if frozen and linear:
        quantization.QuantWeightPass(scope, PLACE).apply(graph)
    elif frozen:
        quantization.QuantizationFreezePass(scope, PLACE, weight_quantize_type=weights).apply(graph)
    write(name)
    record(name)
    if frozen and not linear:
        quantization.ConvertToInt8Pass(scope, PLACE).apply(graph)
        write(name + "_int8")
        record(name + "_int8", twin=name)


def after_training():
    main, start, x, out = network()
    executor = static.Executor(PLACE)
    executor.run(start)
    for images in IMAGES:
        executor.run(main, {"x": images}, [out])
    save("plain", main.clone(for_test=True), x, [out])
    files = {"model_filename": "model.pdmodel", "params_filename": "model.pdiparams"}
    files = files if MAJOR > 1 else {}

    def samples():
        return ((image,) for images in IMAGES for image in images)

    cases = [("abs_max", {}), ("KL", {"is_full_quantize": True}), ("min_max", {})]
    if MAJOR > 1:
        loader = paddle.io.DataLoader(list(samples()), [x], PLACE, False, batch_size=3)
        cases = [("abs_max", {}), ("avg", {"onnx_format": True, "is_full_quantize": True})]
    for algo, options in cases:
        options.update({"sample_generator": samples} if MAJOR == 1 else {"data_loader": loader})
        tool = quantization.PostTrainingQuantization(
            executor, model_dir=folder_of("plain"), algo=algo, batch_size=3, **files, **options
        )
        tool.quantize()
        tool.save_quantized_model(folder_of("post_" + algo))
        record("post_" + algo)
    for bits, kind in (8, "channel_wise_abs_max"), (16, "abs_max"):
        made = folder_of("made")
        quantization.WeightQuantization(folder_of("plain"), **files).quantize_weight_to_int(
            made, weight_bits=bits, weight_quantize_type=kind, generate_test_model=True
        )
        name = "weights_" + str(bits)
        shutil.move(made + "/quantized_model", folder_of(name))
        shutil.move(made + "/test_model", folder_of(name + "_float"))
        record(name, twin=name + "_float")
        record(name + "_float")


def dynamic():
    from paddle import quantization as tools
    from paddle.nn.quant.format import LinearDequanter, LinearQuanter
    from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

    def made():
        paddle.seed(0)
        return nn.Sequential(
            *(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.ReLU()),
            *(nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4), nn.Flatten(), nn.Linear(64, 5)),
        )

    def trained(net):
        for images in IMAGES:
            net(paddle.to_tensor(images))
        net.eval()
        return net

    spec = [static.InputSpec([None, 3, 6, 6], name="x")]

    def write(name, net):
        y = net(paddle.to_tensor(IMAGES[0])).numpy()
        paddle.jit.save(net, folder_of(name) + "/model", spec)
        np.savez(folder_of(name), x=IMAGES[0], y0=y)

    for kind in ["abs_max", "channel_wise_abs_max"] * (MAJOR == 2):  # Paddle 3 cannot save these
        net = made()
        tools.ImperativeQuantAware(weight_quantize_type=kind).quantize(net)
        write(f"layers_{kind}", trained(net))
        for linear in False, True:
            tool = tools.ImperativeQuantAware(weight_quantize_type=kind, onnx_format=linear)
            net = made()
            tool.quantize(net)
            name = f"layers_{kind}_{linear:d}"
            tool.save_quantized_model(trained(net), folder_of(name) + "/model", spec)
            paddle.enable_static()
            record(name)
            paddle.disable_static()
    quanter = FakeQuanterWithAbsMaxObserver()
    tool = tools.QAT(tools.QuantConfig(quanter, quanter))
    net = trained(tool.quantize(made()))
    if MAJOR == 2:  # Paddle 3 cannot convert its own quanters
        write("quanters_converted", tool.convert(net))
    write("quanters", net)
    pair = (kind([2.0], [0.0]) for kind in (LinearQuanter, LinearDequanter))
    spec = [static.InputSpec(IMAGES[0].shape, name="x")]  # Paddle 3 needs the batch size for these
    write("linear_layers", trained(nn.Sequential(*pair, made())))


def alone(name, type, x, inputs, outputs, **attrs):
    """`inputs` become parameters, in the order of the operator's slots."""
    main, start = static.Program(), static.Program()
    with static.program_guard(main, start):
        given = {"X": static.data("x", [None, *x.shape[1:]], x.dtype.name)}
        for slot, arrays in inputs.items():
            constant = fluid.layers.assign if MAJOR == 1 else paddle.assign
            given[slot] = [constant(np.float32(array)) for array in arrays]
        if MAJOR == 3:
            state = sum(n for word, n in STATE.items() if word in type)
            optional = [paddle.ones([1]) for _ in range(state)]
            tensors = [v if k in ("X", "Scales") else v[0] for k, v in given.items()]
            made = getattr(paddle._C_ops, type)(*tensors, *optional, *attrs.values())
            made = list(made) if isinstance(made, tuple) else [made]
        else:
            helper = LayerHelper(type)
            made = [helper.create_variable_for_type_inference("float32") for _ in outputs]
            slots = {slot: made[i] for i, slot in enumerate(outputs)}
            helper.append_op(type=type, inputs=given, outputs=slots, attrs=attrs)
    save(name, main, given["X"], made[: 1 if inputs else 2])
    record(name, x)


def operators():
    # With a scale of 127 or 7, halves are ties.
    x = np.random.RandomState(1).uniform(-150, 150, (3, 4, 50)).astype("float32")
    x[..., :20] = np.arange(-10, 10) + 0.5
    x[..., 20:24] = 126.5, -127.5, -128.5, 0.49999997
    x[2] = 0
    both, scales = ["Out", "OutScale"], [127, 7, 0, 33.3]
    for rounding in [1] if MAJOR == 1 else [0, 1]:
        how = {} if MAJOR == 1 else {"round_type": rounding}
        for i, scale in enumerate(scales):
            bits, tail = 4 if scale == 7 else 8, f"_{rounding}_{i}"
            given, tested = {"InScale": [[scale]]}, {"bit_length": bits, "is_test": True, **how}
            for word in "quantize", "quantize_dequantize":
                type = f"fake_{word}_moving_average_abs_max"
                alone("op_" + type + tail, type, x, given, both, moving_rate=0.9, **tested)
            type = "fake_quantize_range_abs_max"
            alone("op_" + type + tail, type, x, given, both, window_size=10, **tested)
        for word in ["quantize"] + ["quantize_dequantize"] * (MAJOR > 1):
            type = f"fake_{word}_abs_max"
            alone(f"op_{type}_{rounding}", type, x.clip(-127, 127), {}, both, bit_length=8, **how)
            for axis in range(min(MAJOR, 2)):
                type, attrs = f"fake_channel_wise_{word}_abs_max", {"bit_length": 8, **how}
                attrs.update({"quant_axis": axis} if MAJOR > 1 else {})
                if MAJOR > 1 and word == "quantize":
                    continue  # once saved, it reads its scales from its own output
                alone(f"op_{type}_{rounding}_{axis}", type, x, {}, both, **attrs)
        # In a program, Paddle 3's dequantize_linear quantises.
        for type in ["quantize_linear"] * (MAJOR > 1) + ["dequantize_linear"] * (MAJOR == 2):
            for axis, idle in (-1, False), (0, False), (1, False), (-1, True):
                own = scales[: x.shape[axis] if axis >= 0 else 1]
                given = {"Scale": [own], "ZeroPoint": [[3] * len(own)]}
                attrs = {"quant_axis": axis, "bit_length": 8}
                attrs.update({"qmin": -128, "qmax": 127} if MAJOR == 3 else {})
                attrs.update(how, is_test=True, only_observer=idle)
                alone(f"op_{type}_{rounding}_{axis}_{idle:d}", type, x, given, ["Y"], **attrs)
    whole = x.round().clip(-128, 127)
    for type, values in ("fake_dequantize_max_abs", whole), ("dequantize_abs_max", np.int8(whole)):
        alone("op_" + type, type, values, {"Scale": [[3.3]]}, ["Out"], max_range=127.0)
    table = np.linspace(0.1, 2, 128)
    alone("op_dequantize_log", "dequantize_log", np.int8(whole), {"Dict": [table]}, ["Out"])
    type = "fake_channel_wise_dequantize_max_abs"
    cases = [([scales[:3]], 0, 1), ([scales, [2.5]], 0, 1)]
    cases += [([scales], 1, 1), ([np.arange(50.0), [2.5]], 1, 2)] * (MAJOR > 1)
    for i, (given, axis, rows) in enumerate(cases):
        attrs = {"quant_bits": [8, 4][: len(given)]}
        attrs.update({"quant_axis": axis, "x_num_col_dims": rows} if MAJOR > 1 else {})
        alone(f"op_{type}_{i}", type, whole, {"Scales": given}, ["Out"], **attrs)


def main():
    if MAJOR > 1:
        dynamic()
        paddle.enable_static()
    operators()
    if MAJOR == 3:
        return
    kinds = [("abs_max", "abs_max"), ("range_abs_max", "channel_wise_abs_max")]
    kinds += [("moving_average_abs_max", "channel_wise_abs_max")]
    for activations, weights in kinds:
        for frozen in False, True:
            with static.scope_guard(core.Scope()):
                aware(f"aware_{activations}_{frozen:d}", activations, weights, frozen)
    for frozen in [False, True] * (MAJOR > 1):
        with static.scope_guard(core.Scope()):
            aware(f"aware_linear_{frozen:d}", *kinds[2], frozen, linear=True)
    after_training()


if __name__ == "__main__":
    main()
