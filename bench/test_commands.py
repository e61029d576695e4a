"""Each command that works on files, from the start of its process, on a small and a large model."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import gpugraph as gg
from bench import engines

COMMANDS = {
    "inspect": "inspect {model}",
    "convert": "convert {model} {out}/weights.safetensors",
    "convert_onnx": "convert {model} {out}/model.onnx",
    "fuse_bn": "fuse-bn {model} {out}/fused --place cpu",
    "infer": "infer {model} --inputs {inputs} --outputs {out}/out.npz --place cpu",
}


def process(out, *arguments):
    def run():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        options = {"cwd": engines.ROOT, "env": engines.environment(2)}
        subprocess.check_output([sys.executable, *arguments], **options)

    run()
    return run


@pytest.mark.parametrize("name", ["mobilenet_v2", "resnet50"])
@pytest.mark.parametrize("command", COMMANDS)
def test_command(race, on_cpu, saved, sizes, tmp_path, command, name):
    model, inputs, out = f"{saved(name)}.pdmodel", tmp_path / "in.npz", tmp_path / "out"
    np.savez(inputs, **{gg.load_program(model).feed_names[0]: sizes.images(1)})
    words = [x.format(model=model, inputs=inputs, out=out) for x in COMMANDS[command].split()]
    importing = {"the import alone": process(out, "-c", "import gpugraph")}
    race(process(out, "-m", "gpugraph", *words), importing)


@pytest.mark.parametrize("script", ["classifier.py", ""], ids=["script", "folder"])
def test_check(race, tmp_path, script):
    # Beside gpugraph's own source, it would follow the examples' imports into that.
    project, out = tmp_path / "project", tmp_path / "out"
    shutil.copytree(engines.ROOT / "examples", project)
    importing = {"the import alone": process(out, "-c", "import gpugraph")}
    race(process(out, "-m", "gpugraph", "check", project / script), importing)
