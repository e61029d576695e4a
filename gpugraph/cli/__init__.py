"""The `gpugraph` command."""

from __future__ import annotations

import argparse
import io
import math
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gpugraph
from gpugraph.backends import precision
from gpugraph.cli import _check, _convert, _demo, _doctor, _fuse_bn, _infer, _inspect, _launch, _run
from gpugraph.cli._paths import Source
from gpugraph.cli._running import GivenShape
from gpugraph.core.display import printable
from gpugraph.core.places import PLACE_NAMES, Place, default_place, named
from gpugraph.errors import Error

Parser = argparse.ArgumentParser
Runner = Callable[[argparse.Namespace], int]


def _place_name(text: str) -> str:
    if not re.fullmatch(PLACE_NAMES, text):
        raise argparse.ArgumentTypeError(f"expected cpu or cuda:N, got {text!r}")
    return text


def _place(name: str | None) -> Place:
    return default_place() if name is None else named(name)


def _shape(text: str, free: bool = False) -> GivenShape:
    name, _, lengths = text.rpartition("=")
    length = r"([1-9]\d*|-1|\?)" if free else r"[1-9]\d*"
    if not re.fullmatch(f"{length}([,x] ?{length})*", lengths):
        raise argparse.ArgumentTypeError(
            f"expected positive lengths, as in 1,3,224,224 or image=1,3,224,224, got {text!r}"
        )
    return name or None, tuple(map(int, re.split("[,x]", lengths.replace("?", "-1"))))


def _small_number(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"expected a number that is not negative, got {text!r}")


def _add_traceback(parser: Parser) -> None:
    # Accepted before or after the command's name; the later default must not undo the earlier.
    parser.add_argument(
        "--traceback",
        action="store_true",
        default=argparse.SUPPRESS,
        help="show where an error arose",
    )


def _add_place(parser: Parser) -> None:
    parser.add_argument(
        "--place", type=_place_name, help="cpu or cuda:N (default: the GPU if one works)"
    )


def _add_source(parser: Parser, metavar: str) -> None:
    parser.add_argument("source", metavar=metavar, help="a file, folder, tar or zip archive")
    for kind, what in (("model", "program"), ("params", "parameter")):
        parser.add_argument(
            f"--{kind}-filename",
            metavar="NAME",
            help=f"the {what} file, in a folder that has several",
        )


def _add_fetch(parser: Parser) -> None:
    parser.add_argument(
        "--fetch",
        action="append",
        metavar="NAME",
        help="a variable to take as an output, in place of the model's own; repeat it for several",
    )


def _add_graph(parser: Parser, purpose: str) -> None:
    parser.add_argument("--graph", metavar="FILE", help=f"{purpose}, as .svg, .png, .pdf or .dot")


def _source(args: argparse.Namespace) -> Source:
    return Source(args.source, args.model_filename, args.params_filename, vars(args).get("fetch"))


def _demo_arguments(parser: Parser) -> Runner:
    parser.add_argument("image", nargs="?", metavar="IMAGE", help="a picture (default: a cat)")
    _add_place(parser)
    return lambda args: _demo.run(args.image, _place(args.place))


def _inspect_arguments(parser: Parser) -> Runner:
    _add_source(parser, "PATH")
    parser.add_argument("--json", action="store_true", help="print one JSON object, not tables")
    parser.add_argument("--all", action="store_true", help="list every tensor and operator")
    _add_graph(parser, "draw the model")
    return lambda args: _inspect.run(_source(args), args.json, args.graph, args.all)


def _convert_arguments(parser: Parser) -> Runner:
    _add_source(parser, "SRC")
    parser.add_argument(
        "destination", metavar="DST", help="a .pdparams, .safetensors, .npz or .onnx file"
    )
    parser.add_argument(
        "--shape",
        type=lambda text: _shape(text, free=True),
        action="append",
        default=[],
        metavar="[NAME=]N,C,H,W",
        help="an ONNX input's shape, with ? for a free length; repeat it for several",
    )
    _add_fetch(parser)
    return lambda args: _convert.run(_source(args), args.destination, args.shape)


def _fuse_bn_arguments(parser: Parser) -> Runner:
    _add_source(parser, "SRC")
    parser.add_argument(
        "destination",
        metavar="DST",
        help="a folder; or a .pdmodel for a model, a .pdparams, .safetensors or .npz for weights",
    )
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--inputs", metavar="IN.npz", help="arrays to compare on, by input name")
    inputs.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="[NAME=]N,C,H,W",
        help="the shape of a seeded input; repeat it for several",
    )
    parser.add_argument(
        "--tolerance",
        type=_small_number,
        default=1e-4,
        help="the largest change allowed, relative for values above 1 (default: 1e-4)",
    )
    parser.add_argument(
        "--epsilon", type=_small_number, help="for weights without a program (default: 1e-5)"
    )
    _add_fetch(parser)
    _add_graph(parser, "draw what was folded and what was left")
    _add_place(parser)
    return lambda args: _fuse_bn.run(
        _source(args),
        args.destination,
        _fuse_bn.Options(_place(args.place), args.inputs, args.shape, args.tolerance, args.epsilon),
        args.graph,
    )


def _infer_arguments(parser: Parser) -> Runner:
    _add_source(parser, "MODEL")
    parser.add_argument("--inputs", required=True, metavar="IN.npz", help="arrays by input name")
    parser.add_argument("--outputs", required=True, metavar="OUT.npz", help="the file to write")
    _add_fetch(parser)
    _add_place(parser)
    parser.add_argument(
        "--profile",
        action="store_true",
        help="print the time of each operator, and of each kernel of the compiled model",
    )
    parser.add_argument("--trace", metavar="FILE", help="profile, and write a Chrome trace too")
    return lambda args: _infer.run(
        _source(args), args.inputs, args.outputs, _place(args.place), args.profile, args.trace
    )


def _add_program(parser: Parser, required: str = "") -> Callable[[argparse.Namespace], list[str]]:
    """The arguments of `run` and `launch`. The result reads what would follow `python`."""
    parser.usage = (
        f"%(prog)s {required}[--place PLACE] [--precision NAME] [--check-nan] "
        "(SCRIPT | -m MODULE) [ARGS ...]"
    )
    parser.add_argument(
        "--place", type=_place_name, help="cpu or cuda:N, in place of what the program asks for"
    )
    parser.add_argument(
        "--precision",
        choices=precision.CHOICES,
        metavar="NAME",
        help="float32 (the default), or tf32 or bfloat16 for a GPU's tensor cores",
    )
    parser.add_argument(
        "--check-nan", action="store_true", help="stop at the first NaN, and name its line"
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as Python does"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    def program(args: argparse.Namespace) -> list[str]:
        words: list[str] = args.program[args.program[:1] == ["--"] :]
        if not words:
            parser.error("name a script, or a module after -m")
        return ["-m", *words] if args.module else words

    return program


def _run_arguments(parser: Parser) -> Runner:
    program = _add_program(parser)
    return lambda args: _run.run(program(args), args.place, args.precision, args.check_nan)


def _rank_count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return int(text)


def _launch_arguments(parser: Parser) -> Runner:
    parser.add_argument("-n", type=_rank_count, required=True, help="the number of ranks")
    program = _add_program(parser, "-n N ")
    return lambda args: _launch.run(
        args.n, program(args), args.place, args.precision, args.check_nan
    )


def _check_arguments(parser: Parser) -> Runner:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a folder, script or notebook")
    parser.add_argument("--all", action="store_true", help="list the uses in Paddle 2 code too")
    return lambda args: _check.run(args.paths, args.all)


def _doctor_arguments(parser: Parser) -> Runner:
    return lambda args: _doctor.run()


#: Each command's name, summary and module, and the function that declares its arguments.
_COMMANDS = (
    ("demo", "classify a picture: eager, folded and compiled", _demo, _demo_arguments),
    ("run", "run an unedited Paddle 1.x program", _run, _run_arguments),
    ("launch", "run one on several data-parallel ranks", _launch, _launch_arguments),
    (
        "check",
        "list the Paddle names that a project uses and gpugraph lacks",
        _check,
        _check_arguments,
    ),
    ("inspect", "show a file's format, tensors and operators", _inspect, _inspect_arguments),
    (
        "convert",
        "write weights in another format, or a model as ONNX",
        _convert,
        _convert_arguments,
    ),
    ("fuse-bn", "fold batch norms, and check the result", _fuse_bn, _fuse_bn_arguments),
    ("infer", "run an inference model on arrays in a file", _infer, _infer_arguments),
    ("doctor", "report what was found on this machine, and check it", _doctor, _doctor_arguments),
)


def _parser() -> Parser:
    parser = Parser(
        "gpugraph",
        description=gpugraph.__doc__,
        epilog="`gpugraph COMMAND --help` has a command's options and examples.",
    )
    _add_traceback(parser)
    parser.add_argument("--version", action="version", version=f"gpugraph {gpugraph.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, module, declare in _COMMANDS:
        command = commands.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            epilog="examples:\n" + textwrap.indent(module.EXAMPLES, "  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=declare(command))
        _add_traceback(command)
    return parser


def _complain(kind: str, message: object) -> None:
    text = "\n".join(map(printable, str(message).split("\n")))
    print(f"gpugraph: {kind}: {text}", file=sys.stderr)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    _complain("warning", message)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 for an error, 2 for wrong usage."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name from a file may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if "traceback" in args:
            raise
        known = isinstance(error, Error | OSError | MemoryError)
        _complain(
            "error", (known and str(error)) or f"{error!r}; run with --traceback to see where"
        )
        return 1
    return status
