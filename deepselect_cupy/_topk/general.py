"""The launches of the general path: any k, any real dtype, and elements with their own indices."""

import itertools
import math
from collections.abc import Iterator

from .._core.layout import Layout, Tensor
from .._core.sizes import divide_up, round_up
from .._core.symbols import apply
from .._runtime import params
from .._runtime.launch import VECTOR_BYTES, Launch, Limits
from .._runtime.sources import Kernel, specialised
from .._runtime.trace import Call
from .._runtime.workspace import Buffers, buffer_bytes
from . import general_filter
from .gpu import fields, ranking_fields
from .plan import HEADER_BYTES, MAX_K, SORT_ITEMS, Geometry, sort_layout, sort_threads
from .request import Request, batches

_ROWS, _SORT = "topk/general_rows.cu", "topk/general_sort.cu"
_SHARE_BYTES = params.constant("topk/general.cuh", "sizeof(Scratch::Share)")
# The least elements for a block that shares its row. On an H100, k = 32,768 of 4 rows of 131,072
# takes 67 microseconds, and 192 with a block for each row.
_LEAST_SHARE = 8192
# That call takes 69 with half of the first, and 66 with half of the second.
_SPLIT_THREADS, _MERGE_THREADS = 512, 256
_MERGED = params.constant(_SORT, "kMerged")
_MOST_SCRATCH = 256 << 20  # unless one row needs more
# A multiprocessor reads so many bytes while the general path's launches go by, and so many times
# its share of the GPU's bandwidth. One row of 16M float32 takes 73 on this path, and else 96. Four
# rows of 8M take 63, and else 101.
_LEAST_SPREAD_BYTES, _BUSY_SHARE = 1500 << 10, 2.2


def _kernel(source: str, element_bytes: int, listed: bool, extended: bool) -> Kernel:
    """Its dtype is float32 for any elements, since it sorts 32 bits at a time."""
    return specialised(
        source, element_bytes=element_bytes, listed=listed, extended=extended, dtype="float32",
        nan_last=False, clustered=False, plain=False, sort_items=SORT_ITEMS,
        header_bytes=HEADER_BYTES,
    )  # fmt: skip


def kernels() -> Iterator[Kernel]:
    both = False, True
    for source in (_ROWS, _SORT):
        yield from (_kernel(source, size, False, False) for size in (1, 8))
        yield from (_kernel(source, *c) for c in itertools.product((2, 4), both, both))
    for size, listed in ((1, False), (8, False), *itertools.product((2, 4), both)):
        yield _kernel(general_filter.SOURCE, size, listed, False)


class _Shape:
    """How the rows of a request are worked on."""

    def __init__(
        self, request: Request, rows: int, limits: Limits, whole: bool = False, capacity: int = 0
    ) -> None:
        source, ids = request.operands.input, request.operands.ids
        self.columns = capacity or source.shape[-1]
        self.most = max(1, min(request.k, source.shape[-1]))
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


def scratch_bytes(call: Call, request: Request, columns: int, listed: bool = False) -> int:
    """The most scratch memory that a selection takes for each row of so many float32 scores."""
    row = Tensor(0, Layout.contiguous((1, columns), "float32", call.device))
    request = request.on(input=row, ids=row if listed else None)
    return _Shape(request, 1, call.gpu.limits).row_bytes if call.gpu and request.is_general else 0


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


def _filter_plan(request: Request, rows: int, limits: Limits) -> tuple[dict[str, int], Buffers]:
    """The filter's fields of `GeneralParams`, and its scratch arrays; or none, without a filter."""
    source, ids = request.operands.input, request.operands.ids
    if request.is_extended or request.skips_empty or request.operands.counters:
        return {}, {}
    if not (how := apply(general_filter.choose, rows, columns := source.shape[-1], request.k)):
        return {}, {}
    parts = apply(general_filter.parts, rows, columns, limits.multiprocessors)
    sizes = columns, how.capacity, parts, source.item_size, ids.item_size if ids else 0
    filtering = {"sample_shift": how.sample_shift, "capacity": how.capacity, "parts": parts}
    return filtering, general_filter.buffers(*sizes)


def select(call: Call, request: Request) -> None:
    source, listed, limits = request.operands.input, bool(request.operands.ids), call.gpu.limits
    each = _Shape(request, 1, limits, whole=True).row_bytes
    each += buffer_bytes(_filter_plan(request, math.prod(source.shape[:-1]) or 1, limits)[1])
    for batch in batches(request, apply(max, 1, _MOST_SCRATCH // apply(max, 4, each))):
        rows = batch.operands.input.shape[0]
        filtering, buffers = _filter_plan(request, rows, limits)
        shape = _Shape(request, rows, limits, capacity=filtering.get("capacity", 0))
        if filtering and rows * (buffer_bytes(buffers) + shape.row_bytes) > call.workspace.free:
            filtering, shape = {}, _Shape(request, rows, limits)
        common = fields(batch) | ranking_fields(batch) | filtering
        common |= {"splits": shape.splits, "most": shape.most}
        with call.workspace.borrowed():
            if filtering:
                common |= call.workspace.allocate((rows,), buffers)
                kernel = _kernel(general_filter.SOURCE, source.item_size, listed, False)
                for stage, blocks in enumerate((rows, *[rows * filtering["parts"]] * 2)):
                    packed = params.of(kernel.source).pack(common | {"stage": stage})
                    call.launch(
                        Launch(kernel, blocks, general_filter.THREADS, HEADER_BYTES), packed
                    )
            if shape.row_bytes:
                common["scratch"] = call.workspace.rows((rows,), shape.row_bytes // 4)
            for path, stage, blocks, threads, sorted_count in _stages(shape):
                geometry, shared_bytes = _memory(sorted_count, threads)
                kernel = _kernel(path, source.item_size, listed, request.is_extended)
                packed = params.of(path).pack(common | {"stage": stage, "plan": geometry})
                call.launch(Launch(kernel, rows * blocks, threads, shared_bytes), packed)


def is_faster(request: Request, limits: Limits) -> bool:
    """Whether this path beats the tuned kernels, which give a row one cluster at most."""
    source = request.operands.input
    size, rows = source.shape[-1] * source.item_size, math.prod(source.shape[:-1])
    if size < _LEAST_SPREAD_BYTES * limits.max_cluster:
        return False
    idle = 1 - rows * limits.max_cluster * _BUSY_SHARE / limits.multiprocessors
    return bool(size * idle >= _LEAST_SPREAD_BYTES * limits.max_cluster)
