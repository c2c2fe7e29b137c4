"""Keeps the programs that have been traced, and finds one that serves a call."""

import os
import sys
from collections.abc import Callable
from typing import Any

from .._core import codegen

Program = Callable[..., Any]  # it gives None, and takes no step, unless it serves its arguments

_MOST_PROGRAMS = 64  # for one key
# A key starts with the function that was traced. The program that was used last comes first.
programs: dict[tuple[Any, ...], tuple[Program, ...]] = {}


def replay(trace: Callable[..., Program], key: tuple[Any, ...], *arguments: Any) -> Any:
    """Runs a program of the key on the arguments. `trace(key, *arguments)` makes a missing one."""
    known = programs.get(key, ())
    for program in known:
        if (result := program(*arguments)) is not None:
            break
    else:
        program = trace(key, *arguments)
        if os.environ.get("DEEPSELECT_PRINT_TRACES") and not os.environ.get("DEEPSELECT_UNTRACED"):
            why = codegen.failed_guard(known[0], *arguments) if known else "its first such call"
            heading = f"deepselect_cupy: traced {key[0]} for: {why}"
            print(heading, *codegen.source(program), sep="\n", file=sys.stderr)
        result = program(*arguments)
        assert result is not None, "a program must serve the call that it was traced on"
    if not known or program is not known[0]:
        programs[key] = (program, *(p for p in known if p is not program))[:_MOST_PROGRAMS]
    return result
