"""Chooses the scoring kernel and its grid. It is pure."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .._core.sizes import divide_up
from .._core.symbols import apply
from .._runtime.launch import Blocks, Launch, Limits, best_splits
from .._runtime.sources import Kernel
from . import formats, tensor_plan
from .formats import Format
from .tensor_plan import Problem

METRICS = ("ip", "cosine", "l2")
KNN_GROUP_QUERIES, KNN_TILE_KEYS = 64, 256
_KNN_FORMATS = (formats.BFLOAT16, formats.FLOAT16, formats.FLOAT32)
_SIMT_KNN_QUERIES = (4, 64)
_SHARED_KB = {"sm90_filter": 225, "simt_knn": 41, "simt_indexer": 8}
_MOST_LISTED_COLUMNS = 1 << 30  # `Candidate` in score/sm90_indexer.cu
_ANY = 1 << 30


class ScoreKernel(NamedTuple):
    """Any but the indexer's tensor-core kernels."""

    family: str
    format: Format
    thresholded: bool = False
    queries: int = 1  # in a block
    metric: str = ""

    @property
    def source(self) -> str:
        return f"{'search' if self.family == 'sm90_filter' else 'score'}/{self.family}.cu"

    @property
    def shared_bytes(self) -> int:
        """Enough for the kernel's `Shared`, as it checks when it compiles."""
        return _SHARED_KB.get(self.family, 0) << 10

    def constants(self) -> dict[str, int | str]:
        names = "thresholded", "queries", "metric", "shared_bytes"
        own = {name: getattr(self, name) for name in names}
        return self.format.constants() | own | {"samples": not self.thresholded}


FILL = ScoreKernel("fill_scores", formats.FLOAT32)


def kernels() -> Iterator[Kernel]:
    """Every kernel that `plan` can choose, and the small ones that go with them."""
    yield FILL
    yield from tensor_plan.kernels()
    for format, thresholded in itertools.product(tensor_plan.FORMATS, (False, True)):
        yield ScoreKernel("simt_indexer", format, thresholded)
    for format, metric, thresholded in itertools.product(_KNN_FORMATS, METRICS, (False, True)):
        for queries in _SIMT_KNN_QUERIES:
            yield ScoreKernel("simt_knn", format, thresholded, queries, metric)
        if format.item_size == 2:
            yield ScoreKernel("sm90_filter", format, thresholded, 2 * KNN_GROUP_QUERIES, metric)
        if metric != "ip" and not thresholded:
            yield ScoreKernel("norms", format, metric=metric)


def _kernel(problem: Problem, limits: Limits) -> tuple[ScoreKernel, Blocks]:
    metric, format, thresholded = problem.metric, problem.format, problem.thresholded
    if not metric:
        return ScoreKernel("simt_indexer", format, thresholded), Blocks(256, 4, 256, 0.1, 16)
    if limits.capability == 90 and problem.aligned and format.item_size == 2:
        kernel = ScoreKernel("sm90_filter", format, thresholded, 2 * KNN_GROUP_QUERIES, metric)
        # A pass with windows is a recovery, whose blocks as a rule only start and leave.
        streams = problem.queries <= KNN_GROUP_QUERIES and not thresholded and not problem.windowed
        most = max(1, 512 // problem.items) if streams else _ANY
        return kernel, Blocks(384, 1, KNN_TILE_KEYS, 512 / problem.items, most)
    few, many = _SIMT_KNN_QUERIES
    each = few if problem.queries <= 3 * few else many
    return ScoreKernel("simt_knn", format, thresholded, each, metric), Blocks(
        256, 2, 256, 0.1, _ANY
    )


def plan(problem: Problem, limits: Limits) -> tensor_plan.Plan:
    if tensor_plan.serves(problem):
        return tensor_plan.plan(problem, limits)
    kernel, blocks = _kernel(problem, limits)
    units = problem.sequences * divide_up(problem.queries, kernel.queries)
    tiles = divide_up(problem.columns, blocks.tile_keys)
    splits = apply(best_splits, units, tiles, blocks, limits.multiprocessors)
    launch = Launch(kernel, units * splits, blocks.threads, kernel.shared_bytes)
    return tensor_plan.Plan(launch, kernel.queries, splits=splits)


def can_list(problem: Problem, limits: Limits) -> bool:
    """Whether its kernel has a threshold epilogue."""
    if problem.paged or problem.candidates or problem.columns > _MOST_LISTED_COLUMNS:
        return False
    return not tensor_plan.serves(problem) or tensor_plan.streams(problem, limits)
