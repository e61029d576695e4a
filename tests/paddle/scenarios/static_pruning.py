"""What tools that prune channels do to a program."""

from tests.paddle.scenarios._static import static


@static
def shapes_follow_narrowed_weights(fluid, session):
    layers, program = fluid.layers, fluid.default_main_program()
    features = layers.conv2d(fluid.data("x", [None, 2, 5, 5]), 4, 3, bias_attr=False, name="conv")
    pooled = layers.pool2d(layers.batch_norm(features, "relu", name="norm"), global_pooling=True)
    loss = layers.mean(layers.square(layers.fc(pooled, 2, name="head")))
    fluid.optimizer.SGD(0.1, regularization=fluid.regularizer.L2Decay(0.1)).minimize(loss)
    session.start()
    feed, block = {"x": session.floats(3, 2, 5, 5)}, program.global_block()
    before = [session.run(feed, [loss])[0] for _ in range(3)]

    for parameter in program.all_parameters():
        if parameter.shape[0] == 4:
            kept = session.value(parameter.name)[:3]
            session.tensor(parameter.name).set(kept, session.place)
            parameter.desc.set_shape(kept.shape)
    for op in block.ops:
        op.desc.infer_shape(block.desc)
    return {
        "shapes": [features.shape, pooled.shape, block.var("conv.w_0@GRAD").shape],
        "losses": before + [session.run(feed, [loss])[0] for _ in range(3)],
    }
