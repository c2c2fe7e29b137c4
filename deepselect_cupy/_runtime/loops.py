"""Loops over the parts of a large call, which run when its program does.

Tracing would unroll a loop, and the program would then serve only that number of turns. So a loop
is one step of its program, and its body is traced into programs of its own.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from .._core.sizes import runs
from .._core.symbols import Trace, is_cached, substituted, symbols_in
from .programs import Program, replay
from .trace import Call
from .workspace import Workspace


def loop(
    call: Call, room: int, total: int, most: int, whole: int, body: Callable[..., None],
    *arguments: Any,
) -> None:  # fmt: skip
    """Calls `body(call, first, count, *arguments)` for each of `runs(total, most, whole)`.

    A turn may take `room` bytes of the workspace, which are free again after it. The body must get
    all that varies through `arguments`.
    """
    if total <= most or not call.is_traced:
        for first, count in runs(total, most, whole):
            with call.workspace.borrowed():
                body(call, first, count, *arguments)
        return
    with call.workspace.borrowed():
        arguments = call.workspace.take(room) if room else 0, room, *arguments
    form = repr(substituted(arguments, lambda symbol: b"cached" if is_cached(symbol) else b"free"))
    key, symbols = (body, call.library, call.gpu, call.device, form), list(symbols_in(arguments))
    values = tuple(filter(is_cached, symbols)), tuple(itertools.filterfalse(is_cached, symbols))
    turn = functools.partial(replay, functools.partial(_trace_turn, arguments), key)
    call.do(_run_turns, turn, total, most, whole, call.stream, *values)
    call.has_launched = True


def _run_turns(turn: Program, total: int, most: int, whole: int, stream: Any, *values: Any) -> None:
    for first, count in runs(total, most, whole):
        turn(stream, first, count, *values)


def _trace_turn(arguments: Any, key: tuple[Any, ...], stream: Any, *values: Any) -> Program:
    """`arguments` hold the symbols of the outer trace, and `values` what those stand for now."""
    body, library, gpu, device, _ = key
    call = Call(trace := Trace(), library, gpu, device, stream)
    first, count, cached, free = map(trace.parameter, ("first", "count", "cached", "free"), values)
    groups = free, trace.key(cached)
    items = [map(functools.partial(trace.item, group), itertools.count()) for group in groups]
    address, room, *arguments = substituted(arguments, lambda outer: next(items[is_cached(outer)]))
    call.workspace = Workspace(address, device)
    call.workspace.limit(room)
    body(call, first, trace.key(count), *arguments)
    return call.program(True)
