"""The launches of the general path: any k, any real dtype, and elements with their own indices."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .._core.layout import Layout, Tensor
from .._core.sizes import divide_up, round_up
from .._runtime import params
from .._runtime.launch import VECTOR_BYTES, Launch, Limits
from .._runtime.trace import Call
from .gpu import fields
from .plan import HEADER_BYTES, MAX_K, SORT_ITEMS, Geometry, sort_layout, sort_threads
from .request import Request, batches

_ROWS, _SORT = "topk/general_rows.cu", "topk/general_sort.cu"
_SHARE_BYTES = 2096  # Scratch::Share in topk/general.cuh
_LEAST_SHARE = 8192  # elements for a block that shares its row
_SPLIT_THREADS, _MERGE_THREADS = 512, 256
_MERGED = 4  # kMerged in topk/general_sort.cu
_MOST_SCRATCH = 256 << 20  # unless one row needs more


class GeneralKernel(NamedTuple):
    source: str
    element_bytes: int
    listed: bool
    extended: bool

    def constants(self) -> dict[str, int | str]:
        words: dict[str, int | str] = {"dtype": "float32", "nan_last": False}  # it sorts 32 bits
        sizes = {"sort_items": SORT_ITEMS, "header_bytes": HEADER_BYTES, "clustered": False}
        return {name: getattr(self, name) for name in self._fields[1:]} | words | sizes


def kernels() -> Iterator[GeneralKernel]:
    both = False, True
    for source in (_ROWS, _SORT):
        yield from (GeneralKernel(source, size, False, False) for size in (1, 8))
        yield from (GeneralKernel(source, *c) for c in itertools.product((2, 4), both, both))


class _Shape:
    """How the rows of a request are worked on."""

    def __init__(self, request: Request, rows: int, limits: Limits, whole: bool = False) -> None:
        source, ids = request.operands.input, request.operands.ids
        self.columns, self.most = source.shape[-1], max(1, min(request.k, source.shape[-1]))
        # Sharing a row costs a launch for each round.
        splits = min(2 * limits.multiprocessors // max(1, rows), self.columns // _LEAST_SHARE)
        self.splits = 1 if whole or request.skips_empty or splits < 4 else splits
        self.rounds = source.item_size + (ids.item_size if ids else 0)
        sorts = bool(request.by_rank or ids)
        self.sorts_here = bool(sorts and self.splits == 1 and self.most <= MAX_K)
        self.sorts_apart = sorts and not self.sorts_here
        shares = self.splits * _SHARE_BYTES if self.splits > 1 else 0
        entries = 2 * self.most * max(8, 2 * source.item_size) if self.sorts_apart else 0
        self.row_bytes = round_up(VECTOR_BYTES + shares + entries, 128) if shares + entries else 0

        # Few rows want the least latency, and many the fewest instructions.
        each, most_threads = (4, 1024) if rows <= limits.multiprocessors else (16, 512)
        loading = min(round_up(divide_up(self.columns, each), 32), most_threads)
        sorting = sort_threads(self.most if self.sorts_here else 1)
        self.threads = max(loading, sorting) if self.splits == 1 else _SPLIT_THREADS


def row_scratch_bytes(request: Request, limits: Limits) -> int:
    """The most scratch memory that one of a request's rows needs, however many they are."""
    return _Shape(request, 1, limits).row_bytes if request.is_general else 0


def _memory(sorted_count: int, threads: int) -> tuple[Geometry, int]:
    """Shared memory: the positions to sort, and the sort's own."""
    items_at = HEADER_BYTES + round_up(4 * sorted_count, VECTOR_BYTES)
    counters_at, end = sort_layout(items_at, sorted_count, threads)
    geometry = Geometry(winners_at=HEADER_BYTES, items_at=items_at, counters_at=counters_at)
    return geometry, end if sorted_count else HEADER_BYTES


def _stages(shape: _Shape) -> Iterator[tuple[str, int, int, int, int]]:
    """The kernel, its stage, its blocks to a row, their threads, and the winners each sorts."""
    for stage in range(1 if shape.splits == 1 else shape.rounds + 1):
        yield _ROWS, stage, shape.splits, shape.threads, shape.most * shape.sorts_here
    if shape.sorts_apart:
        runs, run = divide_up(shape.most, MAX_K), min(shape.most, MAX_K)
        yield _SORT, 0, runs, max(sort_threads(run), min(round_up(run, 32), 512)), run
        blocks = divide_up(shape.most, _MERGED * _MERGE_THREADS)
        for stage in range(1, int(runs - 1).bit_length() + 1):
            yield _SORT, stage, blocks, _MERGE_THREADS, 0


def select(call: Call, request: Request) -> None:
    source, listed, limits = request.operands.input, bool(request.operands.ids), call.gpu.limits
    unshared = _Shape(request, 1, limits, whole=True).row_bytes
    for batch in batches(request, max(1, _MOST_SCRATCH // max(4, unshared))):
        rows = batch.operands.input.shape[0]
        shape = _Shape(request, rows, limits)
        own = fields(batch) | request.ranking._asdict()
        own["absent_id"] = request.absent_id
        own |= {"splits": shape.splits, "most": shape.most, "by_rank": request.by_rank}
        with call.workspace.borrowed():
            if shape.row_bytes:
                layout = Layout((rows,), (shape.row_bytes,), "uint8", 1, call.device)
                own["scratch"] = Tensor(call.workspace.take(rows * shape.row_bytes), layout)
            for path, stage, blocks, threads, sorted_count in _stages(shape):
                geometry, shared_bytes = _memory(sorted_count, threads)
                kernel = GeneralKernel(path, source.item_size, listed, request.is_extended)
                packed = params.of(path).pack(own | {"stage": stage, "plan": geometry})
                call.launch(Launch(kernel, rows * blocks, threads, shared_bytes), packed)
