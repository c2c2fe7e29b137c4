"""Plans the top k of a Scoring as tasks within a workspace. It is pure.

Dense: score some queries into the workspace, and select there. Fused: score a sample of the keys,
take a threshold from it, list the scores that pass, and select in the lists. A dense pass follows
for the queries whose lists fell short or overflowed; for the others it has nothing to do.
"""

import functools
import math
from collections.abc import Iterator

from .._core.layout import Layout
from .._runtime.program import Tensor
from .._runtime.workspace import LINE, Workspace, row_bytes
from .._topk import general as _general
from .._topk.checks import INT32_MAX
from .._topk.plan import Limits, divide_up, round_up
from . import fusion as _fusion
from . import plan as _score_plan
from .operands import Scoring, Target
from .tasks import Measure, Score, Task, Wanted

_COUNTER_WORDS, _REDO_END = 4, 2  # `Counters` in common/array.cuh
SLAB_KEYS = 1 << 24  # a larger corpus is searched in slabs, so that a row of scores stays small


def _parts(total: int, most: int, whole: int) -> Iterator[tuple[int, int]]:
    """The first and the count of each part. They are nearly equal, in multiples of `whole`."""
    parts = divide_up(total, most // whole * whole or most) if total > most else 1
    size = max(1, min(round_up(divide_up(total, parts), whole), most))
    return ((first, min(size, total - first)) for first in range(0, total, size))


class Pipeline:
    def __init__(self, scoring: Scoring, wanted: Wanted, room: int, limits: Limits | None) -> None:
        """`limits` is None on the host."""
        self.tasks: list[Task] = []
        self.memory, self._limits = Workspace(room, scoring.q.layout.device), limits
        if room < (least := self._least(scoring, wanted)):
            raise ValueError(
                f"workspace_bytes is {room}; for {scoring.columns} keys it must be at least {least}"
            )
        if wanted.request.k and math.prod(scoring.leading):
            self._plan(scoring, wanted, least)

    def _select_bytes(self, wanted: Wanted, columns: int, listed: bool = False) -> int:
        """The scratch memory for selecting in one row."""
        row = Tensor(0, Layout.contiguous((1, columns), "float32", self.memory.device))
        select = wanted.among(input=row, indices=row if listed else None)
        return _general.row_scratch_bytes(select.request, self._limits) if self._limits else 0

    def _dense_bytes(self, scoring: Scoring, wanted: Wanted) -> int:
        """For one query, or one sequence of a paged cache."""
        row = row_bytes(scoring.columns) + self._select_bytes(wanted, scoring.columns)
        return row * scoring.leading[1 - scoring.axis]

    def _slab_bytes(self, scoring: Scoring, wanted: Wanted) -> int:
        """For one query's results from every slab."""
        if not scoring.metric or scoring.columns <= SLAB_KEYS:
            return 0
        width = divide_up(scoring.columns, SLAB_KEYS) * wanted.request.k
        return 2 * row_bytes(width) + self._select_bytes(wanted, width, listed=True)

    def _has_terms(self, scoring: Scoring) -> bool:
        return bool(self._limits) and scoring.metric in ("cosine", "l2")

    def _least(self, scoring: Scoring, wanted: Wanted) -> int:
        if slab_bytes := self._slab_bytes(scoring, wanted):
            return slab_bytes + self._least(scoring.slab(0, SLAB_KEYS), wanted)
        terms = row_bytes(scoring.columns) + LINE if self._has_terms(scoring) else 0
        return terms + self._dense_bytes(scoring, wanted)

    def _plan(self, scoring: Scoring, wanted: Wanted, least: int) -> None:
        """Up to half of the spare room goes to what each query keeps throughout."""
        queries, spare = scoring.leading[1], (self.memory.free - least) // 2
        if slab_bytes := self._slab_bytes(scoring, wanted):
            for first, count in _parts(queries, 1 + spare // slab_bytes, 1):
                with self.memory.borrowed():
                    self._by_slabs(scoring.part(first, count), wanted.part(first, count, 1))
        elif self._has_terms(scoring):
            scoring = scoring._replace(scale=self._terms(scoring.k, scoring.metric))
            for first, count in _parts(queries, (LINE + spare) // LINE * LINE // 4, 1):
                with self.memory.borrowed():
                    part = scoring.part(first, count)
                    terms = self._terms(part.query_vectors, scoring.metric)
                    self._score(part._replace(weights=terms), wanted.part(first, count, 1))
        else:
            self._score(scoring, wanted)

    def _terms(self, vectors: Tensor, metric: str) -> Tensor:
        layout = Layout.contiguous(vectors.layout.shape[:2], "float32", self.memory.device)
        terms = Tensor(self.memory.take(4 * layout.shape[1]), layout)
        self.tasks.append(Measure(vectors, terms, metric))
        return terms

    def _select(self, wanted: Wanted, source: Tensor, **inputs: Tensor | None) -> None:
        *leading, columns = source.layout.shape
        size = math.prod(leading) * self._select_bytes(wanted, columns, "indices" in inputs)
        self.tasks.append(
            wanted.among(input=source, **inputs)._replace(scratch=self.memory.take(size))
        )

    def _by_slabs(self, scoring: Scoring, wanted: Wanted) -> None:
        k, firsts = wanted.request.k, range(0, scoring.columns, SLAB_KEYS)
        values = self.memory.rows(scoring.leading, len(firsts) * k)
        indices = self.memory.rows(scoring.leading, len(firsts) * k, "int32")
        for i, first in enumerate(firsts):
            slab = scoring.slab(first, min(SLAB_KEYS, scoring.columns - first))
            own = wanted.interim(values.rows(i * k, k, 2), indices.rows(i * k, k, 2))
            with self.memory.borrowed():
                self._plan(slab, own.but(base=first), self._least(slab, own))
        self._select(wanted.but(absent_id=INT32_MAX), values, indices=indices)

    def _score(self, scoring: Scoring, wanted: Wanted) -> None:
        (_, queries, heads, dimension), columns = scoring.q.layout.shape, scoring.columns
        query_bytes = heads * dimension * scoring.q.layout.item_size
        fusion = _fusion.choose(
            queries, columns, wanted.request.k, query_bytes, bool(scoring.metric)
        )
        if not fusion or not self._limits or scoring.table:
            return self._dense(scoring, wanted)
        widths = (
            _COUNTER_WORDS,
            divide_up(columns, fusion.step),
            *2 * (fusion.rank, fusion.capacity),
        )
        # The counted last through the dense pass, which needs room for one query at least.
        counted = (self.memory.free - self._dense_bytes(scoring, wanted)) // LINE
        if not (most := min(self.memory.free // sum(map(row_bytes, widths)), counted)):
            return self._dense(scoring, wanted)
        for first, count in _parts(queries, most, _score_plan.block_queries(scoring.metric, heads)):
            with self.memory.borrowed():
                self._fused(scoring.part(first, count), wanted.part(first, count, 1), fusion)

    def _dense(self, scoring: Scoring, wanted: Wanted) -> None:
        axis, heads = scoring.axis, scoring.q.layout.shape[2]
        total, each = scoring.leading[axis], self._dense_bytes(scoring, wanted)
        whole = 1 if scoring.table else _score_plan.block_queries(scoring.metric, heads)
        for first, count in _parts(total, self.memory.free // each if each else total, whole):
            part = scoring.part(first, count)
            with self.memory.borrowed():
                scores = self.memory.rows(part.leading, scoring.columns)
                self.tasks.append(Score(part, Target(scores)))
                own = wanted.part(first, count, axis, scoring.leading[1 - axis])
                self._select(own, scores, begin=part.begin, end=part.end)

    def _fused(self, scoring: Scoring, wanted: Wanted, fusion: _fusion.Fusion) -> None:
        (step, rank, capacity), rows = fusion, functools.partial(self.memory.rows, scoring.leading)
        counters = rows(_COUNTER_WORDS, "int32")  # a cache line each, or their atomics would queue
        with self.memory.borrowed():
            sample = rows(divide_up(scoring.columns, step))
            best, places = rows(rank), rows(rank, "int32")
            values, indices = rows(capacity), rows(capacity, "int32")
            shared = Target(sample, counters, largest=wanted.request.largest)
            thresholds = wanted.interim(best, places).but(
                k=rank, by_rank=True, on_nan="first", base=0
            )
            threshold, place = best.column(rank - 1), places.column(rank - 1)
            listing = shared._replace(
                scores=values, listed=indices, threshold=threshold, threshold_place=place
            )
            lists = wanted.but(from_lists=True).among(
                input=values, indices=indices, end=counters.column(0)
            )
            self.tasks += [
                Score(scoring, shared._replace(step=step, masks=True)),
                thresholds.among(input=sample),
                Score(scoring, listing._replace(sample_step=step)),
                lists,
            ]
        self._dense(scoring._replace(end=counters.column(_REDO_END)), wanted.but(skips_empty=True))
