"""A user of PaddleX. It runs under Paddle 1.8.5 too, so it keeps to the syntax of Python 3.7."""

import argparse
import json

import paddle.fluid as fluid
import paddlex as pdx

READING = {"num_workers": 1, "parallel_method": "thread"}  # so that batches come in order


def classifier(data):
    T = pdx.cls.transforms

    def dataset():
        steps = T.Compose([T.Normalize()])
        return pdx.datasets.ImageNet(
            data, f"{data}/classes.txt", f"{data}/labels.txt", steps, **READING
        )

    def predict(model):
        found = model.predict(f"{data}/2.png", topk=2)
        return [[x["category_id"], x["score"]] for x in found]

    return pdx.cls.ResNet18(2), dataset, predict, {"learning_rate": 1e-3}


def detector(data):
    T = pdx.det.transforms

    def dataset():
        steps = T.Compose([T.Resize(64, "LINEAR"), T.Normalize()])
        return pdx.datasets.VOCDetection(
            data, f"{data}/boxes.txt", f"{data}/labels.txt", steps, **READING
        )

    def predict(model):
        found = model.predict(f"{data}/2.png")
        return [[x["category_id"], x["score"], *(n / 64 for n in x["bbox"])] for x in found]

    rates = {"learning_rate": 4e-5, "warmup_steps": 2, "warmup_start_lr": 2e-5}
    return pdx.det.YOLOv3(2, train_random_shapes=[]), dataset, predict, rates


def segmenter(data):
    T = pdx.seg.transforms

    def dataset():
        steps = T.Compose([T.Resize(32), T.Normalize()])
        return pdx.datasets.SegDataset(
            data, f"{data}/masks.txt", f"{data}/mask_labels.txt", steps, **READING
        )

    def predict(model):
        return model.predict(f"{data}/2.png")["score_map"][::8, ::8].reshape(-1, 3)

    return pdx.seg.UNet(3), dataset, predict, {"learning_rate": 1e-3}


def main():
    parser = argparse.ArgumentParser()
    for name in ("task", "data", "out", "--weights", "--resume"):
        parser.add_argument(name)
    parser.add_argument("--load", nargs="*", default=[], help="other models to predict with")
    args = parser.parse_args()
    fluid.default_startup_program().random_seed = 1
    model, dataset, predict, rates = globals()[args.task](args.data)

    if not args.weights and not args.resume:
        # `train` makes the first weights and goes straight on. Another run must start from them.
        train_loop = model.train_loop
        model.train_loop = lambda **x: (model.save_model(f"{args.out}/start"), train_loop(**x))
    samples = dataset()
    model.train(
        num_epochs=2,
        train_dataset=samples,
        train_batch_size=samples.num_samples,
        eval_dataset=dataset(),
        save_interval_epochs=1,
        save_dir=args.out,
        pretrain_weights=args.weights,
        resume_checkpoint=args.resume,
        **rates,
    )
    found = {"trained": predict(model), "metrics": model.eval_metrics}
    if not args.resume:
        loaded = pdx.load_model(f"{args.out}/epoch_2")
        found.update(loaded=predict(loaded), loaded_metrics=loaded.evaluate(dataset(), 3))
        loaded.export_inference_model(f"{args.out}/export")
        found["exported"] = predict(pdx.load_model(f"{args.out}/export"))
    found["others"] = [predict(pdx.load_model(folder)) for folder in args.load]
    with open(f"{args.out}/found.json", "w") as file:
        json.dump(found, file, default=lambda x: x.tolist())


if __name__ == "__main__":
    main()
