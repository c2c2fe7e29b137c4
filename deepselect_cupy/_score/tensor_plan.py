"""Chooses among the indexer's tensor-core kernels, whose grids just fill the GPU. It is pure.

The choice never depends on the number of queries, so that their scores' bits do not either.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .._core.sizes import divide_up, round_up
from .._runtime.launch import WGMMA_CAPABILITY, Launch, Limits
from .._runtime.params import constant
from .._runtime.sources import Kernel
from .._topk.plan import HISTOGRAM_BYTES
from . import formats
from .formats import Format

FORMATS = (formats.FLOAT8, formats.BFLOAT16, formats.FLOAT16, *formats.BY_NAME.values())
MAX_HEADS, MAX_DIMENSION = 128, 256
MAX_UNITS = constant("score/schedule.cuh", "kMaxUnits")
_SCHEDULE_BYTES = 12 * MAX_UNITS + 256
_RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, for each block
# A query's heads with their padding, and the queries in a warpgroup's set.
_SET_QUERIES = {4: 16, 8: 8, 16: 8, 32: 4, 48: 2, 64: 2, 96: 1, 128: 1}
_MOST_STREAMED_BYTES = 256  # of a key
_MOST_GATHERED_QUERIES = constant("score/unit_heads.cuh", "kMaxQueries")
# On an H100, a decode step of 64 x 8000 takes 30.5 microseconds, and 33.5 with 96 KiB.
_RING_BYTES = 64 << 10
_PAGED_SCHEDULE_BYTES, _NOTE_BYTES = 8704, 1344  # `Shared` in score/sm90_paged.cu, and for a stage
_WIDE_STEP = 64  # heads, if the keys take no registers
RUN_KEYS = range(4, 65)  # that score/sm90_paged.cu can copy at a time


class ScoreProblem(NamedTuple):
    format: Format
    sequences: int
    queries: int  # in each sequence
    heads: int
    items: int  # in a key
    columns: int  # or the slots of candidate blocks
    aligned: bool  # each key and head is contiguous, and starts on a vector boundary
    thresholded: bool
    paged: bool
    candidates: bool
    in_runs: bool  # its pages or candidate blocks can be copied in bulk
    counts: bool  # it keeps each row's histogram


class ScorePlan(NamedTuple):
    launch: Launch
    unit_queries: int  # that are scored together
    most_units: int | None = None
    splits: int = 0


class StreamKernel(NamedTuple):
    """The kernel that streams contiguous keys past many queries."""

    format: Format
    key_bytes: int
    heads: int
    thresholded: bool
    source: str = "score/sm90_indexer.cu"

    @property
    def queries(self) -> int:
        return 4 * _SET_QUERIES[self.heads]

    @property
    def _row_bytes(self) -> int:
        return round_up(self.key_bytes, 128)

    @property
    def _is_tight(self) -> bool:
        """Whether heads or candidates need some of the ring's room."""
        return self.queries * self.heads * self._row_bytes > 64 << 10 or self.heads == 4

    @property
    def stage_keys(self) -> int:
        return (16 if self._is_tight else 32) * 1024 // self._row_bytes

    @property
    def candidates(self) -> int:
        return 20 if self.heads == 4 else 8 if self._is_tight else 11

    @property
    def shared_bytes(self) -> int:
        rows = 3 * self.stage_keys + self.queries * self.heads
        candidates = 4096 * (self.candidates if self.thresholded else 1)
        floats = 6 * self.stage_keys + self.queries * self.heads  # the scales and the weights
        return round_up(rows * self._row_bytes + 4 * floats + candidates + _SCHEDULE_BYTES, 1024)

    def constants(self) -> dict[str, int | str]:
        names = *self._fields[1:-1], "queries", "stage_keys", "candidates", "shared_bytes"
        constants = {name: getattr(self, name) for name in names}
        return (
            self.format.constants()
            | constants
            | {"samples": not self.thresholded, "paging": "unknown"}
        )


class GatherKernel(NamedTuple):
    """A kernel that gathers its keys from anywhere: see score/unit_heads.cuh."""

    source: str
    format: Format
    key_bytes: int
    aligned: bool = True
    head_step: int = 32  # the heads that are multiplied at once, and so padded to
    paging: str = "unknown"  # `Paging` in score/scoring.cuh
    usual: bool = False  # it takes only the usual layout: see `with_constants` in sm90_paged.cu
    one_query: bool = False  # and only one query in each sequence

    @property
    def _has_wgmma(self) -> bool:
        return self.source != _SM80_GATHER

    @property
    def product_type(self) -> str:
        native = self.format.item_size == 2 or (self._has_wgmma and not self.format.block_scaled)
        return self.format.element if native else "bfloat16"

    @property
    def product_bytes(self) -> int:
        """The bytes of a key as the tensor cores take it."""
        widened = self.product_type != self.format.element
        return self.key_bytes * (2 * self.format.per_item if widened else 1)

    @property
    def keys_in_place(self) -> bool:
        return self.source == SM90_PAGED and not self.format.block_scaled

    @property
    def tiles(self) -> int:
        small = self.key_bytes <= 128 and self.product_bytes <= 256
        return 2 if small and self.aligned and self.source != SM90_PAGED else 1

    @property
    def resident(self) -> int:
        """The blocks that a multiprocessor has registers for."""
        if self.source == SM90_PAGED:
            return 1
        held = self.tiles * (self.key_bytes + self.product_bytes) // 8
        wide = not self.aligned or (self.head_step > 8 and not self._has_wgmma)
        return 2 if held > 96 or wide else 3 if held > 48 else 4

    @property
    def warpgroups(self) -> int:
        """Of the paged kernel. A fourth would leave too few registers for wide converted keys."""
        return 4 if self.keys_in_place or self.product_bytes <= 256 else 3

    @property
    def stages(self) -> int:
        """The stages in each warpgroup's ring. More keys in flight would only delay other loads."""
        return divide_up(_RING_BYTES, self.warpgroups * self._tile_bytes)

    @property
    def _tile_bytes(self) -> int:
        return 64 * round_up(self.key_bytes, 128)

    @property
    def fixed_bytes(self) -> int:
        if self.source != SM90_PAGED:
            return _SCHEDULE_BYTES
        rings = self.warpgroups * self.stages * (self._tile_bytes + _NOTE_BYTES)
        return round_up(_PAGED_SCHEDULE_BYTES + rings, 1024)

    def shared_bytes(self, queries: int, heads: int, counts: bool = False) -> int:
        each = round_up(heads, self.head_step) * (self.product_bytes + 4) + counts * HISTOGRAM_BYTES
        return self.fixed_bytes + 16 * _MOST_GATHERED_QUERIES + queries * each

    def constants(self) -> dict[str, int | str]:
        names = "product_type", "tiles", "resident", "warpgroups", "stages", "fixed_bytes"
        constants = {name: getattr(self, name) for name in (*self._fields[2:], *names)}
        return (
            self.format.constants()
            | constants
            | {
                "wgmma_products": self._has_wgmma,
                "thresholded": False,
                "samples": False,
                "shares_multiprocessor": self.paging == "pages",
            }
        )


_SM80_GATHER, _SM90_GATHER = "score/sm80_gather.cu", "score/sm90_gather.cu"
SM90_PAGED = "score/sm90_paged.cu"


def _key_classes(format: Format) -> Iterator[int]:
    """Sizes in bytes, to which keys are padded."""
    for dimension in (64, 128, MAX_DIMENSION):
        if (size := dimension * format.item_size // format.per_item) >= 64:
            yield size


def _key_bytes(problem: ScoreProblem) -> int:
    size = problem.items * problem.format.item_size
    return next(each for each in _key_classes(problem.format) if size <= each)


# The kernels that also come in a form for the usual layout.
USUAL = [GatherKernel(SM90_PAGED, formats.FLOAT8, 128, True, step, "pages") for step in (32, 64)]


def kernels() -> Iterator[Kernel]:
    for usual, one_query in itertools.product(USUAL, (False, True)):
        yield usual._replace(usual=True, one_query=one_query)
    for format in FORMATS:
        for size in _key_classes(format):
            for source in (_SM80_GATHER, _SM90_GATHER):
                yield GatherKernel(source, format, size)
            for paging in ("pages", "candidates"):
                yield (paged := GatherKernel(SM90_PAGED, format, size, paging=paging))
                if paged.keys_in_place:
                    yield paged._replace(head_step=_WIDE_STEP)
            yield from (GatherKernel(_SM80_GATHER, format, size, each, 8) for each in (False, True))
            if not format.block_scaled and size <= _MOST_STREAMED_BYTES:
                for choice in itertools.product(_SET_QUERIES, (False, True)):
                    yield StreamKernel(format, size, *choice)


def padded_heads(heads: int) -> int:
    return next((each for each in _SET_QUERIES if heads <= each), heads)


def has_wgmma(limits: Limits) -> bool:
    return limits.capability == WGMMA_CAPABILITY


def serves(problem: ScoreProblem) -> bool:
    dimension = problem.items * problem.format.per_item
    return 0 < problem.heads <= MAX_HEADS and 0 < dimension <= MAX_DIMENSION


def _in_vectors(problem: ScoreProblem) -> bool:
    return problem.aligned and bool(problem.items * problem.format.item_size % 16 == 0)


def streams(problem: ScoreProblem, limits: Limits) -> bool:
    """Whether it is for the StreamKernel."""
    if problem.paged or problem.candidates or problem.format.block_scaled:
        return False
    fits = _key_bytes(problem) <= _MOST_STREAMED_BYTES
    return has_wgmma(limits) and _in_vectors(problem) and fits


def reads_pages(problem: ScoreProblem, limits: Limits) -> bool:
    """Whether it is for score/sm90_paged.cu."""
    return has_wgmma(limits) and _in_vectors(problem) and problem.in_runs


def _gathering(problem: ScoreProblem, limits: Limits) -> tuple[Launch, int]:
    aligned = _in_vectors(problem)
    wgmma = aligned and has_wgmma(limits)
    source = _SM80_GATHER if not wgmma else SM90_PAGED if problem.in_runs else _SM90_GATHER
    step = 32 if wgmma or (aligned and problem.heads % 32 == 0) else 8
    kernel = GatherKernel(source, problem.format, _key_bytes(problem), aligned, step)
    if source == SM90_PAGED:
        kernel = kernel._replace(paging="candidates" if problem.candidates else "pages")
    if kernel.keys_in_place and round_up(problem.heads, step) % _WIDE_STEP == 0:
        kernel = kernel._replace(head_step=_WIDE_STEP)
    resident, threads = kernel.resident, 160 * kernel.warpgroups if source == SM90_PAGED else 128
    heads, whole = int(problem.heads), limits.shared_bytes + _RESERVED_BYTES
    fitting = (
        n
        for n in range(_MOST_GATHERED_QUERIES, 1, -1)
        if resident * (kernel.shared_bytes(n, heads, problem.counts) + _RESERVED_BYTES) <= whole
    )
    most = 1 if problem.candidates else next(fitting, 1)
    # A few queries go in units of equal size. Many would make a new launch of each count.
    few = problem.queries <= 2 * most
    queries = divide_up(problem.queries, divide_up(problem.queries, most)) if few else most
    shared_bytes = kernel.shared_bytes(queries, heads, problem.counts)
    resident = min(resident, whole // (shared_bytes + _RESERVED_BYTES))
    return Launch(kernel, resident * limits.multiprocessors, threads, shared_bytes), queries


def plan(problem: ScoreProblem, limits: Limits) -> ScorePlan:
    if streams(problem, limits):
        heads = padded_heads(problem.heads)
        kernel = StreamKernel(problem.format, _key_bytes(problem), heads, problem.thresholded)
        launch = Launch(kernel, limits.multiprocessors, 640, kernel.shared_bytes)
        queries = kernel.queries
    else:
        launch, queries = _gathering(problem, limits)
    # The units' tiles, of 64 keys or more, must add up in 32 bits.
    most = MAX_UNITS if problem.columns <= 1 << 27 else MAX_UNITS // 16
    if isinstance(launch.kernel, GatherKernel) and launch.kernel.source == SM90_PAGED:
        most = min(most, 128 * launch.kernel.warpgroups)  # its schedule has a thread for each
    return ScorePlan(launch, queries, most)
