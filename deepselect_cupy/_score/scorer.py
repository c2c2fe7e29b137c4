"""The steps that find the top k of a Scoring within a workspace.

Dense: score some queries into the workspace, and select there. Fused: score a sample of the keys,
take a threshold from it, list the scores that pass, and select in the lists. A dense pass follows
for the queries whose lists fell short or overflowed; for the others it has nothing to do.

Only the GPU knows the windows. If they may be far shorter than the keys, a narrow dense pass comes
first: it takes the short ones, many at a time, and the later steps pass over those. With fusion, a
second one takes those that are still too short to gain from it.
"""

import functools
import math

from .._core.sizes import divide_up
from .._runtime.trace import Call
from .._runtime.workspace import LINE, row_bytes
from .._topk import fusion
from .._topk.plan import HISTOGRAM_BYTES, MAX_K, MAX_LIST
from .._topk.request import Operands, Request
from .._topk.select import scratch_bytes, select
from . import gpu, host
from .scoring import REBASE_COLUMNS, Part, Scoring, Target, parts

_LEAST_FUSED = 1 << 24  # fewer scores are written and read again faster than more launches run
_LEAST_NARROW = 16384  # columns


def score(call: Call, scoring: Scoring, target: Target) -> None:
    if 0 in scoring.leading:
        return
    if call.gpu:
        gpu.score(call, scoring, target)
    else:
        call.do(host.score, scoring, target)


def _part(wanted: Request, part: Part) -> Request:
    """A request's arrays have two leading axes here, as a Scoring's have."""
    first = part.sequence * wanted.operands.input.shape[1] + part.query
    operands = Operands._make(map(part.of, wanted.operands))
    return wanted._replace(operands=operands, first_row=wanted.first_row + first)


def _in_lists(call: Call, scoring: Scoring, wanted: Request) -> bool:
    """Whether topk/list_rows.cu can select among the candidate blocks."""
    return bool(call.gpu and scoring.candidates and scoring.slots <= MAX_LIST and wanted.k <= MAX_K)


def _counted_bytes(width: int) -> int:
    """A row's histogram, and the bins of its scores."""
    return HISTOGRAM_BYTES + row_bytes(divide_up(width, 2))


class Pipeline:
    """Its requests' inputs are placeholders, until the scores have their place."""

    def __init__(self, call: Call) -> None:
        self._call, self._memory = call, call.workspace

    def run(self, scoring: Scoring, wanted: Request) -> None:
        self._memory.require(self._dense_bytes(scoring, wanted), scoring.columns)
        if wanted.k and math.prod(scoring.leading):
            self._score(scoring, wanted)

    def _dense_bytes(self, scoring: Scoring, wanted: Request) -> int:
        """For one query."""
        listed, width = bool(scoring.candidates), scoring.width
        if _in_lists(self._call, scoring, wanted):
            return 2 * row_bytes(width) + LINE
        notes = LINE * (scoring.has_own_windows and not listed)
        return (
            (1 + listed) * row_bytes(width)
            + _counted_bytes(width) * self._counts(scoring, wanted)
            + notes
            + scratch_bytes(self._call, wanted, width, listed)
        )

    def _counts(self, scoring: Scoring, wanted: Request) -> bool:
        """Whether the scorer keeps each row's histogram for the selection."""
        if not self._call.gpu or wanted.is_extended or wanted.k > MAX_K or wanted.skips_empty:
            return False
        least = row_bytes(scoring.width) + _counted_bytes(scoring.width) + LINE
        return least <= self._memory.free and gpu.can_count(self._call, scoring)

    def _fusion(self, scoring: Scoring, wanted: Request) -> tuple[fusion.Fusion | None, int]:
        """How to select while scoring, if at all, and for how many queries at once."""
        if not self._call.gpu or wanted.ranks_by_place or not gpu.can_list(self._call, scoring):
            return None, 0
        (_, queries, heads, items), columns = scoring.q.shape, scoring.columns
        sampled = heads * items * scoring.q.item_size * fusion.PRODUCT
        costs = fusion.Costs(sampled, fusion.LISTED, _LEAST_FUSED)
        if wanted.k > MAX_K or not (how := fusion.choose(queries, columns, wanted.k, costs)):
            return None, 0
        widths = (
            fusion.COUNTER_WORDS,
            2,
            divide_up(columns, how.step),
            *2 * (how.rank, how.capacity),
        )
        # The counters last through the dense pass, which needs room for one query at least.
        counted = (self._memory.free - self._dense_bytes(scoring, wanted)) // LINE
        most = min(self._memory.free // sum(map(row_bytes, widths)), counted, queries)
        return (how, most) if most else (None, 0)

    def _narrow(self, scoring: Scoring, wanted: Request, how: fusion.Fusion | None) -> list[int]:
        """The longest window for each narrow pass."""
        if not (self._call.gpu and (scoring.begin or scoring.end)) or scoring.candidates:
            return []
        rows, each = math.prod(scoring.leading), self._dense_bytes(scoring, wanted)
        if wanted.k > MAX_K or self._memory.free < each + 2 * LINE:
            return []
        if how:  # the first takes more queries at a time, unless the second takes them all
            is_split = 4 * rows * how.break_even > self._memory.free
            widths = [_LEAST_NARROW] if is_split and how.break_even > _LEAST_NARROW else []
            widths.append(how.break_even)
        elif rows * each > 2 * self._memory.free:
            counts = self._counts(scoring, wanted)
            room = self._memory.free // rows - 2 * LINE - counts * (HISTOGRAM_BYTES + LINE)
            widths = [max(_LEAST_NARROW, room // (6 if counts else 4) - REBASE_COLUMNS)]
        else:
            return []
        return [width for width in widths if width < scoring.columns]

    def _score(self, scoring: Scoring, wanted: Request) -> None:
        how, most = self._fusion(scoring, wanted)
        for longest in self._narrow(scoring, wanted, how):
            self._dense(scoring._replace(longest=longest), wanted)
            scoring = scoring._replace(shortest=longest + 1)
            wanted = wanted._replace(skips_empty=True)
        if not how:
            return self._dense(scoring, wanted)
        for part in parts(scoring.leading, most, gpu.unit_queries(self._call, scoring)):
            with self._memory.borrowed():
                self._fused(scoring.part(part), _part(wanted, part), how)

    def _dense(self, scoring: Scoring, wanted: Request) -> None:
        each, call = self._dense_bytes(scoring, wanted), self._call
        most = self._memory.free // each if each else math.prod(scoring.leading)
        in_windows = functools.partial(self._in_windows, counts=self._counts(scoring, wanted))
        step = self._among_candidates if scoring.candidates else in_windows
        for part in parts(
            scoring.leading, most, gpu.unit_queries(call, scoring) if call.gpu else 1
        ):
            with self._memory.borrowed():
                step(scoring.part(part), _part(wanted, part))

    def _scored(self, scoring: Scoring, target: Target, wanted: Request) -> Request:
        """Scores, and gives the request to select within the windows that were scored."""
        begin, end = scoring.begin, scoring.end
        if scoring.has_own_windows or (target.step is not None and (begin or end)):
            scored = self._memory.rows(scoring.leading, 2, "int32")
            target = target._replace(scored=scored)
            begin, end = begin and scored.column(0), scored.column(1)
        score(self._call, scoring, target)
        return wanted.on(input=target.scores, begin=begin, end=end)

    def _in_windows(self, scoring: Scoring, wanted: Request, counts: bool) -> None:
        if scoring.rebase_mask:
            wanted = wanted._replace(rebase_mask=scoring.rebase_mask, columns=scoring.columns)
        # A row's histogram follows its scores, so the scorer finds all bins at the same offset.
        words, more = row_bytes(scoring.width) // 4, counts * _counted_bytes(scoring.width) // 4
        rows = self._memory.rows(scoring.leading, words + more)
        target = Target(rows.rows(0, scoring.width, 2), largest=wanted.largest)
        if not wanted.reads_short_rows:
            target = target._replace(unscored=wanted.k)
        if counts:
            target = target._replace(histograms=rows.rows(words, more, 2))
            wanted = wanted.on(histograms=target.histograms)
            wanted = wanted._replace(late_windows=scoring.has_own_windows)
        select(self._call, self._scored(scoring, target, wanted))

    def _among_candidates(self, scoring: Scoring, wanted: Request) -> None:
        rows = functools.partial(self._memory.rows, scoring.leading)
        target = Target(rows(scoring.slots), rows(scoring.slots, "int32"))
        if _in_lists(self._call, scoring, wanted):
            target = target._replace(counters=rows(fusion.COUNTER_WORDS, "int32"))
        score(self._call, scoring, target)
        wanted = wanted._replace(absent_id=-1, complete_lists=True)
        select(
            self._call, wanted.on(input=target.scores, ids=target.listed, counters=target.counters)
        )

    def _fused(self, scoring: Scoring, wanted: Request, how: fusion.Fusion) -> None:
        (step, rank, capacity), call = how, self._call
        rows = functools.partial(self._memory.rows, scoring.leading)
        counters = rows(
            fusion.COUNTER_WORDS, "int32"
        )  # a cache line each, or their atomics would queue
        with self._memory.borrowed():
            sample = rows(divide_up(scoring.columns, step))
            best, places = rows(rank), rows(rank, "int32")
            values, indices = rows(capacity), rows(capacity, "int32")
            shared = Target(sample, counters=counters, largest=wanted.largest)
            ranking = wanted.interim(best, places)._replace(k=rank, by_rank=True, on_nan="first")
            select(call, self._scored(scoring, shared._replace(step=step), ranking))
            listing = shared._replace(scores=values, listed=indices, sample_step=step)
            threshold, place = best.column(rank - 1), places.column(rank - 1)
            score(call, scoring, listing._replace(threshold=threshold, threshold_place=place))
            lengths = counters.column(fusion.PASSED)
            select(call, wanted.on(input=values, ids=indices, end=lengths, counters=counters))
        redone = scoring._replace(end=counters.column(fusion.REDO_END), shortest=0)
        self._dense(redone, wanted._replace(skips_empty=True))
