"""Chooses a scoring kernel and its grid. It is pure."""

import functools
from typing import NamedTuple

from ._plan import Launch, Limits, ScoreKernel, divide_up, round_up
from ._scoring import PAGE_KEYS

TENSOR_HEADS, TENSOR_DIMENSION = (32, 64), 128
_WARPGROUPS = 3
_PLAIN_THREADS, _PLAIN_SHARED_BYTES = 256, 128 * 16 * 4
_START_TILES = 6  # a tensor-core block takes as long to start as to score this many tiles
_MOST_TILES = 384  # in a block, so that the hardware can balance ragged and causal windows


class ScoreProblem(NamedTuple):
    operand_bytes: int
    sequences: int
    queries: int  # in each sequence
    heads: int
    dimension: int
    columns: int
    aligned: bool  # each key and head is contiguous, and starts on a vector boundary


def tensor_shared_bytes(kernel: ScoreKernel) -> int:
    """The size of `Shared` in tensor_scores.cu."""
    stages = 12 // kernel.operand_bytes
    rows = stages * PAGE_KEYS + kernel.groups * 128
    return round_up(rows * 128 * kernel.operand_bytes + stages * (4 * PAGE_KEYS + 20), 1024)


def block_queries(heads: int) -> int:
    """A multiple of this many queries leaves no tensor-core block partly idle."""
    return _WARPGROUPS * 128 // heads if heads in TENSOR_HEADS else 1


def _splits(units: int, tiles: int, limits: Limits) -> int:
    """Into how many blocks to cut each unit's tiles, so that the last wave is nearly full."""
    least = max(1, divide_up(tiles, _MOST_TILES))

    def duration(splits: int) -> int:
        waves = divide_up(units * splits, limits.multiprocessors)
        return waves * (divide_up(tiles, splits) + _START_TILES)

    return min(range(least, least + limits.multiprocessors + 1), key=duration)


@functools.lru_cache(maxsize=4096)
def plan(problem: ScoreProblem, limits: Limits) -> tuple[Launch, int]:
    """The launch, and how many blocks share the columns of the same queries."""
    operand_bytes, sequences, queries, heads, dimension, columns, aligned = problem
    if (
        limits.capability == 90
        and aligned
        and heads in TENSOR_HEADS
        and dimension == TENSOR_DIMENSION
    ):
        groups = _WARPGROUPS if queries > 128 // heads else 1
        kernel = ScoreKernel("tensor_scores", operand_bytes, heads, groups)
        units = sequences * divide_up(queries, groups * 128 // heads)
        splits = _splits(units, divide_up(columns, PAGE_KEYS), limits)
        return Launch(
            kernel, units * splits, 128 * _WARPGROUPS + 32, tensor_shared_bytes(kernel), 1
        ), splits
    rows = sequences * queries
    splits = min(divide_up(columns, _PLAIN_THREADS), divide_up(16 * limits.multiprocessors, rows))
    kernel = ScoreKernel("plain_scores", operand_bytes)
    return Launch(kernel, rows * splits, _PLAIN_THREADS, _PLAIN_SHARED_BYTES, 1), splits
