"""The steps that find the top k of a Scoring within a workspace.

Dense: score some queries into the workspace, and select there. Fused: score a sample of the keys,
take a threshold from it, list the scores that pass, and select in the lists. A dense pass follows
for the queries whose lists fell short or overflowed; for the others it has nothing to do.
"""

import functools
import math
from collections.abc import Iterator

from .._core.checks import float_bits
from .._core.layout import Layout, Tensor
from .._core.sizes import INT32_MAX, divide_up, round_up
from .._runtime.trace import Call
from .._runtime.workspace import LINE, row_bytes
from .._topk import general
from .._topk.request import Operands, Request
from .._topk.select import select
from . import fusion, gpu, host
from .operands import Scoring, Target
from .plan import block_queries

_COUNTER_WORDS, _REDO_END = 4, 2  # `Counters` in common/array.cuh
SLAB_KEYS = 1 << 24  # a larger corpus is searched in slabs, so that a row of scores stays small


def score(call: Call, scoring: Scoring, target: Target) -> None:
    if call.gpu:
        gpu.score(call, scoring, target)
    else:
        call.do(host.score, scoring, target.scores)


def _parts(total: int, most: int, whole: int) -> Iterator[tuple[int, int]]:
    """The first and the count of each part. They are nearly equal, in multiples of `whole`."""
    if total <= most:
        yield 0, total
        return
    parts = divide_up(total, most // whole * whole or most)
    size = min(round_up(divide_up(total, parts), whole), most)
    last = int(divide_up(total, size)) - 1
    yield from ((i * size, size) for i in range(last))
    yield last * size, total - last * size


def _part(wanted: Request, first: int, count: int, axis: int, across: int = 1) -> Request:
    """A request's arrays have two leading axes here, as a Scoring's have."""
    operands = Operands._make(t and t.rows(first, count, axis) for t in wanted.operands)
    return wanted._replace(operands=operands, first_row=wanted.first_row + first * across)


def _interim(wanted: Request, values: Tensor, indices: Tensor) -> Request:
    """The same ranking, into the workspace, with NaN left for the final selection to report."""
    worst = float_bits("", -math.inf if wanted.largest else math.inf, "float32")
    on_nan = "last" if wanted.nan_last else "first"
    operands = Operands(wanted.operands.input, indices, values)
    return Request(operands, wanted.k, wanted.largest, False, on_nan, INT32_MAX, worst)


class Pipeline:
    """Its requests' inputs are placeholders, until the scores have their place."""

    def __init__(self, call: Call, room: int) -> None:
        self._call, self._memory, self._room = call, call.workspace, room

    def run(self, scoring: Scoring, wanted: Request) -> None:
        if self._room < (least := self._least(scoring, wanted)):
            raise ValueError(
                f"workspace_bytes is {self._room}; for {scoring.columns} keys it must be at least "
                f"{least}"
            )
        if wanted.k and math.prod(scoring.leading):
            self._plan(scoring, wanted, least)

    @property
    def _free(self) -> int:
        return self._room - self._memory.used

    def _select_bytes(self, wanted: Request, columns: int, listed: bool = False) -> int:
        """The scratch memory for selecting in one row."""
        row = Tensor(0, Layout.contiguous((1, columns), "float32", self._call.device))
        request, device = wanted.on(input=row, ids=row if listed else None), self._call.gpu
        return general.row_scratch_bytes(request, device.limits) if device else 0

    def _dense_bytes(self, scoring: Scoring, wanted: Request) -> int:
        """For one query, or one sequence of a paged cache."""
        row = row_bytes(scoring.columns) + self._select_bytes(wanted, scoring.columns)
        return row * scoring.leading[1 - scoring.axis]

    def _slab_bytes(self, scoring: Scoring, wanted: Request) -> int:
        """For one query's results from every slab."""
        if not scoring.metric or scoring.columns <= SLAB_KEYS:
            return 0
        width = divide_up(scoring.columns, SLAB_KEYS) * wanted.k
        return 2 * row_bytes(width) + self._select_bytes(wanted, width, listed=True)

    def _has_terms(self, scoring: Scoring) -> bool:
        return bool(self._call.gpu) and scoring.metric in ("cosine", "l2")

    def _least(self, scoring: Scoring, wanted: Request) -> int:
        if slab_bytes := self._slab_bytes(scoring, wanted):
            return slab_bytes + self._least(scoring.slab(0, SLAB_KEYS), wanted)
        terms = row_bytes(scoring.columns) + LINE if self._has_terms(scoring) else 0
        return terms + self._dense_bytes(scoring, wanted)

    def _plan(self, scoring: Scoring, wanted: Request, least: int) -> None:
        """Up to half of the spare room goes to what each query keeps throughout."""
        queries, spare = scoring.leading[1], (self._free - least) // 2
        if slab_bytes := self._slab_bytes(scoring, wanted):
            for first, count in _parts(queries, 1 + spare // slab_bytes, 1):
                with self._memory.borrowed():
                    self._by_slabs(scoring.part(first, count), _part(wanted, first, count, 1))
        elif self._has_terms(scoring):
            scoring = scoring._replace(key_terms=self._terms(scoring.k, scoring.metric))
            for first, count in _parts(queries, (LINE + spare) // LINE * LINE // 4, 1):
                with self._memory.borrowed():
                    part = scoring.part(first, count)
                    terms = self._terms(part.query_vectors, scoring.metric)
                    self._score(part._replace(query_terms=terms), _part(wanted, first, count, 1))
        else:
            self._score(scoring, wanted)

    def _terms(self, vectors: Tensor, metric: str) -> Tensor:
        layout = Layout.contiguous(vectors.shape[:2], "float32", self._call.device)
        terms = Tensor(self._memory.take(4 * layout.shape[1]), layout)
        gpu.measure(self._call, vectors, terms, metric)
        return terms

    def _by_slabs(self, scoring: Scoring, wanted: Request) -> None:
        k, slabs = wanted.k, int(divide_up(scoring.columns, SLAB_KEYS))
        values = self._memory.rows(scoring.leading, slabs * k)
        indices = self._memory.rows(scoring.leading, slabs * k, "int32")
        for i in range(slabs):
            slab = scoring.slab(i * SLAB_KEYS, min(SLAB_KEYS, scoring.columns - i * SLAB_KEYS))
            own = _interim(wanted, values.rows(i * k, k, 2), indices.rows(i * k, k, 2))
            with self._memory.borrowed():
                self._plan(slab, own._replace(base=i * SLAB_KEYS), self._least(slab, own))
        select(self._call, wanted._replace(absent_id=INT32_MAX).on(input=values, ids=indices))

    def _score(self, scoring: Scoring, wanted: Request) -> None:
        if not self._call.gpu or scoring.table or wanted.ranks_by_place:
            return self._dense(scoring, wanted)
        (_, queries, heads, dimension), columns = scoring.q.shape, scoring.columns
        query_bytes = heads * dimension * scoring.q.item_size
        how = fusion.choose(queries, columns, wanted.k, query_bytes, bool(scoring.metric))
        if not how:
            return self._dense(scoring, wanted)
        widths = _COUNTER_WORDS, divide_up(columns, how.step), *2 * (how.rank, how.capacity)
        # The counters last through the dense pass, which needs room for one query at least.
        counted = (self._free - self._dense_bytes(scoring, wanted)) // LINE
        if not (most := min(self._free // sum(map(row_bytes, widths)), counted)):
            return self._dense(scoring, wanted)
        for first, count in _parts(queries, most, block_queries(scoring.metric, heads)):
            with self._memory.borrowed():
                self._fused(scoring.part(first, count), _part(wanted, first, count, 1), how)

    def _dense(self, scoring: Scoring, wanted: Request) -> None:
        axis, heads = scoring.axis, scoring.q.shape[2]
        total, each = scoring.leading[axis], self._dense_bytes(scoring, wanted)
        whole = 1 if scoring.table else block_queries(scoring.metric, heads)
        for first, count in _parts(total, self._free // each if each else total, whole):
            part = scoring.part(first, count)
            with self._memory.borrowed():
                scores = self._memory.rows(part.leading, scoring.columns)
                score(self._call, part, Target(scores))
                own = _part(wanted, first, count, axis, scoring.leading[1 - axis])
                select(self._call, own.on(input=scores, begin=part.begin, end=part.end))

    def _fused(self, scoring: Scoring, wanted: Request, how: fusion.Fusion) -> None:
        (step, rank, capacity), call = how, self._call
        rows = functools.partial(self._memory.rows, scoring.leading)
        counters = rows(_COUNTER_WORDS, "int32")  # a cache line each, or their atomics would queue
        with self._memory.borrowed():
            sample = rows(divide_up(scoring.columns, step))
            best, places = rows(rank), rows(rank, "int32")
            values, indices = rows(capacity), rows(capacity, "int32")
            shared = Target(sample, counters, largest=wanted.largest)
            score(call, scoring, shared._replace(step=step, masks=True))
            ranking = _interim(wanted, best, places)._replace(k=rank, by_rank=True, on_nan="first")
            select(call, ranking.on(input=sample))
            listing = shared._replace(scores=values, listed=indices, sample_step=step)
            threshold, place = best.column(rank - 1), places.column(rank - 1)
            score(call, scoring, listing._replace(threshold=threshold, threshold_place=place))
            lengths = counters.column(0)
            select(call, wanted.on(input=values, ids=indices, end=lengths, counters=counters))
        redone = scoring._replace(end=counters.column(_REDO_END))
        self._dense(redone, wanted._replace(skips_empty=True))
