"""Chooses the scoring kernel and its grid. It is pure."""

import functools
import itertools
from collections.abc import Iterator

from .._core.sizes import divide_up
from .._core.symbols import apply
from .._runtime.launch import Blocks, Launch, Limits, best_splits
from .._runtime.sources import Kernel, specialised
from . import formats, tensor_plan
from .formats import Format
from .tensor_plan import ScoreProblem

_MOST_LISTED_COLUMNS = 1 << 30  # `Candidate` in score/sm90_indexer.cu
# The queries of a sequence. With more, arithmetic bounds the scorer, and counting adds to that. On
# an H100, 8 x 40,000 with four queries takes 39 microseconds, and 45 counted. Two are near the
# bound: 32 x 20,000 in an unusual layout takes 43 counted, and 40 not.
_MOST_COUNTED_QUERIES = 2
_SIMT = Blocks(threads=256, resident=4, tile_keys=256, start=0.1, most_tiles=16)
_SIMT_SHARED_BYTES = 8 << 10


def _kernel(source: str, format: Format, thresholded: bool = False) -> Kernel:
    """Any but the tensor-core kernels."""
    return specialised(
        source, **format.constants(), thresholded=thresholded, samples=not thresholded,
        shared_bytes=_SIMT_SHARED_BYTES, paging="unknown",
    )  # fmt: skip


FILL = _kernel("score/fill_scores.cu", formats.FLOAT32)
MASK = _kernel("score/mask_scores.cu", formats.FLOAT32)
SURVEY = _kernel("score/survey_windows.cu", formats.FLOAT32)
_simt = functools.partial(_kernel, "score/simt_indexer.cu")


def kernels() -> Iterator[Kernel]:
    """Every kernel that `plan` can choose, and the small ones that go with them."""
    yield from (FILL, MASK, SURVEY)
    yield from tensor_plan.kernels()
    yield from itertools.starmap(_simt, itertools.product(tensor_plan.FORMATS, (False, True)))


def plan(problem: ScoreProblem, limits: Limits) -> tensor_plan.ScorePlan:
    if tensor_plan.serves(problem):
        return tensor_plan.plan(problem, limits)
    rows, tiles = problem.sequences * problem.queries, divide_up(problem.columns, _SIMT.tile_keys)
    splits = apply(best_splits, rows, tiles, _SIMT, limits.multiprocessors)
    kernel = _simt(problem.format, problem.thresholded)
    launch = Launch(kernel, rows * splits, _SIMT.threads, _SIMT_SHARED_BYTES)
    return tensor_plan.ScorePlan(launch, 1, splits=splits)


def can_count(problem: ScoreProblem, limits: Limits) -> bool:
    """Whether its kernel should keep each row's histogram."""
    if problem.candidates or problem.queries > _MOST_COUNTED_QUERIES:
        return False
    return tensor_plan.serves(problem) and tensor_plan.reads_pages(problem, limits)


def can_list(problem: ScoreProblem, limits: Limits) -> bool:
    """Whether its kernel has a threshold epilogue."""
    if problem.paged or problem.candidates or problem.columns > _MOST_LISTED_COLUMNS:
        return False
    return not tensor_plan.serves(problem) or tensor_plan.streams(problem, limits)
