"""The machine code holds the instructions that the kernels were designed around."""

import importlib.metadata
import os
import re
import subprocess
from collections import Counter

import pytest

from gpugraph.backends.cuda.products import tensor_tiling
from gpugraph.backends.cuda.runtime import nvrtc
from tests.backends.cuda import variants
from tests.backends.cuda.formats import FORMATS
from tests.backends.cuda.variants import FLOAT, HALF, collect

pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.slow

TARGETS = (80, 86, 89, 90, 100, 120)


def tool(name):
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    return next(file.locate() for file in files if file.stem == name)


@pytest.fixture
def listing(tmp_path):
    """A kernel's instructions in order, by their whole names, such as LDG.E.128."""

    def disassemble(kernel, target):
        path = tmp_path / "kernel.cubin"
        path.write_bytes(nvrtc.compile_kernel(kernel, target).cubin)
        environment = {**os.environ, "NVDISASM_PATH": str(tool("nvdisasm").parent)}
        text = subprocess.check_output(
            [tool("cuobjdump"), "-sass", path], env=environment, text=True
        )
        return re.findall(r"^\s+/\*\w+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", text, re.MULTILINE)

    return disassemble


@pytest.fixture
def instructions(listing):
    return lambda kernel, target: Counter(listing(kernel, target))


def total(found, pattern):
    return sum(n for name, n in found.items() if re.fullmatch(pattern, name))


@pytest.mark.parametrize("turn", range(12))
def test_products_use_tensor_cores_and_asynchronous_copies(instructions, turn):
    name, target = list(FORMATS)[turn % 3], TARGETS[turn // 2]
    dtype, tile = FORMATS[name], tensor_tiling.TILES[16][turn % 6]
    recipe = list(variants.recipes(dtype, 16, tile))[turn % 8]
    recipe = recipe._replace(out_width=16 // recipe.form.result.itemsize)
    found = instructions(recipe.kernel(), target)

    multiply = {"float16": "16816.F32", "bfloat16": "16816.F32.BF16", "tf32": "1688.F32.TF32"}[name]
    slices = tile.bytes // 32
    assert found[f"HMMA.{multiply}"] == slices * (tile.warp_m // 16) * (tile.warp_n // 8)
    assert total(found, r"LDGSTS\..*BYPASS.*\.128") == total(found, r"LDGSTS.*") > 0
    ways = {recipe.a.along_k, recipe.b.along_k}
    assert (found["LDSM.16.M88.4"] > 0) == (True in ways)
    assert (found["LDSM.16.MT88.4"] > 0) == (False in ways and name != "tf32")
    results = total(found, r"STG.*") - total(found, r"STG\.E\.64\.STRONG\.SYS")  # less complaints
    assert total(found, r"STG\..*\.(128|256)") == results > 0
    assert total(found, r"BAR\..*") == 4  # only one of them in the loop
    assert total(found, r"(LDL|STL).*") == 0


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
def test_only_16_bit_attention_uses_tensor_cores(instructions, dtype):
    for kernel in collect(variants.attention, dtype):
        found, keys = instructions(kernel, 90), kernel.settings["WARP_KEYS"]
        # Two products with heads of 64, and the sum of the weights.
        assert total(found, r"HMMA.*") == (dtype == HALF) * (keys // 16) * (8 + 8 + 1)
        assert total(found, r"LDGSTS\..*BYPASS.*\.128") == total(found, r"LDGSTS.*") > 0


def dense_relu(gpu, dtype):
    gpu.elementwise("relu", 1)(gpu.empty((64,), dtype))


STREAMING = {
    "float32 elementwise": (dense_relu, FLOAT, "elementwise", 0),
    "float16 elementwise": (dense_relu, HALF, "elementwise", 0),
    "bfloat16 chain": (variants.between_products, FORMATS["bfloat16"], "elementwise", 1),
    "batch norm": (variants.norms, FLOAT, "batch_norm", 3),
    "float16 softmax": (variants.norms, HALF, "softmax", 0),
    "fold": (variants.pooling, FLOAT, "fold", 0),
    "float16 pooling": (variants.between_products, HALF, "pool", 0),
    "bfloat16 depthwise": (variants.between_products, FORMATS["bfloat16"], "depthwise", 0),
}


@pytest.mark.parametrize("name", STREAMING)
def test_streaming_kernels_move_128_bits_at_a_time(instructions, name):
    work, dtype, family, position = STREAMING[name]
    kernel = [each for each in collect(work, dtype) if each.family == family][position]
    found = instructions(kernel, 90)
    assert total(found, r"LDG?\.E\.128.*") > 0
    assert total(found, r"STG?\.E\.128.*") > 0
    if family in ("pool", "depthwise"):  # the others have a ragged end
        assert total(found, r"(LDG|STG)\..*") == total(found, r"(LDG|STG)\.E\.128.*")


EARLY_STARTERS = [
    (dense_relu, FLOAT),
    (variants.reductions, FLOAT),
    (variants.pooling, FLOAT),
    (variants.updates, FLOAT),
    (variants.norms, FLOAT),
    (variants.depthwise, FLOAT),
    (variants.products, FLOAT),
    (variants.products, HALF),
    (variants.attention, HALF),
]


@pytest.mark.parametrize(("work", "dtype"), EARLY_STARTERS)
def test_no_access_to_memory_moves_ahead_of_the_wait_for_earlier_kernels(listing, work, dtype):
    """In a graph it would race with the kernel before, which the emulator cannot show."""
    for kernel in {each.family: each for each in collect(work, dtype)}.values():
        names = [name.partition(".")[0] for name in listing(kernel, 90)]
        assert not {"LD", "LDG", "LDGSTS", "ST", "STG"} & set(names[: names.index("ACQBULK")])
