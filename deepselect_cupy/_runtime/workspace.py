"""Lays out a call's scratch memory, as a stack."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from .._core.layout import Layout, Shape, Tensor
from .._core.sizes import round_up
from .._core.symbols import apply
from .libraries import Allocator

LINE = 128  # bytes; everything in the workspace starts on a cache line


def row_bytes(words: int) -> int:
    return round_up(4 * words, LINE)


@contextlib.contextmanager
def memory(size: int, allocator: Allocator, gpu: Any, stream: int | None) -> Iterator[int]:
    """The address of memory for the work that the block enqueues on the current stream.

    With a `gpu`, a graph that is being captured there gets memory of its own.
    """
    if gpu and gpu.is_capturing(stream):
        with gpu.graph_memory(max(size, 1), stream) as address:
            yield address
    else:
        address, _array = allocator((size,), (1,))
        yield address


class Workspace:
    def __init__(self, address: int, device: int) -> None:
        self.address, self.device, self.used = address, device, 0
        self._tops: dict[int, int] = {}  # by identity, since hashing would pin a symbol

    @property
    def peak(self) -> int | None:
        """None if nothing was taken."""
        return apply(max, (*self._tops.values(),)) if self._tops else None

    def take(self, size: int) -> int:
        """The address of so many bytes."""
        at = self.used
        self.used += round_up(size, LINE)
        self._tops[id(self.used)] = self.used
        return self.address + at

    def rows(self, leading: Shape, width: int, dtype: str = "float32") -> Tensor:
        rows, stride = math.prod(leading), row_bytes(width)
        layout = Layout((rows, width), (stride, 4), dtype, 4, self.device)
        return Tensor(self.take(rows * stride), layout).split(leading)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """What the block takes is free again after it."""
        used = self.used
        yield
        self.used = used
