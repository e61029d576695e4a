"""Time every entrant on every product of the benchmark's models: `python -m bench.tune`.

The table has a row for each entrant, with the sizes that the cost models of tiling.py and
tensor_tiling.py take. Our tiles come first, in the order in which those models rank them.
"""

import argparse
import csv
import gc
import sys
import time
from collections import Counter
from pathlib import Path

import gpugraph as gg
from bench import gpu_cases
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.products import attention_vendors, selection
from gpugraph.backends.cuda.products.tensor_tiling import copy_bytes
from gpugraph.backends.cuda.runtime.library import VENDORS
from gpugraph.backends.precision import name_of
from gpugraph.errors import DeviceError

COLUMNS = (
    *("card", "processors", "case", "product", "kind", "format", "batches", "m", "n", "k"),
    *("copy_bytes", "epilogue", "rank", "maker", "entrant", "splits", "nanoseconds", "refusal"),
)
OURS = "gpugraph"


def _sizes(job):
    """Those of attention are its first product's."""
    if isinstance(job, attention_vendors.Job):
        q, k = job.problem[:2]
        sizes = {"batches": q.shape[0] * q.shape[1], "m": q.shape[2], "n": k.shape[2]}
        mask = "mask" if job.problem.mask else ""
        return {
            "kind": "Attention",
            "format": name_of(q.dtype),
            **sizes,
            "k": q.shape[3],
            "epilogue": mask,
        }
    product = job.product
    epilogue = ["bias"] * job.has_bias + ["residual"] * job.has_residual + [job.form.activation]
    return {
        "kind": product.kind,
        "format": "tf32" if job.tf32 else name_of(product.dtype),
        **{size: getattr(product, size) for size in ("batches", "m", "n", "k")},
        "copy_bytes": copy_bytes(product),
        "epilogue": " ".join(filter(None, epilogue)),
    }


def _rows(result):
    common = _sizes(result.job)
    for rank, (name, found) in enumerate(result.entrants.items(), 1):
        maker = next((vendor for vendor in VENDORS if name.startswith(vendor)), OURS)
        entrant, _, splits = (
            name.rpartition(" x ") if maker == OURS and " x " in name else (name, "", "")
        )
        outcome = (
            {"refusal": found} if isinstance(found, str) else {"nanoseconds": round(found * 1e9)}
        )
        yield {
            **common,
            "rank": rank,
            "maker": maker,
            "entrant": entrant,
            "splits": splits,
            **outcome,
        }


def _summary(contests):
    """The time of the products if the model chooses, if timing does, and with the libraries."""
    totals, wins = Counter(), Counter()
    for rows in contests:
        timed = [row for row in rows if "nanoseconds" in row]
        best = min(timed, key=lambda row: row["nanoseconds"])
        totals["the model's choice"] += timed[0]["nanoseconds"]
        totals["our best"] += min(row["nanoseconds"] for row in timed if row["maker"] == OURS)
        totals["the best"] += best["nanoseconds"]
        wins[best["maker"]] += 1
    times = ", ".join(f"{label} {total / 1e3:,.1f} us" for label, total in totals.items())
    winners = ", ".join(f"{maker} {count}" for maker, count in wins.most_common())
    return f"{len(contests)} new products; {times}; won by {winners}" if wins else "no new product"


def survey(cases, table, seconds):
    """Each case's rows are written as soon as it ends, or fails."""
    place, deadline = gg.CUDAPlace(0), time.monotonic() + seconds
    device = place._backend.device
    writer, written = csv.DictWriter(table, COLUMNS), 0
    writer.writeheader()
    selection.LARGE = 0  # eager cases show their small products too
    with autotune.surveying() as results:
        for name, case in cases.items():
            autotune.BUDGET = deadline - time.monotonic()
            if autotune.BUDGET <= 0:
                print(f"{name}: out of time")
                continue
            try:
                with gg.guard(place):
                    gpu_cases.first_results(case.build(gpu_cases.FULL).ours)
            finally:
                contests = [list(_rows(result)) for result in list(results.values())[written:]]
                for rows in contests:
                    written += 1
                    about = {"card": device.identity, "processors": device.processors}
                    writer.writerows({**about, "case": name, "product": written, **x} for x in rows)
                table.flush()
            print(f"{name}: {_summary(contests)}", flush=True)
            gc.collect()


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.tune", description=__doc__)
    parser.add_argument("words", nargs="*", help="take only the cases whose names have them all")
    parser.add_argument("--minutes", type=float, default=8, help="after which no contest starts")
    parser.add_argument("--table", type=Path, default=Path("bench/results/tuning.csv"))
    options = parser.parse_args(arguments)
    cases = {k: v for k, v in gpu_cases.CASES.items() if all(x in k for x in options.words)}
    if not cases:
        parser.error(f"no case has these words. The cases are: {'; '.join(gpu_cases.CASES)}")
    options.table.parent.mkdir(parents=True, exist_ok=True)
    try:
        if not autotune.is_allowed(gg.CUDAPlace(0)._backend):
            return "Tuning needs a real GPU, and deterministic mode switched off."
        with options.table.open("w", newline="") as table:
            survey(cases, table, options.minutes * 60)
    except DeviceError as error:
        return str(error)
    print(f"The table is {options.table}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
