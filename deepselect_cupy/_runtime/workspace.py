"""Lays out a call's scratch memory, as a stack."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from .._core.checks import integer
from .._core.layout import HOST, Layout, Shape, Tensor, contiguous_strides
from .._core.sizes import round_up
from .._core.symbols import apply
from .libraries import Allocator, Library

DEFAULT_BYTES = 480 << 20  # under 512 MB, even once an allocator has rounded it up
LINE = 128  # bytes; everything in the workspace starts on a cache line
Buffers = dict[str, tuple[int, str]]  # by name, the width of a row, and its dtype of four bytes


def row_bytes(words: int) -> int:
    return round_up(4 * words, LINE)


def buffer_bytes(buffers: Buffers) -> int:
    """What `Workspace.allocate` takes for each row."""
    return sum(row_bytes(width) for width, _ in buffers.values())


@contextlib.contextmanager
def memory(
    size: int, room: int, library: Library, allocator: Allocator, device: int, gpu: Any, stream: Any
) -> Iterator[int]:
    """The address of memory for the work that the block enqueues on the current stream.

    A pool keeps every size that it has served. Powers of two up to `room` bound their sum.
    """
    if device != HOST:
        if not gpu.is_capturing(stream):
            size = max(size, min(1 << (size - 1).bit_length(), room))
        elif not library.keeps_memory_for(gpu.capture_id(stream), device):
            with gpu.graph_memory(max(size, 1), stream) as address:
                yield address
            return
    address, _array = allocator((size,), (1,))
    yield address


class Workspace:
    """Once it has a limit, nothing can be taken beyond that."""

    def __init__(self, address: int, device: int) -> None:
        self.address, self.device, self.used = address, device, 0
        self.room, self._is_limited = DEFAULT_BYTES, False
        self._tops: dict[int, int] = {}  # by identity, since hashing would pin a symbol

    @property
    def peak(self) -> int | None:
        """The most bytes that were in use at once, or None if nothing was taken."""
        return apply(max, (*self._tops.values(),)) if self._tops else None

    @property
    def free(self) -> int:
        return (self.room - self.used) // LINE * LINE

    def require(self, least: int, keys: int) -> None:
        if self.room < least:
            raise ValueError(
                f"workspace_bytes is {self.room}; for {keys} keys it must be at least {least}"
            )

    def limit(self, workspace_bytes: Any) -> None:
        """Sets the limit. None stands for the default."""
        self._is_limited = True
        if workspace_bytes is not None:
            self.room = integer("workspace_bytes", workspace_bytes, 0, 2**63)

    def take(self, size: int) -> int:
        """The address of so many bytes."""
        at = self.used
        self.used += round_up(size, LINE)
        if self._is_limited and self.used > self.room:
            raise AssertionError(f"a step needs {self.used} bytes of a workspace of {self.room}")
        self._tops[id(self.used)] = self.used
        return self.address + at

    def rows(self, leading: Shape, width: int, dtype: str = "float32") -> Tensor:
        stride = row_bytes(width)
        strides = *contiguous_strides(leading, stride), 4
        layout = Layout((*leading, width), strides, dtype, 4, self.device)
        return Tensor(self.take(math.prod(leading) * stride), layout)

    def allocate(self, leading: Shape, buffers: Buffers) -> dict[str, Tensor]:
        return {name: self.rows(leading, *buffer) for name, buffer in buffers.items()}

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """What the block takes is free again after it."""
        used = self.used
        yield
        self.used = used
