"""The `deepselect` command."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .. import __version__
from .._bench import scores
from .._core.checks import FLOATS
from . import bench, info, warmup


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _count(text: str) -> int:
    digits, scale = text, 1
    if text[-1:].upper() in ("K", "M"):
        digits, scale = text[:-1], 1024 if text[-1] in "kK" else 1024 * 1024
    if not digits.isdecimal() or not 0 < int(digits) * scale < 2**31:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a count from 1 to 2**31 - 1, like 512 or 128K"
        )
    return int(digits) * scale


def _capability(text: str) -> int:
    if not (match := re.fullmatch(r"sm_(\d+)a?", text)) or int(match[1]) < 80:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an architecture from sm_80 on, like sm_90"
        )
    return int(match[1])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="deepselect", description="Exact top-k on NVIDIA GPUs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="{bench,info,warmup}")

    add = commands.add_parser(
        "bench", help="check and time the workloads beside other libraries"
    ).add_argument
    add(
        "--workload",
        choices=[*bench.WORKLOADS, "all"],
        nargs="+",
        help="default: indexer and sampling; with --dtype or --scores, the one of that dtype",
    )
    add("--dtype", choices=FLOATS, help="default: the workload's, or the file's")
    add("--batch", type=_count, nargs="+", metavar="ROWS")
    add("--length", type=_count, nargs="+", metavar="COLUMNS", help="such as 16K 128K 1M")
    add("-k", "--k", "--topk", type=_count, nargs="+", help="default: the workload's")
    add("--heads", type=_count, default=64, help="for prefill, decode and step; default: 64")
    add("--dimension", type=_count, default=128, help="for knn; default: 128")
    add("--distribution", choices=list(scores.DISTRIBUTIONS), help="default: normal")
    add(
        "--scores",
        type=Path,
        metavar="FILE",
        help="your own scores: a .npy of shape [..., n]; any other dtype than those needs --dtype",
    )
    add(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the figures to FILE, or print them in place of the table",
    )
    add(
        "--plot",
        nargs="?",
        const=Path("bandwidth.png"),
        type=Path,
        metavar="FILE",
        help="default: bandwidth.png",
    )

    add = commands.add_parser(
        "info", help="versions, the GPU, and the plan for a shape"
    ).add_argument
    add("--dtype", choices=FLOATS, default="bfloat16")
    add("--batch", type=_count, default=64, metavar="ROWS")
    add("--length", type=_count, default=131072, metavar="COLUMNS")
    add("-k", "--k", "--topk", type=_count, default=512)
    add("--sorted", action="store_true")

    add = commands.add_parser("warmup", help="compile the kernels ahead of serving").add_argument
    add("--dtype", choices=FLOATS, nargs="+", default=FLOATS, help="default: all")
    add("--arch", type=_capability, nargs="+", help="such as sm_90; default: this machine's GPU")
    add(
        "--only",
        choices=list(warmup.FUNCTIONS),
        nargs="+",
        metavar="FUNCTION",
        help=f"any of {', '.join(warmup.FUNCTIONS)}",
    )
    add(
        "--out", type=Path, metavar="DIR", help="for DEEPSELECT_KERNELS to name; default: the cache"
    )
    add("--nan-last", action="store_true", help='has no effect: nan_rank="last" is always in')
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    command = {"bench": bench.run, "info": info.run, "warmup": warmup.run}[arguments.command]
    try:
        return command(arguments)
    except (ValueError, OSError, MemoryError, ImportError) as error:
        print(f"deepselect {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
