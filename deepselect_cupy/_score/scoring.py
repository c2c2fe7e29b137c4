"""The checked operands of an indexer, as the host and the GPU both take them."""

from typing import Any, NamedTuple, Self

from .._core.layout import Shape, Tensor
from .._core.sizes import INT32_MAX, divide_up
from .formats import Format

REBASE_COLUMNS = 32  # a narrow row of scores starts at its window's begin, rounded down to this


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
    indexed: bool = False  # the candidates are columns, and their scores go to their own slots
    key_mask: Tensor | None = None  # [sequence, key]
    needed: Tensor | None = None  # see is_idle in common/start.cuh
    counts: bool = False  # the scorer keeps each row's histogram for the selection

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
    def derives_windows(self) -> bool:
        """Whether they are other than `begin` and `end` say."""
        return self.lag is not None or self.longest is not None or bool(self.shortest)

    def cut(self, first: int, count: int, axis: int) -> Self:
        """The operands of only some sequences, for axis 0, or of some queries of each."""
        names = ["q", "weights", "q_scale", "begin", "end", "candidates"]
        if axis == 0:
            names += (
                ["table_rows"]
                if self.table_rows
                else ["table"]
                if self.table
                else ["k", "scale", "key_mask"]
            )
        cut = {name: (t := getattr(self, name)) and t.rows(first, count, axis) for name in names}
        return self._replace(lag=None if self.lag is None else self.lag - first * axis, **cut)

    def sample(self, step: int) -> "Scoring":
        """The operands with only every step-th of the contiguous keys."""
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

    def cut(self, first: int, count: int, axis: int) -> "Target":
        cut: Any = (x.rows(first, count, axis) if isinstance(x, Tensor) else x for x in self)
        return Target(*cut)


class Masking(NamedTuple):
    """What becomes of the keys that a mask forbids: see `MaskParams` in score/mask_scores.cu."""

    scores: Tensor
    absent: float
    listed: Tensor | None = None
    aborts: bool = False
    block_shift: int = 0
    first_row: int = 0
