"""Chooses a scoring kernel and its grid. It is pure."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._core.checks import FLOATS
from .._core.sizes import divide_up, round_up
from .._core.symbols import apply
from .._runtime.launch import Launch, Limits

PAGE_KEYS = 64
METRICS = ("ip", "cosine", "l2")
SM90_HEADS, SM90_DIMENSION = (32, 64), 128
SM90_OPERANDS = {"": ("float8_e4m3fn", "bfloat16"), "knn": ("bfloat16", "float16")}
_SETS = 4  # of 128 heads, in a block with many queries
KNN_GROUP_QUERIES, KNN_TILE_KEYS = 64, 256
_SIMT_KNN_QUERIES = (4, 64)
_ANY = 1 << 30


class ScoreKernel(NamedTuple):
    family: str
    operand: str
    thresholded: bool = False
    queries: int = 1  # in a block
    heads: int = 0  # 0 for any
    metric: str = ""

    @property
    def source(self) -> str:
        return f"score/{self.family}.cu"

    def constants(self) -> dict[str, int | str]:
        return self._asdict() | {"shared_bytes": shared_bytes(self)}


class ScoreProblem(NamedTuple):
    metric: str  # empty for the indexer
    operand: str
    sequences: int
    queries: int  # in each sequence
    heads: int
    dimension: int
    columns: int
    aligned: bool  # each key and head is contiguous, and starts on a vector boundary
    thresholded: bool
    windowed: bool


def shared_bytes(kernel: ScoreKernel) -> int:
    """Enough for the kernel's `Shared`, as it checks when it compiles."""
    if kernel.family == "sm90_indexer":
        slabs = 2 if kernel.operand == "bfloat16" else 1
        rows = 8 * PAGE_KEYS + kernel.queries * kernel.heads * slabs
        return 128 * rows + ((64 // slabs if kernel.thresholded else 4) + 3 << 10)
    return {"sm90_knn": 225, "simt_knn": 41, "simt_indexer": 8, "norms": 0}[kernel.family] << 10


def block_queries(metric: str, heads: int) -> int:
    """A multiple of this many queries leaves no tensor-core block partly idle."""
    if metric:
        return 2 * KNN_GROUP_QUERIES
    return _SETS * 128 // int(heads) if heads in SM90_HEADS else 1


def kernels() -> Iterator[ScoreKernel]:
    """Every kernel that `plan` can choose, and those for the metrics' terms."""
    for operand, thresholded in itertools.product(SM90_OPERANDS[""], (False, True)):
        yield ScoreKernel("simt_indexer", operand, thresholded)
        for heads in SM90_HEADS:
            yield ScoreKernel("sm90_indexer", operand, thresholded, block_queries("", heads), heads)
            if not thresholded:
                yield from (
                    ScoreKernel("sm90_indexer", operand, thresholded, n // heads, heads)
                    for n in (64, 128)
                )
    for operand, metric, thresholded in itertools.product(FLOATS, METRICS, (False, True)):
        for queries in _SIMT_KNN_QUERIES:
            yield ScoreKernel("simt_knn", operand, thresholded, queries, metric=metric)
        if operand in SM90_OPERANDS["knn"]:
            yield ScoreKernel(
                "sm90_knn", operand, thresholded, block_queries(metric, 1), metric=metric
            )
        if metric != "ip" and not thresholded:
            yield ScoreKernel("norms", operand, metric=metric)


class _Blocks(NamedTuple):
    """How a kernel's blocks work."""

    threads: int
    resident: int  # on a multiprocessor at once
    tile_keys: int
    start: float  # a block takes as long to start as to score so many tiles
    most_tiles: int  # small blocks let the hardware balance ragged windows and uneven bandwidth


def _kernel(problem: ScoreProblem, limits: Limits) -> tuple[ScoreKernel, _Blocks]:
    metric, operand, _, queries, heads, dimension, _, aligned, thresholded, windowed = problem
    hopper = limits.capability == 90 and aligned and operand in SM90_OPERANDS[metric and "knn"]
    if metric and hopper:
        kernel = ScoreKernel(
            "sm90_knn", operand, thresholded, block_queries(metric, 1), metric=metric
        )
        # A pass with windows is a recovery, whose blocks as a rule only start and leave.
        streams = queries <= KNN_GROUP_QUERIES and not thresholded and not windowed
        most = max(1, 512 // dimension) if streams else _ANY
        return kernel, _Blocks(384, 1, KNN_TILE_KEYS, 512 / dimension, most)
    if metric:
        few, many = _SIMT_KNN_QUERIES
        each = few if queries <= 3 * few else many
        kernel = ScoreKernel("simt_knn", operand, thresholded, each, metric=metric)
        return kernel, _Blocks(256, 2, 256, 0.1, _ANY)
    if not (hopper and heads in SM90_HEADS and dimension == SM90_DIMENSION):
        return ScoreKernel("simt_indexer", operand, thresholded), _Blocks(256, 4, 256, 0.1, 16)
    heads = int(heads)
    if queries <= 128 // heads and not thresholded:
        kernel = ScoreKernel(
            "sm90_indexer", operand, thresholded, int(round_up(queries * heads, 64) // heads), heads
        )
        return kernel, _Blocks(384, 2, PAGE_KEYS, 3, 128)
    kernel = ScoreKernel("sm90_indexer", operand, thresholded, block_queries(metric, heads), heads)
    return kernel, _Blocks(128 * _SETS + 128, 1, PAGE_KEYS, 6, 384)


@functools.lru_cache(maxsize=4096)
def _splits(units: int, tiles: int, blocks: _Blocks, multiprocessors: int) -> int:
    """How many blocks share the same queries' columns, so that the last wave is nearly full."""
    at_once, least = blocks.resident * multiprocessors, max(1, divide_up(tiles, blocks.most_tiles))
    splits = np.arange(least, least + at_once + 1)
    durations = -(-units * splits // at_once) * (blocks.start - -tiles // splits)
    return least + int(durations.argmin())


def plan(problem: ScoreProblem, limits: Limits) -> tuple[ScoreKernel, Launch, int]:
    """The kernel, its launch, and its splits."""
    kernel, blocks = _kernel(problem, limits)
    units = problem.sequences * divide_up(problem.queries, kernel.queries)
    tiles = divide_up(problem.columns, blocks.tile_keys)
    splits = apply(_splits, units, tiles, blocks, limits.multiprocessors)
    return kernel, Launch(kernel, units * splits, blocks.threads, shared_bytes(kernel)), splits
