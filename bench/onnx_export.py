"""The benchmark's networks in ONNX, for peers that then optimise them their own way."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def _window(op):
    return {"strides": op.attr("strides"), "pads": op.attr("paddings") * 2}


def _translate(op):
    """The ONNX operator, its attributes, and any constant inputs after the operator's own."""
    match op.type:
        case "conv2d":
            return "Conv", {**_window(op), "group": op.attr("groups")}, []
        case "batch_norm":
            return "BatchNormalization", {"epsilon": op.attr("epsilon")}, []
        case "pool2d" if op.attr("global_pooling") and op.attr("pooling_type") == "avg":
            return "GlobalAveragePool", {}, []
        case "pool2d" if op.attr("pooling_type") == "max":
            return "MaxPool", {**_window(op), "kernel_shape": op.attr("ksize")}, []
        case "relu6":
            return "Clip", {}, [0, op.attr("threshold")]
        case "dropout" if op.attr("dropout_implementation") == "upscale_in_train":
            return "Identity", {}, []
    plain = {"relu": "Relu", "elementwise_add": "Add", "matmul": "MatMul", "flatten2": "Flatten"}
    return plain[op.type], {}, []


def exported(model, program, shape):
    """The bytes of an ONNX model. `program` is the unfolded trace of `model`."""
    constants = {p.name: p.numpy() for p in model.parameters()}
    nodes = []
    for op in program.ops:
        kind, attributes, numbers = _translate(op)
        extra = {f"number_{value}": np.array(value, np.float32) for value in numbers}
        constants |= extra
        inputs = [*op.input_arg_names, *extra]
        nodes.append(helper.make_node(kind, inputs, op.output_arg_names, **attributes))
    graph = helper.make_graph(
        nodes,
        "peer",
        [helper.make_tensor_value_info(program.feed_names[0], TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(program.fetch_names[0], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
