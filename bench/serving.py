"""Work for predictors, in one source for gpugraph and, as a worker, for real Paddle."""

import importlib
import itertools
import random
import sys
from pathlib import Path

import numpy as np

from bench.paddle_worker import Repeater, serve

TEXT = "今天天气真好我们一起去颐和园散步吧小明硕士毕业于中国科学院计算所后在日本京都大学深造上海浦东发展银行发布了年度报告"  # noqa: E501
#: The batches that rapidocr makes of a page of 18 lines, which it sorts by width.
PAGE = {
    "det": [(1, 3, 896, 800)],
    "cls": [(6, 3, 48, 192)] * 3,
    "rec": [(6, 3, 48, 320), (6, 3, 48, 496), (6, 3, 48, 820)],
}


def page(threads, models, largest):
    """What runs rapidocr's three models as it does, and gives a number of each result."""
    inference, calls = importlib.import_module("paddle.inference"), []
    for task, shapes in PAGE.items():
        stem = next(Path(models).rglob(f"*_{task}_infer")) / "inference"
        config = inference.Config(f"{stem}.pdmodel", f"{stem}.pdiparams")
        config.disable_gpu()
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(threads)
        config.delete_pass("conv_transpose_eltwiseadd_bn_fuse_pass")
        config.delete_pass("matmul_transpose_reshape_fuse_pass")
        predictor = inference.create_predictor(config)
        for shape in shapes:
            x = np.random.RandomState(0).uniform(-1, 1, np.minimum(shape, largest))
            calls.append((predictor, x.astype("float32")))

    def run():
        found = []
        for predictor, x in calls:
            predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
            predictor.run()
            y = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
            found.append(float(y.flat[0]))
        return found

    return run


def lac(threads, packages, mode, batch):
    """A function that gives LAC 32 sentences of 5 to 45 characters, `batch` at a time."""
    sys.path.append(packages)
    model, stream = importlib.import_module("LAC").LAC(mode=mode), random.Random(0)
    starts = [stream.randrange(len(TEXT) - 45) for _ in range(32 * 64)]
    texts = itertools.cycle([TEXT[start : start + stream.randint(5, 45)] for start in starts])
    return lambda: [model.run([next(texts) for _ in range(batch)]) for _ in range(32 // batch)]


if __name__ == "__main__":
    serve(Repeater(lambda name, *settings: globals()[name](int(sys.argv[1]), *settings)))
