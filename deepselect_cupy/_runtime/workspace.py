"""Lays out a call's scratch memory, as a stack."""

import contextlib
import math
from collections.abc import Iterator

from .._core.layout import Layout, Shape
from .._topk.plan import round_up
from .program import SCRATCH, Tensor

LINE = 128  # bytes; everything in the workspace starts on a cache line


def row_bytes(words: int) -> int:
    return round_up(4 * words, LINE)


class Workspace:
    def __init__(self, room: int, device: int) -> None:
        self.peak = self._used = 0
        self._room, self.device = room, device

    @property
    def free(self) -> int:
        return self._room - self._used

    def take(self, size: int) -> int:
        """The symbol of so many bytes."""
        at = self._used
        self._used += round_up(size, LINE)
        self.peak = max(self.peak, self._used)
        assert self.peak <= self._room
        return SCRATCH + at

    def rows(self, leading: Shape, width: int, dtype: str = "float32") -> Tensor:
        rows, stride = math.prod(leading), row_bytes(width)
        layout = Layout((rows, width), (stride, 4), dtype, 4, self.device)
        return Tensor(self.take(rows * stride), layout).split(leading)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """What the block takes is free again after it."""
        used = self._used
        yield
        self._used = used
