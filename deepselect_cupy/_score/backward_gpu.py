"""The launches of the indexer's backward: cuda_src/score/backward.cuh."""

import itertools
from collections.abc import Iterator
from typing import Any

from .._core.layout import Layout, Tensor
from .._core.sizes import divide_up
from .._core.symbols import apply
from .._runtime import params, tma
from .._runtime.launch import VECTOR_BYTES, Launch
from .._runtime.sources import Kernel, specialised
from .._runtime.trace import Call
from .._runtime.workspace import LINE
from . import formats
from .formats import Format
from .gpu import fields_of
from .gradients import Gradients, Upstream

_MAIN, _SCALES = "score/backward.cu", "score/backward_scales.cu"
DIMENSIONS = (64, 128, 256)  # to which vectors are padded
SPARE_BYTES = 2 * LINE  # for rounding the scratch arrays up
_CLEAR, _MAXIMA, _BOUNDS, _CONVERT = range(4)
_MOST_ROWS = 128
_TILE_KEYS, _MOST_QUERIES = (params.constant(_MAIN, n) for n in ("kTileKeys", "kMostQueries"))
_SCALING_THREADS = params.constant(_SCALES, "kThreads")
_SCANNED_KEYS = 8192  # by one warp, if the queries are too few to fill the GPU


def _fixed_bytes(dimensions: int) -> int:
    """`Shared` in backward.cu."""
    return 2 * _TILE_KEYS * dimensions + 1024


def _kernel(source: str, format: Format, dimensions: int, aligned: bool = True) -> Kernel:
    return specialised(
        source, **format.constants(), product_type=format.element, key_bytes=2 * dimensions,
        aligned=aligned, fixed_bytes=_fixed_bytes(dimensions), tiles=1, wgmma_products=False,
        thresholded=False, samples=False, paging="unknown",
    )  # fmt: skip


def kernels() -> Iterator[Kernel]:
    for shape in itertools.product((formats.BFLOAT16, formats.FLOAT16), DIMENSIONS):
        yield from (_kernel(_SCALES, *shape), _kernel(_MAIN, *shape), _kernel(_MAIN, *shape, False))


def _padded(dimensions: int) -> int:
    return next(each for each in DIMENSIONS if dimensions <= each)


def key_bytes(dimensions: int) -> int:
    """The workspace for each key: its sums and its bound, and room for a sequence's maxima."""
    return 4 * _padded(dimensions) + 8 + VECTOR_BYTES


def _block(heads: int, indexed: bool, dimensions: int, most_bytes: int) -> tuple[int, int, int]:
    """A block's rows, threads and shared memory: as many rows as fit."""
    most = min(_MOST_ROWS, heads * (1 if indexed else _MOST_QUERIES - 1))
    for rows in (min(most, each) for each in (128, 64)):
        warps, queries = divide_up(rows, 16), 1 if indexed else divide_up(rows, heads) + 1
        size = _fixed_bytes(dimensions) + 32 * warps * (dimensions + _TILE_KEYS)
        if (size := size + 4 * (_TILE_KEYS + 8) * queries) <= most_bytes:
            break
    return rows, 32 * warps, size


def _scratch(call: Call, sequences: int, keys: int, each: int) -> Tensor:
    layout = Layout((sequences, keys), (keys * each, each), "uint8", 1, call.device)
    return Tensor(call.workspace.take(sequences * keys * each), layout)


def backward(call: Call, upstream: Upstream, gradients: Gradients) -> None:
    scoring, keys, limits = upstream.scoring, upstream.keys, call.gpu.limits
    sequences, queries, heads, items = scoring.q.shape
    dimensions, warps = _padded(items), _SCALING_THREADS // 32
    fields = fields_of(scoring) | gradients._asdict() | {
        "grad": upstream.grad, "first_key": upstream.first_key, "slab_keys": keys,
        "sums": _scratch(call, sequences, keys, 4 * dimensions),
        "bounds": _scratch(call, sequences, keys, 8),
        "maxima": _scratch(call, sequences, 1, VECTOR_BYTES),
    }  # fmt: skip

    def launch(made: Launch, **more: Any) -> None:
        call.launch(made, params.declared("BackwardParams").pack(fields | more))

    def scale(stage: int, blocks: int, splits: int = 1) -> None:
        kernel = _kernel(_SCALES, scoring.format, dimensions)
        launch(Launch(kernel, blocks * splits, _SCALING_THREADS, 0), stage=stage, splits=splits)

    by_keys = sequences * divide_up(apply(max, keys, 1), warps)
    scale(_CLEAR, by_keys)
    if queries and heads:
        by_queries = divide_up(sequences * queries, warps)
        idle = 4 * limits.multiprocessors // by_queries
        splits = apply(max, 1, apply(min, idle, upstream.grad.shape[2] // _SCANNED_KEYS))
        scale(_MAXIMA, by_queries, splits)
        scale(_BOUNDS, by_queries, splits)
        rows, threads, size = _block(int(heads), scoring.indexed, dimensions, limits.shared_bytes)
        groups, shared = (sequences * queries, 1) if scoring.indexed else (sequences, queries)
        blocks = divide_up(shared * heads, rows)
        aligned = tma.can_read(scoring.q) and tma.can_read(scoring.k) and bool(items % 8 == 0)
        made = Launch(
            _kernel(_MAIN, scoring.format, dimensions, aligned), groups * blocks, threads, size
        )
        launch(made, group_blocks=blocks, block_rows=rows)
    scale(_CONVERT, by_keys)
