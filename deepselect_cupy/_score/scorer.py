"""The indexer as a scorer for _topk/pipeline.py, and the passes that it makes.

Only the GPU knows the windows. If they may be far shorter than the keys, a narrow dense pass comes
first: it takes the short ones, many at a time, and the later passes skip those. With fusion, a
second narrow pass takes the windows that are still too short to gain from it.
"""

import math
from typing import NamedTuple

from .._core.layout import Shape, Tensor
from .._core.sizes import divide_up
from .._core.symbols import apply
from .._runtime.trace import Call
from .._runtime.workspace import LINE, Buffers, row_bytes
from .._topk import fusion, pipeline
from .._topk.plan import HISTOGRAM_BYTES, MAX_K, MAX_LIST
from .._topk.request import Request
from . import gpu, host
from .scoring import REBASE_COLUMNS, Scoring, Target

_LEAST_FUSED = 1 << 24  # fewer scores are written and read again faster than more launches run
_LEAST_NARROW = 16384  # columns
_WINDOWS: Buffers = {"scored": (2, "int32")}  # where a scorer notes windows that are its own


def score(call: Call, scoring: Scoring, target: Target) -> None:
    if 0 in scoring.leading:
        return
    if call.gpu:
        gpu.score(call, scoring, target)
    else:
        call.do(host.score, scoring, target)


class Indexer(NamedTuple):
    scoring: Scoring
    counts: bool = False  # it keeps each row's histogram for the selection

    @property
    def leading(self) -> Shape:
        return self.scoring.leading

    @property
    def columns(self) -> int:
        return self.scoring.columns

    def cut(self, first: int, count: int, axis: int) -> "Indexer":
        return self._replace(scoring=self.scoring.cut(first, count, axis))

    def unit(self, call: Call) -> int:
        return gpu.unit_queries(call, self.scoring) if call.gpu else 1

    def buffers(self, call: Call, wanted: Request) -> Buffers:
        scoring, width = self.scoring, self.scoring.width
        if scoring.candidates:
            in_lists = bool(call.gpu and width <= MAX_LIST and wanted.k <= MAX_K)  # list_rows.cu
            counters = {"counters": (LINE // 4, "int32")} if in_lists else {}
            return {"scores": (width, "float32"), "ids": (width, "int32")} | counters
        if self.counts:  # a row's histogram and bins follow its scores, all at the same offset
            width = (row_bytes(width) + HISTOGRAM_BYTES) // 4 + divide_up(width, 2)
        return {"scores": (width, "float32")} | (_WINDOWS if scoring.derives_windows else {})

    def store(self, call: Call, wanted: Request, buffers: dict[str, Tensor]) -> Request:
        scoring, rows = self.scoring, buffers["scores"]
        if ids := buffers.get("ids"):
            score(call, scoring, target := Target(rows, ids, counters=buffers.get("counters")))
            wanted = wanted._replace(absent_id=-1, complete_lists=True)
            return wanted.on(input=rows, ids=ids, counters=target.counters)
        if scoring.rebase_mask:
            wanted = wanted._replace(rebase_mask=scoring.rebase_mask, columns=scoring.columns)
        target = Target(rows.rows(0, scoring.width, 2), largest=wanted.largest)
        if not wanted.reads_short_rows:
            target = target._replace(unscored=wanted.k)
        if self.counts:
            words = row_bytes(scoring.width) // 4
            target = target._replace(histograms=rows.rows(words, rows.shape[2] - words, 2))
            wanted = wanted.on(histograms=target.histograms)
            wanted = wanted._replace(late_windows=scoring.derives_windows)
        return self._score(call, target._replace(scored=buffers.get("scored")), wanted)

    def _score(self, call: Call, target: Target, wanted: Request) -> Request:
        """Scores, and gives the request to select within the windows that were scored."""
        begin, end = self.scoring.begin, self.scoring.end
        if target.scored:
            begin, end = begin and target.scored.column(0), target.scored.column(1)
        score(call, self.scoring, target)
        return wanted.on(input=target.scores, begin=begin, end=end)

    def list(
        self, call: Call, wanted: Request, how: fusion.Fusion, buffers: dict[str, Tensor]
    ) -> None:
        windows = _WINDOWS if self.scoring.begin or self.scoring.end else {}
        scored = call.workspace.allocate(self.leading, windows).get("scored")
        target = Target(buffers["scores"], counters=buffers["counters"], largest=wanted.largest)

        def sample(scores: Tensor, ranking: Request) -> Request:
            sampled = target._replace(scores=scores, scored=scored, step=how.step)
            return self._score(call, sampled, ranking._replace(on_nan="first"))

        fields = pipeline.threshold(call, self.columns, how, buffers, wanted.interim(), sample)
        score(call, self.scoring, target._replace(listed=buffers["ids"], **fields))

    def unfinished(self, counters: Tensor) -> "Indexer":
        return Indexer(self.scoring._replace(end=counters.column(fusion.REDO_END), shortest=0))


def _indexer(call: Call, scoring: Scoring, wanted: Request) -> Indexer:
    """It counts while scoring wherever it can."""
    suits = call.gpu and not (wanted.is_extended or wanted.k > MAX_K or wanted.skips_empty)
    if not (suits and gpu.can_count(call, scoring)):
        return Indexer(scoring)
    least = pipeline.dense_bytes(call, Indexer(scoring, counts=True), wanted)
    return Indexer(scoring, counts=bool(least <= call.workspace.free))


def _fusion(call: Call, scoring: Scoring, wanted: Request) -> tuple[fusion.Fusion | None, int]:
    """How to select while scoring, if at all, and for how many queries at once."""
    if not call.gpu or wanted.ranks_by_place or not gpu.can_list(call, scoring):
        return None, 0
    _, queries, heads, items = scoring.q.shape
    sampled = heads * items * scoring.q.item_size * fusion.PRODUCT
    costs = fusion.Costs(sampled, fusion.LISTED, _LEAST_FUSED)
    if wanted.k > MAX_K or not (how := fusion.choose(queries, scoring.columns, wanted.k, costs)):
        return None, 0
    most = pipeline.most_fused(call, Indexer(scoring), wanted, how, _WINDOWS)
    return (how, apply(min, most, queries)) if most > 0 else (None, 0)


def _narrow(call: Call, indexer: Indexer, wanted: Request, how: fusion.Fusion | None) -> list[int]:
    """The longest window for each narrow pass."""
    scoring, free = indexer.scoring, call.workspace.free
    if not (call.gpu and (scoring.begin or scoring.end)) or scoring.candidates:
        return []
    rows, each = math.prod(scoring.leading), pipeline.dense_bytes(call, indexer, wanted)
    if wanted.k > MAX_K or free < each + 2 * LINE:
        return []
    if how:  # the first takes more queries at a time, unless the second takes them all
        is_split = 4 * rows * how.break_even > free and how.break_even > _LEAST_NARROW
        widths = [*[_LEAST_NARROW] * bool(is_split), how.break_even]
    elif rows * each > 2 * free:  # the widest that takes all queries at once
        room = free // rows - 2 * LINE - indexer.counts * (HISTOGRAM_BYTES + LINE)
        widths = [apply(max, _LEAST_NARROW, room // (6 if indexer.counts else 4) - REBASE_COLUMNS)]
    else:
        return []
    return [width for width in widths if width < scoring.columns]


def select_keys(call: Call, scoring: Scoring, wanted: Request) -> None:
    indexer = _indexer(call, scoring, wanted)
    call.workspace.require(pipeline.dense_bytes(call, indexer, wanted), scoring.columns)
    if not (wanted.k and math.prod(scoring.leading)):
        return
    how, most = _fusion(call, scoring, wanted)
    for longest in _narrow(call, indexer, wanted, how):
        pipeline.dense(call, _indexer(call, scoring._replace(longest=longest), wanted), wanted)
        scoring, wanted = scoring._replace(shortest=longest + 1), wanted._replace(skips_empty=True)
        indexer = Indexer(scoring)
    if how:
        pipeline.fused(call, indexer, wanted, how, most, indexer.unit(call))
    else:
        pipeline.dense(call, indexer, wanted)
