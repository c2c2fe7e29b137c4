"""Runs an operation once on symbols, and gives a program for all calls that decide alike."""

import contextlib
import functools
import numbers
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import aliasing, codegen
from .._core.layout import Layout, Tensor, View, contiguous_strides
from .._core.symbols import Trace, Untraced, value_of
from .launch import Launch
from .libraries import Library, library_of
from .programs import Program
from .workspace import Workspace, memory

# Stands in for the address of memory that is yet to be allocated. It is as well aligned.
_UNALLOCATED = 1 << 60

Operation = Callable[..., Any]  # takes a Call, and the scalars by name


def _print(launch: Launch) -> None:
    print(f"deepselect_cupy: {launch}", file=sys.stderr)


def _note_write(array: Any) -> None:
    library_of("", array).note_write(array)


class _Arrays(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise TypeError(f"{name} is a NoneType; it must be an array")


class Call:
    """What an operation sees of its arrays, and the steps that it may take.

    Addresses, sizes, strides and numbers are symbols: see _core/symbols.py. No step happens until
    the operation has returned, so an error in it leaves everything as it was.
    """

    def __init__(
        self, trace: Trace, library: Library, gpu: Any, device: int, stream: int | None
    ) -> None:
        """`gpu` is None on the host."""
        self._trace, self.library, self.gpu, self.device = trace, library, gpu, device
        self.stream: int = trace.parameter("stream", stream)
        self.workspace = Workspace(trace.scoped(_UNALLOCATED), device)
        self._made: dict[str, Any] = {}
        self._kernels: list[Any] = []
        self.is_traced, self.has_launched = not isinstance(trace, Untraced), False

    def run(
        self, operation: Operation, arrays: dict[str, Any], views: list[View],
        scalars: dict[str, Any],
    ) -> Any:  # fmt: skip
        """There is a view for each array that is not None."""
        trace, item = self._trace, self._trace.item
        names = [name for name, array in arrays.items() if array is not None]
        # A trace lasts until the collector runs, so it must keep none of the caller's memory.
        if self.is_traced:
            arrays, views = dict.fromkeys(arrays), [(*view[:2], None) for view in views]
        self._given, all_views = trace.parameter("arrays", arrays), trace.parameter("views", views)
        all_scalars = trace.parameter("scalars", scalars)
        scalars = {name: self._scalar(item(all_scalars, name)) for name in scalars}
        self.arrays = _Arrays({n: self._tensor(item(all_views, i)) for i, n in enumerate(names)})
        result = operation(self, **scalars)
        if (size := self.workspace.peak) is not None:
            allocator = self.library.allocator("uint8", self.device)
            where = self.library, allocator, self.device, self.gpu, self.stream
            trace.enclose(memory, size, self.workspace.room, *where)
        return result

    def _scalar(self, symbol: Any) -> Any:
        """A number stays a symbol. The program is for just this value of anything else."""
        value, guard = value_of(symbol), self._trace.guard
        if isinstance(value, bool | np.bool_) or not isinstance(
            value, numbers.Real | np.generic | str
        ):
            guard("{} is {}", symbol, value)
            return value
        guard("type({}) is {}", symbol, type(value))
        if not isinstance(value, str):
            return self._trace.key(symbol) if isinstance(value, numbers.Integral) else symbol
        guard("{} == {}", symbol, value)
        return value

    def _tensor(self, view: Any) -> Tensor:
        trace, item = self._trace, self._trace.item
        layout = trace.key(item(view, 1))
        now: Layout = value_of(layout)
        form = "{0}[2:] == {1} and len({0}[0]) == {2}"
        trace.guard(form, layout, now[2:], len(now.shape))
        shape, strides = (
            tuple(item(item(layout, field), axis) for axis in range(len(now.shape)))
            for field in (0, 1)
        )
        return Tensor(item(view, 0), now._replace(shape=shape, strides=strides))

    def current(self, function: Callable[[], Any]) -> Any:
        """What a function without effects gives at the time of each call."""
        return self._trace.expression(function(), "{}()", function)

    def do(self, function: Callable[..., Any], *arguments: Any, stand_in: Any = None) -> Any:
        """Adds any step. Its result may only be passed to later steps, or returned."""
        return self._trace.step(function, *arguments, stand_in=stand_in)

    def will_write(self, outputs: tuple[str, ...], in_place: str | None = None) -> None:
        """Refuses given `outputs` that overlap another array. One may be the array `in_place`."""
        for output, other in aliasing.suspects(self.arrays, outputs):
            if other[0] != in_place or not aliasing.coincide(output[1], other[1]):
                self.do(aliasing.check, output, other)
        for name in filter(self.arrays.__contains__, outputs):
            self.do(_note_write, self.result(name))

    def output(self, name: str, layout: Layout) -> Tensor:
        """The caller's array of this name, or else a new contiguous one."""
        if name in self.arrays:
            return self.arrays[name]
        allocator = self.library.allocator(layout.dtype, self.device)
        shape = layout.shape, contiguous_strides(layout.shape, 1)
        made = self.do(allocator, *shape, stand_in=(_UNALLOCATED, None))
        self._made[name] = self._trace.item(made, 1)
        return Tensor(self._trace.item(made, 0), layout)

    def result(self, name: str) -> Any:
        """An `output` as the caller gets it, once the steps so far are enqueued; or None."""
        if name in self.arrays:
            return self._trace.item(self._given, name)
        if name not in self._made or not self.library.converts_results:
            return self._made.get(name)
        return self.do(self.library.result, self._made[name], self.result(next(iter(self.arrays))))

    def launch(self, launch: Launch, params: bytes) -> None:
        if os.environ.get("DEEPSELECT_PRINT_PLAN"):
            self.do(_print, launch)
        self.do(self.gpu.launch, launch, params, self.stream)
        self._kernels.append(value_of(launch.kernel))
        self.has_launched = True

    def program(self, result: Any) -> Program:
        if self._kernels:
            self.gpu.compile(self._kernels)
        return codegen.function(self._trace, result)


def trace_call(
    key: tuple[Any, ...], stream: int | None, arrays: dict[str, Any], views: list[View],
    scalars: dict[str, Any],
) -> Program:  # fmt: skip
    """The key starts with the operation, the library and the GPU."""
    operation, library, gpu = key[:3]
    if os.environ.get("DEEPSELECT_UNTRACED"):
        return functools.partial(_run_untraced, operation, library, gpu)
    call = Call(Trace(), library, gpu, views[0][1].device, stream)
    return call.program(call.run(operation, arrays, views, scalars))


def _run_untraced(
    operation: Operation, library: Library, gpu: Any, stream: int | None, arrays: dict[str, Any],
    views: list[View], scalars: dict[str, Any],
) -> Any:  # fmt: skip
    """The first run finds any error, and how much workspace the second one needs."""
    place = library, gpu, views[0][1].device, stream
    Call(first := Untraced(), *place).run(operation, arrays, views, scalars)
    with first.scope or contextlib.nullcontext(0) as address:
        return Call(Untraced(address), *place).run(operation, arrays, views, scalars)
