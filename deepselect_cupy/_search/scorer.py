"""The steps that find each query's nearest vectors within a workspace.

Dense: score some queries directly into the workspace, and select there. Filtered: take a threshold
from a sample of the corpus, list what passes it, and select in the lists. A dense pass follows for
the queries whose lists fell short or overflowed; for the others it has nothing to do.

Where tensor cores give the scores themselves, the lists hold those. Otherwise they hold upper
bounds, and the vectors that may still win are scored directly. For a query whose bounds leave too
many, a second sample and filter follow, of direct scores.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from .._core.layout import Tensor
from .._core.sizes import INT32_MAX, divide_up, round_up, runs
from .._core.symbols import apply
from .._runtime import copies, tma
from .._runtime.trace import Call
from .._runtime.workspace import LINE, row_bytes
from .._topk.fusion import DIRECT_END, PASSED, REDO_END, Fusion
from .._topk.request import Operands, Request
from .._topk.select import scratch_bytes, select
from . import host, plan
from .gpu import Launches
from .operands import PADDING, Prepared, Search, frame_bytes, half_row_bytes, halves_at

SLAB_KEYS = 1 << 24  # a larger corpus is searched in slabs, so that a row of scores stays small
_NOTES_WORDS = 8  # `Notes` in search/params.cuh


class Pipeline:
    """Its requests' inputs are placeholders, until the scores have their place."""

    def __init__(self, call: Call, search: Search) -> None:
        self._call, self._memory = call, call.workspace
        self._exact = bool(call.gpu) and plan.is_exact(search, call.gpu.limits)
        self._exact = self._exact and tma.can_read(search.corpus)

    def run(self, search: Search, wanted: Request) -> None:
        slab_bytes = self._slab_bytes(search, wanted)
        slab = search.slab(0, SLAB_KEYS) if slab_bytes else search
        least = slab_bytes + self._dense_bytes(slab, wanted)
        self._memory.require(least, search.columns)
        if not (wanted.k and search.rows):
            return
        step = self._by_slabs if slab_bytes else self._search
        copied = self._exact and not tma.can_read(search.queries)
        each = slab_bytes + (round_up(2 * search.dimensions, LINE) if copied else 0)
        # Up to half of the spare room goes to what each query keeps throughout.
        most = 1 + (self._memory.free - least) // 2 // each if each else search.rows
        for part, own, _ in self._parts(search, wanted, most):
            step(part._replace(queries=self._aligned(part.queries)) if copied else part, own)

    def _aligned(self, queries: Tensor) -> Tensor:
        rows, dimensions = queries.shape
        stride = round_up(2 * dimensions, LINE)
        room = Tensor(self._memory.take(rows * stride), queries.layout)
        copies.copy(self._call, queries, room := room.viewed(queries.shape, (stride, 2)))
        return room

    def _parts(
        self, search: Search, wanted: Request, most: int, whole: int = 1
    ) -> Iterator[tuple[Search, Request, int]]:
        """With each one's first query. What it takes of the workspace is free for the next."""
        for first, count in runs(search.rows, most, whole):
            operands = Operands._make(t and t.rows(first, count, 0) for t in wanted.operands)
            own = wanted._replace(operands=operands, first_row=wanted.first_row + first)
            with self._memory.borrowed():
                yield search.part(first, count), own, first

    def _slab_bytes(self, search: Search, wanted: Request) -> int:
        """For one query's results from every slab."""
        if search.columns <= SLAB_KEYS:
            return 0
        width = divide_up(search.columns, SLAB_KEYS) * wanted.k
        return 2 * row_bytes(width) + scratch_bytes(self._call, wanted, width, listed=True)

    def _by_slabs(self, search: Search, wanted: Request) -> None:
        k, slabs = wanted.k, int(divide_up(search.columns, SLAB_KEYS))
        values = self._memory.rows((search.rows,), slabs * k)
        indices = self._memory.rows((search.rows,), slabs * k, "int32")
        for i in range(slabs):
            slab = search.slab(i * SLAB_KEYS, min(SLAB_KEYS, search.columns - i * SLAB_KEYS))
            own = wanted.interim(values.rows(i * k, k, 1), indices.rows(i * k, k, 1))
            self._search(slab, own._replace(base=i * SLAB_KEYS))
        select(self._call, wanted._replace(absent_id=INT32_MAX).on(input=values, ids=indices))

    @staticmethod
    def _has_ids(search: Search, wanted: Request) -> bool:
        """Whether a dense row needs them, to mark what the mask forbids."""
        return bool(search.mask) and wanted.on_nan != "skip"

    def _dense_bytes(self, search: Search, wanted: Request) -> int:
        """For one query."""
        listed = self._has_ids(search, wanted)
        scratch = scratch_bytes(self._call, wanted, search.columns, listed)
        return (1 + listed) * row_bytes(search.columns) + scratch

    def _dense(self, search: Search, wanted: Request, notes: Tensor | None = None) -> None:
        """With `notes`, only for the queries that have no result yet."""
        each = self._dense_bytes(search, wanted)
        most = apply(max, 1, self._memory.free // each) if each else search.rows
        whole = 2 * plan.GROUP_QUERIES if self._exact else plan.direct_queries(search.rows)
        for part, own, first in self._parts(search, wanted, most, 1 if notes else whole):
            rows = functools.partial(self._memory.rows, (part.rows,), part.columns)
            scores, listed = rows(), rows("int32") if self._has_ids(part, own) else None
            own = own._replace(absent_id=-1).on(input=scores, ids=listed)
            if noted := notes and notes.rows(first, part.rows, 0):
                own = own._replace(skips_empty=True).on(end=noted.column(REDO_END))
            if not self._call.gpu:
                self._call.do(host.score, part, scores, listed)
            elif part.columns:
                launches = Launches(self._call, part, own.on_nan, notes=noted)
                only_if = REDO_END if noted else 0
                launches.score(self._exact, scores=scores, listed=listed, only_if=only_if)
            select(self._call, own)

    def _search(self, search: Search, wanted: Request) -> None:
        gpu, k = self._call.gpu, wanted.k
        if not (gpu and (how := plan.fused(search, k, self._exact, gpu.limits))):
            return self._dense(search, wanted)
        shared, widths = 0, [_NOTES_WORDS, how.rank, how.rank]
        if not self._exact:
            how = how._replace(capacity=apply(plan.candidates, how.capacity, k, search.columns))
            shared = frame_bytes(search.dimensions) + row_bytes(search.columns)
            widths += round_up(search.dimensions, PADDING) // 2, how.capacity, how.capacity
            widths += [self._overflow_rank(search, how)] * 2
        widths += how.capacity, how.capacity
        sampled = divide_up(search.columns, how.step)
        sample = row_bytes(sampled) + scratch_bytes(
            self._call, wanted._replace(k=how.rank), sampled
        )
        listing = scratch_bytes(self._call, wanted, how.capacity)
        each = sum(map(row_bytes, widths)) + apply(max, sample, listing)
        # The notes last through the dense pass, which needs room for one query at least.
        noted = (self._memory.free - self._dense_bytes(search, wanted)) // LINE
        if (most := apply(min, (self._memory.free - shared) // each, noted)) <= 0:
            return self._dense(search, wanted)
        for part, own, _ in self._parts(search, wanted, most, 2 * plan.GROUP_QUERIES):
            notes = self._memory.rows((part.rows,), _NOTES_WORDS, "int32")
            with self._memory.borrowed():
                self._filtered(part, own, how, notes)
            self._dense(part, own, notes)

    @staticmethod
    def _overflow_rank(search: Search, how: Fusion) -> int:
        return apply(plan.overflow_rank, how.capacity, how.step, search.columns)

    def _threshold(
        self, search: Search, ranking: Request, how: Fusion, fill: Callable[[Tensor], None],
        **ranks: int,
    ) -> dict[str, Any]:  # fmt: skip
        """The fields that tell a launch of it, and of any lower ranks. `fill` writes the sample."""
        ranks = {"threshold": how.rank} | ranks
        rows, (*_, k) = functools.partial(self._memory.rows, (search.rows,)), ranks.values()
        best, places = rows(k), rows(k, "int32")
        ranking = ranking._replace(k=k, by_rank=True).on(output_val=best, output_idx=places)
        with self._memory.borrowed():
            fill(sample := rows(divide_up(search.columns, how.step)))
            select(self._call, ranking.on(input=sample))
        fields: dict[str, Any] = {"sample_step": how.step}
        for name, rank in ranks.items():
            fields |= {name: best.column(rank - 1), f"{name}_place": places.column(rank - 1)}
        return fields

    def _lists(self, search: Search, how: Fusion) -> tuple[Tensor, Tensor]:
        rows = functools.partial(self._memory.rows, (search.rows,), how.capacity)
        return rows(), rows("int32")

    def _filtered(self, search: Search, wanted: Request, how: Fusion, notes: Tensor) -> None:
        scores, listed = self._lists(search, how)
        ranking, only_if = wanted.interim(scores, listed), 0 if self._exact else DIRECT_END
        if only_if:
            with self._memory.borrowed():
                launches = self._bound(search, wanted, ranking, how, notes)
                launches.rescore(how.rank * how.step, scores=scores, listed=listed)
            ranking = ranking._replace(skips_empty=True).on(end=notes.column(only_if))
        fields = {"notes": notes, "capacity": how.capacity}
        launches = Launches(self._call, search, wanted.on_nan, **fields)
        score = functools.partial(launches.score, self._exact, only_if=only_if)
        threshold = self._threshold(search, ranking, how, lambda to: score(how.step, scores=to))
        score(scores=scores, listed=listed, **threshold)
        lists = wanted.on(input=scores, ids=listed, end=notes.column(PASSED), counters=notes)
        select(self._call, lists._replace(absent_id=-1))

    def _bound(
        self, search: Search, wanted: Request, ranking: Request, how: Fusion, notes: Tensor
    ) -> Launches:
        """Lists each query's candidates. The result knows where they are."""
        memory, by_wgmma = self._memory, plan.filters_by_wgmma(search, self._call.gpu.limits)
        if is_new := not search.halves or (by_wgmma and search.mask):
            frame = memory.take(frame_bytes(search.dimensions))
            search = search._replace(prepared=Prepared(frame, memory.take(4 * search.columns)))
        operands = memory.rows((search.rows,), round_up(search.dimensions, PADDING) // 2)
        fields = {"notes": notes, "operands": operands, "capacity": how.capacity, "k": wanted.k}
        launches = Launches(self._call, search, wanted.on_nan, **fields)
        if is_new:
            launches.frame()
        launches.prepare_queries()
        ranking = ranking._replace(largest=True, on_nan="first")
        launches.fields |= self._threshold(
            search,
            ranking,
            how,
            lambda sample: launches.bound(how.step, bounds=sample),
            **({"overflow": rank} if (rank := self._overflow_rank(search, how)) else {}),
        )
        launches.fields["bounds"], launches.fields["candidates"] = self._lists(search, how)
        if by_wgmma and search.halves:
            launches.bound_halves(0, search.halves, operands)
        elif not (by_wgmma and self._prepare_and_bound(search, launches, operands)):
            launches.bound()
        return launches

    def _prepare_and_bound(self, search: Search, launches: Launches, operands: Tensor) -> bool:
        """Copies the corpus a piece at a time. False if there is no room for that."""
        key_bytes, tile = half_row_bytes(search.dimensions), plan.TILE_KEYS
        most = apply(min, self._memory.free - LINE, plan.PREPARED_BYTES) // key_bytes // tile * tile
        if most * plan.MOST_PIECES < search.columns:
            return False
        for first, count in runs(search.columns, most, tile):
            with self._memory.borrowed():
                address = self._memory.take(count * key_bytes)
                halves = halves_at(address, count, search.dimensions, self._call.device)
                launches.prepare_keys(first, halves)
                launches.bound_halves(first, halves, operands)
        return True
