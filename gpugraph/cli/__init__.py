"""The `gpugraph` command."""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import gpugraph
from gpugraph.cli import _demo, _doctor
from gpugraph.core.places import CPUPlace, CUDAPlace, Place, default_place
from gpugraph.errors import Error


def _place_name(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"expected cpu or cuda:N, got {text!r}")
    return text


def _place(name: str | None) -> Place:
    if name is None:
        return default_place()
    return CPUPlace() if name == "cpu" else CUDAPlace(int(name.partition(":")[2] or 0))


def _parser() -> argparse.ArgumentParser:
    # Accepted before or after the command's name; the later default must not undo the earlier.
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "--traceback",
        action="store_true",
        default=argparse.SUPPRESS,
        help="show where an error arose",
    )
    parser = argparse.ArgumentParser("gpugraph", description=gpugraph.__doc__, parents=[common])
    parser.add_argument("--version", action="version", version=f"gpugraph {gpugraph.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = commands.add_parser(
        "demo",
        parents=[common],
        help="classify a picture with ResNet-50: eager, folded and compiled",
        description=_demo.__doc__,
        epilog="example: gpugraph demo photo.jpg --place cuda:0",
    )
    demo.add_argument("image", nargs="?", metavar="IMAGE", help="a picture (default: a cat)")
    demo.add_argument(
        "--place", type=_place_name, help="cpu or cuda:N (default: the GPU if one works)"
    )
    demo.set_defaults(run=lambda args: _demo.run(args.image, _place(args.place)))

    doctor = commands.add_parser(
        "doctor",
        parents=[common],
        help="report what was found on this machine, and check it",
        description=_doctor.__doc__,
    )
    doctor.set_defaults(run=lambda args: _doctor.run())
    return parser


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"gpugraph: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 for an error, 2 for wrong usage."""
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = args.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if "traceback" in args:
            raise
        known = isinstance(error, Error | OSError)
        text = error if known else f"{error!r}; run with --traceback to see where"
        print(f"gpugraph: error: {text}", file=sys.stderr)
        return 1
    return status
