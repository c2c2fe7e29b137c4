"""The checked operands of an indexer, as the host and the GPU both take them."""

from collections.abc import Iterator
from typing import NamedTuple

from .._core.layout import Shape, Tensor
from .._core.sizes import INT32_MAX, divide_up, runs
from .formats import Format

REBASE_COLUMNS = 32  # a narrow row of scores starts at its window's begin, rounded down to this


class Part(NamedTuple):
    """Some whole sequences, or some queries of one."""

    sequence: int
    sequences: int
    query: int
    queries: int

    def of(self, tensor: Tensor | None) -> Tensor | None:
        """For an array whose leading axes are the sequence and the query."""
        return tensor and tensor.rows(*self[:2], 0).rows(*self[2:], 1)


def parts(leading: Shape, most: int, whole: int = 1) -> Iterator[Part]:
    """Each has at most `most` queries. A sequence is cut at multiples of `whole`, if at all."""
    sequences, queries = leading
    if queries <= most:
        yield from (Part(*run, 0, queries) for run in runs(sequences, most // queries))
    else:
        for sequence in range(sequences):
            yield from (Part(sequence, 1, *run) for run in runs(queries, most, whole))


class Scoring(NamedTuple):
    """See `ScoreParams` in score/scoring.cuh."""

    format: Format
    q: Tensor  # [sequence, query, head, item]
    k: Tensor  # [page, key, item]
    weights: Tensor | None = None  # [sequence, query, head]
    q_scale: Tensor | None = None  # [sequence, query, head, block of 32]
    scale: Tensor | None = None  # [page, key], or [page, key, block of 32]
    begin: Tensor | None = None  # [sequence, query]
    end: Tensor | None = None  # [sequence, query]
    lag: int | None = None  # query i's window ends lag - i before its `end`
    shortest: int = 0  # a window of any other length counts as empty
    longest: int | None = None
    table: Tensor | None = None  # [row, column // keys in a page]
    table_rows: Tensor | None = None  # [sequence]
    candidates: Tensor | None = None  # [sequence, query, block]
    candidate_size: int = 1

    @property
    def leading(self) -> Shape:
        return self.q.shape[:2]

    @property
    def columns(self) -> int:
        return self.k.shape[1] * (self.table.shape[1] if self.table else 1)

    @property
    def slots(self) -> int:
        """The columns in a query's candidate blocks."""
        return self.candidates.shape[2] * self.candidate_size if self.candidates else 0

    @property
    def width(self) -> int:
        """The room that a query's scores need."""
        if self.candidates:
            return self.slots
        return self.columns if self.longest is None else self.longest + REBASE_COLUMNS

    @property
    def rebase_mask(self) -> int:
        return 0 if self.longest is None else INT32_MAX - (REBASE_COLUMNS - 1)

    @property
    def has_own_windows(self) -> bool:
        """Whether they are other than `begin` and `end` say."""
        return self.lag is not None or self.longest is not None or bool(self.shortest)

    def part(self, part: Part) -> "Scoring":
        by_query = "q", "weights", "q_scale", "begin", "end", "candidates"
        cut = {name: part.of(getattr(self, name)) for name in by_query}
        paged = ("table_rows",) if self.table_rows else ("table",)
        for name in paged if self.table else ("k", "scale"):
            cut[name] = (tensor := getattr(self, name)) and tensor.rows(*part[:2], 0)
        lag = None if self.lag is None else self.lag - part.query
        return self._replace(lag=lag, **cut)  # type: ignore[arg-type]

    def sample(self, step: int) -> "Scoring":
        """With only every step-th of its contiguous keys."""
        every = 0, divide_up(self.columns, step), 1, step
        return self._replace(k=self.k.rows(*every), scale=self.scale and self.scale.rows(*every))


class Target(NamedTuple):
    """Where a launch's scores go: see `ScoreParams` in score/scoring.cuh."""

    scores: Tensor
    listed: Tensor | None = None
    scored: Tensor | None = None
    counters: Tensor | None = None
    threshold: Tensor | None = None
    threshold_place: Tensor | None = None
    histograms: Tensor | None = None
    unscored: int = 0  # a window of no more keys is noted, but not scored
    sample_step: int = 0
    step: int | None = None  # only every step-th key is scored
    largest: bool = True

    def part(self, part: Part) -> "Target":
        return self._replace(**{name: part.of(getattr(self, name)) for name in self._fields[:7]})  # type: ignore[arg-type]
