"""The launches of the indexer's backward: cuda_src/score/backward.cuh."""

import itertools
from collections.abc import Iterator
from typing import Any

from .._core.layout import Layout, Tensor
from .._core.sizes import divide_up, round_up
from .._core.symbols import apply
from .._runtime import params, tma
from .._runtime.launch import VECTOR_BYTES, Launch, Limits
from .._runtime.sources import Kernel, specialised
from .._runtime.trace import Call
from .._runtime.workspace import LINE
from . import formats, tensor_plan
from .formats import Format
from .gpu import fields_of
from .gradients import Gradients, Upstream
from .scoring import Scoring

_TILES, _SCALES = "score/backward_tiles.cuh", "score/backward_scales.cu"
_SM80, _SM90 = "score/sm80_backward.cu", "score/sm90_backward.cu"
DIMENSIONS = (64, 128, 256)  # to which vectors are padded
SPARE_BYTES = 2 * LINE  # for rounding the scratch arrays up
_CLEAR, _MAXIMA, _BOUNDS, _CONVERT = range(4)
# The heads in a block. On an H100, 2048 queries on 4096 keys take 1.75 ms, and 2.49 ms with 64.
_MOST_ROWS = 128
_TILE_KEYS, _MOST_QUERIES = (params.constant(_TILES, n) for n in ("kTileKeys", "kMostQueries"))
_SCALING_THREADS = params.constant(_SCALES, "kThreads")
# The keys that one warp scans, if the queries are too few to fill the GPU. 8 queries on 128K keys
# take 8.7 ms, and 9.9 ms with a warp for each query.
_SCANNED_KEYS = 8192


def _fixed_bytes(dimensions: int) -> int:
    """`Shared` in backward_tiles.cuh."""
    return 2 * _TILE_KEYS * dimensions + 1024


def _kernel(source: str, format: Format, dimensions: int, aligned: bool = True) -> Kernel:
    return specialised(
        source, **format.constants(), product_type=format.element, key_bytes=2 * dimensions,
        aligned=aligned, fixed_bytes=_fixed_bytes(dimensions), tiles=1, wgmma_products=False,
        thresholded=False, samples=False, paging="unknown",
    )  # fmt: skip


def kernels() -> Iterator[Kernel]:
    for shape in itertools.product((formats.BFLOAT16, formats.FLOAT16), DIMENSIONS):
        yield from (_kernel(source, *shape) for source in (_SCALES, _SM80, _SM90))
        yield _kernel(_SM80, *shape, aligned=False)


def _padded(dimensions: int) -> int:
    return next(each for each in DIMENSIONS if dimensions <= each)


def key_bytes(dimensions: int) -> int:
    """The workspace for each key: its sums and its bound, and room for a sequence's maxima."""
    return 4 * _padded(dimensions) + 8 + VECTOR_BYTES


def _tiles(scoring: Scoring, limits: Limits) -> tuple[Launch, dict[str, int]]:
    """The launch of backward_tiles.cuh, and its own fields. A block has as many rows as fit."""
    (sequences, queries, heads, items), indexed = scoring.q.shape, scoring.indexed
    aligned = tma.can_read(scoring.q) and tma.can_read(scoring.k) and bool(items % 8 == 0)
    wgmma = aligned and tensor_plan.has_wgmma(limits)
    heads, dimensions = int(heads), _padded(items)
    for most in (_MOST_ROWS, _MOST_ROWS // 2):
        rows = min(most, heads * (1 if indexed else _MOST_QUERIES - 1))
        padded, sharing = (
            round_up(rows, 64 if wgmma else 16),
            1 if indexed else divide_up(rows, heads) + 1,
        )
        size = _fixed_bytes(dimensions) + 2 * padded * (dimensions + _TILE_KEYS)
        if (size := size + 4 * (_TILE_KEYS + 8) * sharing) <= limits.shared_bytes:
            break
    groups, each = (sequences * queries, heads) if indexed else (sequences, queries * heads)
    blocks = divide_up(each, rows)
    kernel = _kernel(_SM90 if wgmma else _SM80, scoring.format, dimensions, aligned)
    return Launch(kernel, groups * blocks, 2 * padded, size), {
        "group_blocks": blocks,
        "block_rows": rows,
    }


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
        made, own = _tiles(scoring, limits)
        launch(made, **own)
    scale(_CONVERT, by_keys)
