"""The command that times every entrant, on an emulated GPU that keeps time."""

import csv

import pytest

from bench import gpu_cases, tune
from gpugraph.backends import cuda
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.products import selection, tiling
from tests.backends.cuda import stand_ins
from tests.backends.cuda.stand_ins import Bench, Library
from tests.backends.cuda.test_library_attention import planned

CASE = "resnet50", "compiled,", "batch 1,", "float32"


def test_it_lists_every_entrant_whatever_the_disk_remembers(name, monkeypatch, tmp_path, capsys):
    tiles = list(tiling.TILES)[4], list(tiling.TILES)[2]
    monkeypatch.setattr(tiling, "ranked", lambda *_: [tiling.Choice(tile, 1) for tile in tiles])
    monkeypatch.setattr(selection, "_CANDIDATES", 1)
    monkeypatch.setattr(selection, "LARGE", selection.LARGE)
    for setting in ("_REPEATS", "_SAMPLES", "BUDGET"):
        monkeypatch.setattr(autotune, setting, 1)
    monkeypatch.setattr(gpu_cases, "FULL", gpu_cases.TINY)
    stand_ins.try_in_this_process(monkeypatch)
    path = tmp_path / "tuning.csv"
    for cost, winner in ((0.25, "cuBLASLt"), (4, "gpugraph")):
        gpu = CudaBackend(Bench(name, cuBLASLt=Library(cost)))
        monkeypatch.setattr(cuda, "open_backend", lambda number, gpu=gpu: gpu)
        assert tune.main([*CASE, "--table", str(path)]) == 0
        with path.open() as table:
            rows = list(csv.DictReader(table))
        last = [row for row in rows if row["product"] == rows[-1]["product"]]
        assert {(row["m"], row["n"], row["k"], row["epilogue"]) for row in last} == {
            ("1", "8", "8", "bias")
        }
        assert [(row["entrant"], float(row["nanoseconds"]) / 1e9) for row in last] == [
            *((str(tile), 1) for tile in tiles),
            ("cuBLASLt whole only", cost),
            ("cuBLASLt sums only", cost + 1),
        ]
        assert f"won by {winner}" in capsys.readouterr().out


def test_attention_has_a_row_for_each_tile(name, monkeypatch):
    monkeypatch.setattr(autotune, "_REPEATS", 1)
    monkeypatch.setattr(autotune, "BUDGET", 1e6)
    with autotune.surveying() as results:
        planned(Bench(name))
    (result,) = results.values()
    assert [[row[x] for x in ("kind", "m", "n", "k", "entrant")] for row in tune._rows(result)] == [
        ["Attention", 5, 24, 16, tile] for tile in ("16 rows by 128 keys", "64 rows by 64 keys")
    ]


@pytest.mark.usefixtures("emulated")
def test_it_gives_no_time_from_the_emulator(tmp_path):
    assert "needs a real GPU" in tune.main([*CASE, "--table", str(tmp_path / "tuning.csv")])
    assert not list(tmp_path.iterdir())
