"""The kernels under the real compiler, which needs no GPU.

The slow tests take the targets in turns. GPUGRAPH_ALL_TARGETS=1 builds everything for every one.
"""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpugraph.backends.cuda.launch import geometry
from gpugraph.backends.cuda.launch.kernel import Kernel, source_folder
from gpugraph.backends.cuda.products import tensor_tiling, tiling
from gpugraph.backends.cuda.runtime import nvrtc
from gpugraph.backends.precision import BFLOAT16
from gpugraph.errors import DeviceError
from gpugraph.ops.math.unary import GELUS
from tests.backends.cuda import test_thin_groups, variants
from tests.backends.cuda.formats import FORMATS
from tests.backends.cuda.test_norm_neighbours import POINTWISE, neighbours
from tests.backends.cuda.variants import DOUBLE, FLOAT, HALF, collect

pytest.importorskip("cuda.bindings.nvrtc")

#: With the kilobytes of shared memory that a block may have.
TARGETS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
#: Those that only CUDA 12 compiles for.
OLD_TARGETS = {60: 48, 61: 48, 70: 96}
ALL_TARGETS = os.environ.get("GPUGRAPH_ALL_TARGETS") == "1"


def force(monkeypatch, tile, splits=1):
    monkeypatch.setattr(tiling, "choose", lambda *_: tiling.Choice(tile, splits))


def check_builds(kernels, target):
    for kernel in kernels:
        built = nvrtc.compile_kernel(kernel, target, "--ptxas-options=-v")
        assert built.cubin.startswith(b"\x7fELF")
        # NVRTC 12 warns of old targets, and of a template's `x < 0` where `x` is unsigned.
        assert not re.search("warning[: ](?! Architectures prior|#186-D)", built.log), built.log
        # One parameter, of the declared size. The source asserts the offsets of its fields.
        parameters = re.search(rf"\.entry {kernel.name}\((.*?)\)", built.ptx, re.DOTALL)[1]
        assert re.findall(r"\.param .*\[(\d+)\]", parameters) == [str(kernel.signature.size)]
        if target >= 90:
            assert re.search(r"griddepcontrol\.wait|\b(ld|st)\.(?!param)", built.ptx)[0][0] == "g"
            assert re.findall(r"griddepcontrol\.(\w+)", built.ptx) == ["wait", "launch_dependents"]
        static = sum(map(int, re.findall(r"(\d+) bytes smem", built.log)))
        assert static <= 48 * 1024
        assert static + kernel.shared_bytes <= (TARGETS | OLD_TARGETS)[target] * 1024
        spills = re.findall(r"(\d+) bytes spill", built.log)
        assert set(spills) == {"0"}, (kernel, built.log)
        # CUDA's own sine and cosine keep a table on the stack for huge arguments.
        if "fn::sin" not in kernel.settings.get("FORMULA", ""):
            assert set(re.findall(r"(\d+) bytes stack", built.log)) == {"0"}, (kernel, built.log)


def test_one_kernel_of_each_file_builds(monkeypatch):
    force(monkeypatch, tiling.GENERAL_TILE, splits=2)
    kernels = collect(variants.elementwise)
    for work in (
        variants.reductions,
        variants.pooling,
        variants.updates,
        variants.norms,
        variants.depthwise,
        variants.products,
        variants.attention,
        variants.after_a_library,
    ):
        kernels += collect(work, FLOAT)
    kernels += collect(variants.convolve, HALF, 3, variants.HALVING)[:1]
    by_family = {kernel.family: kernel for kernel in kernels}
    assert set(by_family) == {path.stem for path in source_folder().glob("*.cu")}
    check_builds(by_family.values(), 90)


def check_in_turns(kernels, targets=tuple(TARGETS), first=0):
    assert kernels
    for i, kernel in enumerate(kernels, first):
        for target in targets if ALL_TARGETS else [targets[i % len(targets)]]:
            check_builds([kernel], target)


@pytest.mark.slow
def test_simple_kernels_build_without_spills():
    check_in_turns(collect(variants.elementwise))
    for work in (variants.reductions, variants.pooling, variants.updates, variants.depthwise):
        kernels = [kernel for dtype in (HALF, FLOAT, DOUBLE) for kernel in collect(work, dtype)]
        check_in_turns(list(dict.fromkeys(kernels)))


@pytest.mark.slow
def test_the_norms_build_without_spills():
    for work in (variants.norms, variants.unusual_norms):
        check_in_turns(collect(work, FLOAT) + collect(work, HALF) + collect(work, BFLOAT16))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FLOAT, HALF, BFLOAT16], ids=["float32", "float16", "bfloat16"])
def test_attention_builds_without_spills(dtype):
    cases = itertools.product((15, 32, 64, 80, 127, 128), (True, False))
    for turn, (head, masked) in enumerate(cases):
        kernels = collect(variants.attention, dtype, head, masked, FLOAT if turn % 3 else dtype)
        assert {kernel.settings["KEY_WARPS"] for kernel in kernels} == {1, 4}
        check_in_turns(kernels, tuple(TARGETS)[1:], turn)
    check_builds(collect(variants.attention, dtype, capability=75), 75)


@pytest.mark.slow
@pytest.mark.parametrize("tile", tiling.TILES, ids=lambda tile: f"{tile.m}x{tile.n}x{tile.k}")
def test_every_tile_builds_without_spills(monkeypatch, tile):
    force(monkeypatch, tile)
    check_in_turns(collect(variants.products, FLOAT), first=list(tiling.TILES).index(tile))


@pytest.mark.slow
@pytest.mark.parametrize("tile", [tiling.GENERAL_TILE, tiling.PLAIN_TILE], ids=["general", "plain"])
def test_unusual_products_build_without_spills(monkeypatch, tile):
    force(monkeypatch, tile, splits=2)
    for first, dtype in enumerate((HALF, DOUBLE)):
        check_in_turns(collect(variants.ragged_products, dtype, capability=75), first=4 * first)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [*tiling.TILES, tiling.GENERAL_TILE], ids=str)
def test_gelu_builds_without_spills(monkeypatch, tile):
    general = tile is tiling.GENERAL_TILE
    force(monkeypatch, tile)
    kernels = collect(variants.gelus, DOUBLE if general else FLOAT)
    check_in_turns(kernels + collect(variants.gelus, HALF) * general, tuple(TARGETS)[1:])


@pytest.mark.slow
@pytest.mark.parametrize("tile", tensor_tiling.TILES[16], ids=lambda tile: f"{tile.m}x{tile.n}")
def test_gelu_builds_without_spills_on_tensor_cores(tile):
    recipes = variants.recipes(HALF, 16, tile)
    for name, recipe in zip(GELUS, reversed([next(recipes), next(recipes)]), strict=True):
        form = recipe.form._replace(result=HALF, activation=name)
        check_in_turns([recipe._replace(form=form, out_width=8).kernel()], (90, 80))


TENSOR_CORE_CASES = {
    f"{name}-{tile.m}x{tile.n}-{copied}": (dtype, copied, tile)
    for name, dtype in FORMATS.items()
    for copied, tiles in tensor_tiling.TILES.items()
    for tile in tiles
    if copied >= dtype.itemsize
    if tensor_tiling.fits(tile, "Matmul", dtype, True, tensor_tiling.Card(90, 1))
}


@pytest.mark.slow
@pytest.mark.parametrize("case", TENSOR_CORE_CASES)
def test_every_tensor_core_tile_builds_without_spills(case):
    dtype, copied, tile = TENSOR_CORE_CASES[case]
    first = list(TENSOR_CORE_CASES).index(case)
    for turn, recipe in enumerate(variants.recipes(dtype, copied, tile, first), first):
        cards = [tensor_tiling.Card(target, 1) for target in list(TARGETS)[1:]]
        able = [card for card in cards if tensor_tiling.fits(tile, recipe.kind, dtype, True, card)]
        if able:
            check_in_turns([recipe.kernel()], [card.capability for card in able], turn)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [HALF, BFLOAT16], ids=["float16", "bfloat16"])
def test_the_kernels_of_a_16_bit_model_build_without_spills(dtype):
    check_in_turns(collect(variants.between_products, dtype), tuple(TARGETS)[1:])


@pytest.mark.slow
def test_the_kernels_of_mixed_precision_training_build_without_spills():
    check_in_turns(collect(variants.in_bfloat16) + collect(variants.scaled_steps))
    check_builds(collect(variants.ragged_products, BFLOAT16, capability=75)[-1:], 75)


@pytest.mark.slow
def test_wide_indices_build(monkeypatch):
    monkeypatch.setattr(geometry, "NARROW_LIMIT", 0)
    for work in (
        variants.reductions,
        variants.pooling,
        variants.updates,
        variants.norms,
        variants.depthwise,
        variants.products,
    ):
        check_builds(collect(work, FLOAT), 90)
    check_builds(collect(variants.products, HALF), 90)


def build_for_old_cards():
    """In a process that finds CUDA 12's NVRTC."""
    assert nvrtc.version()[0] == 12
    assert [nvrtc.target_for(n) for n in OLD_TARGETS] == list(OLD_TARGETS)
    kernels = collect(variants.elementwise, capability=60)
    kernels += collect(variants.in_bfloat16, capability=60)
    kernels += collect(variants.scaled_steps, capability=60)
    for work in (
        variants.reductions,
        variants.pooling,
        variants.updates,
        variants.norms,
        variants.depthwise,
        variants.products,
        variants.attention,
    ):
        kernels += [x for dtype in (FLOAT, HALF) for x in collect(work, dtype, capability=60)]
    for tile in tiling.TILES:
        with pytest.MonkeyPatch.context() as monkeypatch:
            force(monkeypatch, tile, splits=2)
            kernels += collect(variants.products, FLOAT, capability=60)
    for dtype, window in itertools.product((FLOAT, HALF), (variants.SAME, variants.HALVING)):
        kernels += collect(test_thin_groups.passes, dtype, 4, window, capability=60)
    for tile, window in itertools.product(tiling.TILES, (variants.SAME, POINTWISE)):
        if tile.own_m == 8:  # the others keep no tallies
            with pytest.MonkeyPatch.context() as monkeypatch:
                force(monkeypatch, tile)
                kernels += collect(neighbours, FLOAT, window, capability=60)
    assert any(kernel.settings.get("TALLIED") for kernel in kernels)
    assert any(kernel.settings.get("ENGINE") == test_thin_groups.THIN for kernel in kernels)
    check_in_turns(list(dict.fromkeys(kernels)), tuple(OLD_TARGETS))


@pytest.mark.slow
def test_cuda_12_builds_for_pascal_and_volta():
    found = Path(os.environ.get("GPUGRAPH_CUPY", ""), "cuda12").resolve().rglob("libnvrtc.so.12")
    if "GPUGRAPH_CUPY" not in os.environ or not (library := next(found, None)):
        pytest.skip("GPUGRAPH_CUPY names no folder with NVRTC 12; `make test-slow` sets it")
    code = (
        f"import sys; sys.path.insert(0, {str(library.parents[3])!r})\n"
        f"import cuda; cuda.__path__ = [{str(library.parents[3] / 'cuda')!r}, *cuda.__path__]\n"
        f"import ctypes; ctypes.CDLL({str(library)!r})\n"  # one that is loaded is found first
        f"from tests.backends.cuda.test_nvrtc import build_for_old_cards; build_for_old_cards()"
    )
    root, variables = Path(__file__).parents[3], {"LD_LIBRARY_PATH": str(library.parent)}
    subprocess.run([sys.executable, "-c", code], cwd=root, env=os.environ | variables, check=True)


@pytest.mark.parametrize("dtype", [HALF, FLOAT, DOUBLE], ids=str)
def test_dense_elementwise_kernels_move_16_bytes_at_a_time(dtype):
    (kernel,) = collect(lambda gpu: gpu.elementwise("relu", 1)(gpu.empty((64,), dtype)))
    ptx = nvrtc.compile_kernel(kernel, 90).ptx
    for access in ("ld", "st"):
        found = re.findall(rf"\b{access}\.global\S*?\.v(\d)\.[a-z](\d+)", ptx)
        assert 128 in {int(count) * int(bits) for count, bits in found}


def test_a_misread_signature_does_not_compile():
    text = "struct Args { float* out; int a;\nint b; };\nKERNEL NAME(const Args a) {}"
    assert nvrtc.compile_kernel(Kernel("probe", text, 32, {}), 80).cubin
    misread = Kernel("probe", "#define int short\n" + text, 32, {})
    with pytest.raises(DeviceError, match="Args was misread"):
        nvrtc.compile_kernel(misread, 80)


def test_the_target_follows_the_gpu():
    assert [nvrtc.target_for(n) for n in (75, 86, 99)] == [75, 86, 90]
    with pytest.raises(DeviceError, match=r"sm_35.*older CUDA"):
        nvrtc.target_for(35)
    with pytest.raises(DeviceError, match=r"sm_990.*newer CUDA"):
        nvrtc.target_for(990)


def test_no_target_is_borrowed_from_a_tegra_chip(monkeypatch):
    known = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]  # NVRTC 12.8
    monkeypatch.setattr(nvrtc, "_call", lambda name: [known])
    assert [nvrtc.target_for(n) for n in (87, 88, 101, 103, 121)] == [87, 86, 101, 100, 120]


def test_machine_code_is_cached_by_source_and_target(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUGRAPH_CACHE_DIR", str(tmp_path))
    first, second = collect(variants.reductions, FLOAT)[:2]
    built = {nvrtc.cubin(first, 80), nvrtc.cubin(first, 90), nvrtc.cubin(second, 80)}
    assert len(built) == 3
    monkeypatch.delattr(nvrtc, "compile_kernel")
    assert nvrtc.cubin(first, 90) in built


def test_kernels_with_tables_move_16_bytes_at_once():
    for kernel in (collect(variants.updates, FLOAT)[0], collect(variants.pooling, FLOAT)[-1]):
        ptx = nvrtc.compile_kernel(kernel, 90).ptx
        assert set(re.findall(r"\b(ld|st)(?:\.global)?\.v4\.[bfu]32", ptx)) == {"ld", "st"}
