"""What a planner needs to know of a GPU, and what it decides."""

import functools
from typing import NamedTuple

import numpy as np

from .._core.sizes import divide_up
from .sources import Kernel

VECTOR_BYTES = 16
WGMMA_CAPABILITY = 90  # no later GPU has that instruction


class Limits(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    max_cluster: int  # 1 without clusters


H100 = Limits(90, 132, 232448, 16)


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int = 1
    overlaps: bool = True  # by PDL, which adds 0.2 microseconds after a kernel that does not use it

    def __str__(self) -> str:
        constants = " ".join(f"{name}={value}" for name, value in self.kernel.constants().items())
        return (
            f"{self.kernel.source}: {self.blocks} blocks of {self.threads} threads, in clusters of "
            f"{self.cluster}, {self.shared_bytes} bytes of shared memory ({constants})"
        )


class Blocks(NamedTuple):
    """How a kernel's blocks work."""

    threads: int
    resident: int  # on a multiprocessor at once
    tile_keys: int
    start: float  # a block takes as long to start as to score so many tiles
    most_tiles: int  # small blocks let the hardware balance ragged windows and uneven bandwidth


@functools.lru_cache(maxsize=4096)
def best_splits(units: int, tiles: int, blocks: Blocks, multiprocessors: int) -> int:
    """How many blocks share the same queries' columns, so that the last wave is nearly full."""
    at_once, least = blocks.resident * multiprocessors, max(1, divide_up(tiles, blocks.most_tiles))
    splits = np.arange(least, least + at_once + 1)
    durations = -(-units * splits // at_once) * (blocks.start - -tiles // splits)
    return least + int(durations.argmin())
