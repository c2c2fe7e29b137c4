"""The vector search as a scorer for _topk/pipeline.py, and the passes that it makes.

Where tensor cores give the scores themselves, the lists hold those. Otherwise a first round lists
upper bounds, and the vectors that may still win are scored directly. For a query whose bounds leave
too many, a second round follows, with direct scores.
"""

from typing import Any

from .._core.layout import Shape, Tensor
from .._core.sizes import INT32_MAX, divide_up, round_up
from .._core.symbols import apply
from .._runtime import copies, tma
from .._runtime.loops import loop
from .._runtime.trace import Call
from .._runtime.workspace import LINE, Buffers, buffer_bytes, row_bytes
from .._topk import pipeline
from .._topk.fusion import DIRECT_END, REDO_END, Fusion
from .._topk.general import scratch_bytes
from .._topk.request import Request
from .._topk.select import select
from . import host, plan
from .gpu import Launches
from .operands import PADDING, Prepared, Search, frame_bytes, half_row_bytes, halves_at

SLAB_POINTS = 1 << 24  # a larger corpus is searched in slabs, so that a row of scores stays small


class Searcher(Search):
    @property
    def leading(self) -> Shape:
        return (self.rows,)

    def unit(self, call: Call) -> int:
        if self.notes:
            return 1
        return 2 * plan.GROUP_QUERIES if self.is_exact else plan.direct_queries(self.rows)

    def buffers(self, call: Call, wanted: Request) -> Buffers:
        """Ids mark what a mask forbids, unless NaN can."""
        has_ids = bool(self.mask) and wanted.on_nan != "skip"
        ids = {"ids": (self.columns, "int32")} if has_ids else {}
        return {"scores": (self.columns, "float32")} | ids

    def store(self, call: Call, wanted: Request, buffers: dict[str, Tensor]) -> Request:
        scores, ids = buffers["scores"], buffers.get("ids")
        if not call.gpu:
            call.do(host.score, self, scores, ids)
        elif self.columns:
            launches = Launches(call, self, wanted.on_nan, notes=self.notes)
            launches.score(scores=scores, listed=ids, only_if=REDO_END if self.notes else 0)
        end = self.notes and self.notes.column(REDO_END)
        return wanted._replace(absent_id=-1).on(input=scores, ids=ids, end=end)

    def list(self, call: Call, wanted: Request, how: Fusion, buffers: dict[str, Tensor]) -> None:
        lists, notes = {"scores": buffers["scores"], "listed": buffers["ids"]}, buffers["counters"]
        fields: dict[str, Any] = {"notes": notes, "capacity": how.capacity}
        ranking, only_if = wanted.interim(), 0 if self.is_exact else DIRECT_END
        if only_if:
            with call.workspace.borrowed():
                launches = _bound(call, self, wanted, how, fields | {"k": wanted.k})
                launches.rescore(how.rank * how.step, **lists)
            ranking = ranking._replace(skips_empty=True).on(end=notes.column(only_if))
        launches = Launches(call, self, wanted.on_nan, only_if=only_if, **fields)

        def sample(scores: Tensor, ranking: Request) -> Request:
            launches.score(how.step, scores=scores)
            return ranking

        fields = pipeline.threshold(call, self.columns, how, buffers, ranking, sample)
        launches.score(1, **lists, **fields)

    def unfinished(self, counters: Tensor) -> "Searcher":
        return self._replace(notes=counters)


def _overflow_rank(search: Search, how: Fusion) -> int:
    return apply(plan.overflow_rank, how.capacity, how.step, search.columns)


def _bound_buffers(search: Search, how: Fusion) -> Buffers:
    """The lists of upper bounds, and the queries as the filter takes them."""
    operands = round_up(search.dimensions, PADDING) // 2, "float32"
    rank = _overflow_rank(search, how) or how.rank
    return pipeline.list_buffers(how.capacity, rank) | {"operands": operands}


def _bound(
    call: Call, search: Search, wanted: Request, how: Fusion, fields: dict[str, Any]
) -> Launches:
    """Lists each query's candidates. The result knows where they are."""
    memory, by_wgmma = call.workspace, plan.filters_by_wgmma(search, call.gpu.limits)
    if is_new := not search.halves or (by_wgmma and search.mask):
        frame = memory.take(frame_bytes(search.dimensions))
        search = search._replace(prepared=Prepared(frame, memory.take(4 * search.columns)))
    buffers = memory.allocate((search.rows,), _bound_buffers(search, how))
    fields |= {"operands": buffers["operands"]}
    launches = Launches(call, search, wanted.on_nan, **fields)
    if is_new:
        launches.frame()
    launches.prepare_queries()

    def sample(bounds: Tensor, ranking: Request) -> Request:
        launches.bound(how.step, bounds=bounds)
        return ranking._replace(largest=True, on_nan="first")

    fields |= pipeline.threshold(call, search.columns, how, buffers, wanted.interim(), sample)
    fields |= {"bounds": buffers["scores"], "candidates": buffers["ids"]}
    if rank := _overflow_rank(search, how):
        best, places = buffers["best"].column(rank - 1), buffers["places"].column(rank - 1)
        fields |= {"overflow": best, "overflow_place": places}
    launches = Launches(call, search, wanted.on_nan, **fields)
    # Without a prepared copy, wgmma filters pieces that are copied one at a time, if there is room.
    point_bytes, tile = half_row_bytes(search.dimensions), plan.TILE_POINTS
    most = apply(min, memory.free - LINE, plan.PREPARED_BYTES) // point_bytes // tile * tile
    if by_wgmma and search.halves:
        launches.bound_halves(0, search.halves)
    elif by_wgmma and most * plan.MOST_PIECES >= search.columns:
        room = most * point_bytes
        loop(call, room, search.columns, most, tile, _bound_piece, search, wanted.on_nan, fields)
    else:
        launches.bound()
    return launches


def _bound_piece(
    call: Call, first: int, count: int, search: Search, on_nan: str, fields: dict[str, Any]
) -> None:
    address = call.workspace.take(count * half_row_bytes(search.dimensions))
    halves = halves_at(address, count, search.dimensions, call.device)
    launches = Launches(call, search, on_nan, **fields)
    launches.prepare_points(first, halves)
    launches.bound_halves(first, halves)


def _search_slab(call: Call, search: Searcher, wanted: Request) -> None:
    if call.gpu and (how := plan.fused(search, wanted.k, call.gpu.limits)):
        more, shared_bytes = Buffers(), 0
        if not search.is_exact:
            # The sample's k-th is no threshold. It may be the corpus's k-th too, and then fall
            # short of itself, since the two filters round differently.
            rank = how.rank + bool(how.rank == wanted.k)
            capacity = apply(plan.candidates, how.capacity, wanted.k, search.columns)
            more = _bound_buffers(search, how := Fusion(how.step, rank, capacity))
            shared_bytes = frame_bytes(search.dimensions) + row_bytes(search.columns)
        if parts := pipeline.fused_parts(call, search, wanted, how, more, shared_bytes):
            unit = 2 * plan.GROUP_QUERIES
            return pipeline.in_parts(call, *parts, unit, pipeline.fused, search, wanted, how)
    pipeline.dense(call, search, wanted)


def _search(call: Call, search: Searcher, wanted: Request, kept: Buffers) -> None:
    """`kept` has room for any aligned copy of the "queries", and for the results of any slabs."""
    k, buffers = wanted.k, call.workspace.allocate(search.leading, kept)
    if room := buffers.get("queries"):
        copy = Tensor(room.address, search.queries.layout._replace(strides=(room.strides[0], 2)))
        copies.copy(call, search.queries, copy)
        search = search._replace(queries=copy)
    if not (values := buffers.get("values")):
        return _search_slab(call, search, wanted)
    for i in range(divide_up(search.columns, SLAB_POINTS)):
        slab = search.slab(i * SLAB_POINTS, min(SLAB_POINTS, search.columns - i * SLAB_POINTS))
        best, places = values.rows(i * k, k, 1), buffers["ids"].rows(i * k, k, 1)
        request = wanted.interim()._replace(base=i * SLAB_POINTS)
        _search_slab(call, slab, request.on(output_val=best, output_idx=places))
    select(call, wanted._replace(absent_id=INT32_MAX).on(input=values, ids=buffers["ids"]))


def find_nearest(call: Call, given: Search, wanted: Request) -> None:
    is_exact = call.gpu and plan.is_exact(given, call.gpu.limits) and tma.can_read(given.corpus)
    slab = search = Searcher(*given)._replace(is_exact=bool(is_exact))
    kept, each = Buffers(), 0
    if is_exact and not tma.can_read(search.queries):
        kept["queries"] = divide_up(search.dimensions, 2), "float32"
    if search.columns > SLAB_POINTS:
        width = divide_up(search.columns, SLAB_POINTS) * wanted.k
        kept |= {"values": (width, "float32"), "ids": (width, "int32")}
        slab, each = search.slab(0, SLAB_POINTS), scratch_bytes(call, wanted, width, listed=True)
    each += buffer_bytes(kept)
    least, room = each + pipeline.dense_bytes(call, slab, wanted), call.workspace.free
    call.workspace.require(least, search.columns)
    if wanted.k and search.rows:
        # Up to half of the spare room goes to what each query keeps throughout.
        most = 1 + (room - least) // 2 // each if each else search.rows
        pipeline.in_parts(call, room, most, 1, _search, search, wanted, kept)
