import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpugraph as gg
from gpugraph import errors
from gpugraph.cli._images import load_batch
from tests.product import float64
from tests.support import as_trained, assert_close, normal, op_types


def check_the_main_job(model, weights, reference, images):
    """Eager, folded and compiled, at another batch size than the traced one."""
    model.eval()
    _, program = gg.trace(
        model, [gg.to_variable(images[:1])], feed_names=["image"], fetch_names=["logits"]
    )
    fused, report = gg.fuse_bn(program)
    assert "batch_norm" not in op_types(fused)
    assert len(report.folded) == sum(key.endswith("running_mean") for key in weights)
    expected = reference(weights, images)
    for run in (model, fused, gg.compile(fused)):
        assert_close(run(gg.to_variable(images)), expected, 1e-4)
    return expected


def cat_and_noise():
    return np.concatenate([load_batch(None), normal(1, 3, 224, 224)])


def test_pretrained_resnet50_on_the_cpu(on_cpu, from_hub):
    weights = load_file(from_hub("timm/resnet50.a1_in1k"))
    model = gg.models.resnet50(pretrained=True)
    logits = check_the_main_job(model, weights, float64.resnet, cat_and_noise())
    assert 281 <= logits[0].argmax() <= 285, "the domestic cats of ImageNet"


def test_pretrained_resnet18_on_cuda(cuda, from_hub):
    weights = load_file(from_hub("timm/resnet18.a1_in1k"))
    with gg.guard(cuda):
        model = gg.models.resnet18(pretrained=True)
        check_the_main_job(model, weights, float64.resnet, cat_and_noise())


def checkpoint(model):
    """Weights in PyTorch's names and layout."""
    found = {}
    for key, parameter in as_trained(model).state_dict().items():
        key = key.replace("._mean", ".running_mean").replace("._variance", ".running_var")
        array = parameter.numpy()
        found[key] = np.ascontiguousarray(array.T if array.ndim == 2 else array)
    return found | {"bn1.num_batches_tracked": np.zeros(1, np.int64)}


@pytest.mark.parametrize(
    ("name", "reference"), [("resnet34", float64.resnet), ("mobilenet_v2", float64.mobilenet_v2)]
)
def test_weights_from_a_file(place, name, reference, tmp_path):
    make = getattr(gg.models, name)
    with gg.guard(gg.CPUPlace()):
        weights = checkpoint(make(num_classes=7))
    save_file(weights, tmp_path / "model.safetensors")
    model = make(pretrained=tmp_path, num_classes=7)
    check_the_main_job(model, weights, reference, normal(2, 3, 33, 40))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("resnet152", 60_192_808),
        ("mobilenet_v2", 3_504_872),
    ],
)
def test_sizes_are_the_published_ones(on_cpu, name, count):
    parameters = getattr(gg.models, name)().parameters()
    assert sum(np.prod(p.shape) for p in parameters if p.trainable) == count


def test_a_hub_name_and_a_new_number_of_classes(on_cpu, from_hub):
    weights = load_file(from_hub("timm/resnet18.a1_in1k"))
    with pytest.warns(UserWarning, match="1000 classes, not 3"):
        model = gg.models.resnet18("timm/resnet18.a1_in1k", num_classes=3)
    assert_close(model.conv1.weight, weights["conv1.weight"], 0)
    assert model.fc.weight.numpy().std() > 0


def test_weights_that_cannot_be_used(on_cpu, tmp_path, monkeypatch):
    path = tmp_path / "weights.safetensors"
    save_file(checkpoint(gg.models.resnet18()), path)
    damaged = tmp_path / "damaged.safetensors"
    damaged.write_bytes(path.read_bytes()[:1000])
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for make, pretrained, message in (
        (gg.models.resnet34, True, "resnet34 has no tested weights"),
        (gg.models.mobilenet_v2, True, "no tested weights"),
        (gg.models.resnet18, True, "needs the hub extra"),
        (gg.models.resnet18, "folder/missing.safetensors", "no weight file"),
        (gg.models.resnet18, damaged, "cannot read .*damaged"),
        (gg.models.resnet34, path, "does not fit resnet34(.|\n)*is missing"),
        (gg.models.mobilenet_v2, str(path), "does not hold mobilenet_v2 weights"),
    ):
        with pytest.raises(errors.WeightsError, match=message):
            make(pretrained=pretrained)
