"""The indexer as a scorer for _topk/pipeline.py, and the passes that it makes.

Only the GPU knows the windows. If they may be far shorter than the keys, a narrow dense pass comes
first: it takes the short ones, many at a time, and the later passes skip those. With fusion, a
second narrow pass takes the windows that are still too short to gain from it. A survey of the
windows tells the later passes whether they have any.
"""

import math

from .._core.layout import Tensor
from .._core.sizes import round_up
from .._core.symbols import apply
from .._runtime.trace import Call
from .._runtime.workspace import LINE, Buffers
from .._topk import fusion, pipeline
from .._topk.plan import HISTOGRAM_BYTES, MAX_K, MAX_LIST
from .._topk.request import Request
from . import gpu, host, plan
from .scoring import REBASE_COLUMNS, Masking, Scoring, Target

# Fewer scores are written and read again faster than more launches run. On an H200, 256 queries of
# four heads on 128K keys take 98 microseconds so, and 141 fused.
_LEAST_FUSED = 1 << 26
# Whatever its list's size, fusion costs a query as much as storing so many scores. 2048 queries of
# four heads on 32K keys take 251 at k = 512, and 290 with 0.
_FUSION_KEYS = 32768
# The columns of the narrowest pass. 8192 windows of 4096 in 256K keys take 805, and 831 without it.
_LEAST_NARROW = 16384
# With fewer queries, idle launches cost less than a survey. On an H200, a decode step of 256 x 8000
# in a table 1M wide takes 83.6, and 85.5 with 0.
_LEAST_SURVEYED = 512
_TILE_KEYS = 64  # a scorer that counts writes whole tiles of scores
_WINDOWS: Buffers = {"scored": (2, "int32")}  # where a scorer notes windows that are its own


def score(call: Call, scoring: Scoring, target: Target) -> None:
    if 0 in scoring.leading:
        return
    if call.gpu:
        gpu.score(call, scoring, target)
    else:
        call.do(host.score, scoring, target)


def mask(call: Call, scoring: Scoring, masking: Masking) -> None:
    if call.gpu:
        gpu.mask(call, scoring, masking)
    else:
        call.do(host.mask, scoring, masking)


class Indexer(Scoring):
    def lists_allowed(self, call: Call, wanted: Request) -> bool:
        """Whether ids must mark what the mask forbids. Otherwise NaN does, which is skipped."""
        by_nan = wanted.on_nan == "skip" or (wanted.on_nan == "abort" and call.gpu)
        return bool(self.key_mask and not by_nan)

    def unit(self, call: Call) -> int:
        return plan.plan(gpu.problem_of(self), call.gpu.limits).unit_queries if call.gpu else 1

    def buffers(self, call: Call, wanted: Request) -> Buffers:
        if self.candidates:
            in_lists = bool(
                call.gpu and self.width <= MAX_LIST and wanted.k <= MAX_K
            )  # list_rows.cu
            counters = {"counters": (LINE // 4, "int32")} if in_lists else {}
            return {"scores": (self.width, "float32"), "ids": (self.width, "int32")} | counters
        width = round_up(self.width, _TILE_KEYS) if self.counts else self.width
        histograms = {"histograms": (HISTOGRAM_BYTES // 4, "int32")} if self.counts else {}
        ids = {"ids": (width, "int32")} if self.lists_allowed(call, wanted) else {}
        windows = _WINDOWS if self.derives_windows else {}
        return {"scores": (width, "float32")} | histograms | ids | windows

    def store(self, call: Call, wanted: Request, buffers: dict[str, Tensor]) -> Request:
        rows, counters = buffers["scores"], buffers.get("counters")
        ids = buffers.get("ids")
        if self.candidates:
            score(call, self, Target(rows, ids, counters=counters))
            wanted = wanted._replace(absent_id=-1, complete_lists=True)
            return wanted.on(input=rows, ids=ids, counters=counters)
        if self.rebase_mask:
            wanted = wanted._replace(rebase_mask=self.rebase_mask, columns=self.columns)
        target = Target(
            rows.rows(0, self.width, 2),
            scored=buffers.get("scored"),
            histograms=buffers.get("histograms"),
            unscored=0 if wanted.reads_short_rows or self.key_mask else wanted.k,
            largest=wanted.largest,
        )
        wanted = wanted._replace(late_windows=self.counts and self.derives_windows)
        wanted = self._score(call, target, wanted.on(histograms=target.histograms))
        return self._masked(call, wanted, ids) if self.key_mask else wanted

    def _masked(self, call: Call, wanted: Request, ids: Tensor | None) -> Request:
        """Applies the mask to stored scores, and gives the request that passes over those keys."""
        scores = wanted.operands.input
        if not ids:
            aborts = wanted.on_nan == "abort"
            mask(call, self, Masking(scores, math.nan, aborts=aborts, first_row=wanted.first_row))
            return wanted._replace(on_nan="skip")
        # In a block with other keys, a forbidden one must not be the best.
        worst = math.nan if wanted.nan_last else -math.inf if wanted.largest else math.inf
        mask(
            call, self, Masking(scores, worst, ids, block_shift=wanted.block_size.bit_length() - 1)
        )
        return wanted._replace(absent_id=-1).on(ids=ids)

    def _score(self, call: Call, target: Target, wanted: Request) -> Request:
        """Scores, and gives the request to select within the windows that were scored."""
        begin, end = self.begin, self.end
        if target.scored:
            begin, end = begin and target.scored.column(0), target.scored.column(1)
        score(call, self, target)
        return wanted.on(input=target.scores, begin=begin, end=end)

    def list(
        self, call: Call, wanted: Request, how: fusion.Fusion, buffers: dict[str, Tensor]
    ) -> None:
        windows = _WINDOWS if self.begin or self.end else {}
        scored = call.workspace.allocate(self.leading, windows).get("scored")
        target = Target(buffers["scores"], counters=buffers["counters"], largest=wanted.largest)

        def sample(scores: Tensor, ranking: Request) -> Request:
            sampled = target._replace(scores=scores, scored=scored, step=how.step)
            return self._score(call, sampled, ranking._replace(on_nan="first"))

        fields = pipeline.threshold(call, self.columns, how, buffers, wanted.interim(), sample)
        score(call, self, target._replace(listed=buffers["ids"], **fields))

    def unfinished(self, counters: Tensor) -> "Indexer":
        return self._replace(end=counters.column(fusion.REDO_END), shortest=0)


def _counting(call: Call, indexer: Indexer, wanted: Request) -> Indexer:
    """A scorer that counts while scoring, wherever the options and the workspace allow that."""
    suits = call.gpu and not (wanted.is_extended or wanted.k > MAX_K or wanted.skips_empty)
    counting = indexer._replace(
        counts=bool(suits and plan.can_count(gpu.problem_of(indexer), call.gpu.limits))
    )
    fits = counting.counts and pipeline.dense_bytes(call, counting, wanted) <= call.workspace.free
    return counting if fits else indexer._replace(counts=False)


def _fusion(call: Call, scoring: Indexer, wanted: Request) -> fusion.Fusion | None:
    """How to select while scoring, if that is faster."""
    suits = call.gpu and not (wanted.ranks_by_place or scoring.key_mask) and wanted.k <= MAX_K
    if not (suits and plan.can_list(gpu.problem_of(scoring), call.gpu.limits)):
        return None
    _, queries, heads, items = scoring.q.shape
    sampled = heads * items * scoring.q.item_size * fusion.PRODUCT
    costs = fusion.Costs(sampled, fusion.LISTED, _LEAST_FUSED, _FUSION_KEYS)
    return fusion.choose(queries, scoring.columns, wanted.k, costs)


def _narrow(call: Call, scoring: Indexer, wanted: Request, how: fusion.Fusion | None) -> list[int]:
    """The longest window for each narrow pass."""
    free = call.workspace.free - LINE  # the survey takes that
    if not (call.gpu and (scoring.begin or scoring.end)) or scoring.candidates:
        return []
    rows, each = math.prod(scoring.leading), pipeline.dense_bytes(call, scoring, wanted)
    if wanted.k > MAX_K or scoring.lists_allowed(call, wanted) or free < each + 2 * LINE:
        return []
    if how:  # the first takes more queries at a time, unless the second takes them all
        is_split = 4 * rows * how.break_even > free and how.break_even > _LEAST_NARROW
        widths = [*[_LEAST_NARROW] * bool(is_split), how.break_even]
    elif rows * each > 2 * free:  # the widest that takes all queries at once
        room = free // rows - 2 * LINE - scoring.counts * (HISTOGRAM_BYTES + 4 * _TILE_KEYS)
        widths = [apply(max, _LEAST_NARROW, room // 4 - REBASE_COLUMNS)]
    else:
        return []
    return [width for width in widths if width < scoring.columns]


def select_keys(call: Call, scoring: Scoring, wanted: Request) -> None:
    indexer = _counting(call, Indexer(*scoring), wanted)
    call.workspace.require(pipeline.dense_bytes(call, indexer, wanted), scoring.columns)
    if not (wanted.k and math.prod(scoring.leading)):
        return
    how = _fusion(call, indexer, wanted)
    widths = _narrow(call, indexer, wanted, how)
    surveys = widths and math.prod(scoring.leading) >= _LEAST_SURVEYED
    flags = gpu.survey(call, indexer, widths) if surveys else None
    parts = how and pipeline.fused_parts(call, indexer, wanted, how, _WINDOWS)
    for flag, longest in enumerate(widths, 2 - len(widths)):
        pipeline.dense(call, _counting(call, indexer._replace(longest=longest), wanted), wanted)
        needed = flags and flags.rows(flag, 1, 0)
        indexer = indexer._replace(shortest=longest + 1, counts=False, needed=needed)
        wanted = wanted._replace(skips_empty=True, needed=needed)
    if parts:
        pipeline.in_parts(call, *parts, indexer.unit(call), pipeline.fused, indexer, wanted, how)
    else:
        pipeline.dense(call, indexer, wanted)
