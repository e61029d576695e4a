"""`python -m paddle.distributed.launch`: `gpugraph launch`, with Paddle's options."""

from __future__ import annotations

import argparse
import os
from typing import NoReturn

from gpugraph.core.places import CUDAPlace, forced, gpu_count
from gpugraph.errors import Error
from gpugraph.porting import launching


def launch() -> NoReturn:
    """Start one rank for each GPU that is selected, or that there is."""
    parser = argparse.ArgumentParser("python -m paddle.distributed.launch")
    parser.add_argument("--selected_gpus", help="such as 0,1 (default: all)")
    parser.add_argument("--log_dir", help="a folder for each rank's output, workerlog.N")
    parser.add_argument("--cluster_node_ips", default="", help="at most one")
    for name in ("node_ip", "started_port", "print_config", "log_level"):
        parser.add_argument(f"--{name}", help="has no effect: MPI connects the ranks")
    parser.add_argument("--use_paddlecloud", action="store_true", help="has no effect")
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if "," in args.cluster_node_ips:
        parser.error("for several machines, use `mpiexec ... gpugraph run SCRIPT`")
    gpus = [n.strip() for n in args.selected_gpus.split(",")] if args.selected_gpus else []
    if gpus and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        # Paddle's numbers are the machine's, and CUDA's those of the visible list.
        if not set(gpus) <= set(numbers := visible.split(",")):
            parser.error(f"--selected_gpus must be among CUDA_VISIBLE_DEVICES, {visible}")
        gpus = [str(numbers.index(n)) for n in gpus]
    if not all(n.isdecimal() for n in gpus):
        parser.error(f"--selected_gpus takes numbers, as in 0,1, not {args.selected_gpus!r}")
    gpus = gpus or [str(n) for n in range(gpu_count())]
    if not gpus:
        parser.error("no GPU works here: use `gpugraph launch -n N --place cpu SCRIPT`")
    os.environ[launching.GPUS_VARIABLE] = ",".join(gpus)
    os.environ[launching.LOGS_VARIABLE] = args.log_dir or ""
    # Under `--place cuda`, all ranks would otherwise take that one GPU.
    place = ["--place", "cuda"] if isinstance(forced(), CUDAPlace) and len(gpus) > 1 else []
    try:
        launching.start(len(gpus), [*place, args.training_script, *args.training_script_args])
    except Error as error:
        parser.exit(1, f"gpugraph: error: {error}\n")


if __name__ == "__main__":
    launch()
