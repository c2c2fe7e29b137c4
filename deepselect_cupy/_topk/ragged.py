"""Tunings for rows whose lengths only the GPU knows: topk/ragged_rows.cuh.

They go by the number of rows and the width alone, so one captured graph serves any lengths. Times
are microseconds on an H100.
"""

from collections.abc import Iterator

from .._core.sizes import divide_up
from .._runtime.launch import VECTOR_BYTES, Limits
from . import tuning as whole
from .plan import (
    CANDIDATE_BYTES,
    COUNTED,
    ITEM_SIZES,
    OUTLIER_UNIT,
    ROOMY,
    SMALL,
    Binning,
    Helping,
    Ragged,
    SelectProblem,
    Tuning,
    binned_bytes,
    build,
    divisor,
    paired,
)

# By item size, the most columns that a block bins. For 68,000 bfloat16 it would take 11.3, and
# streaming takes 9.7. For as many float32 it takes 12.7.
_MOST_BINNED = {2: 36864, 4: 73728}
# For each block of a group: so many take as long as a second selection. 31 rows of 4000 float32 and
# one of 140,000 take 11.4, and 16.0 with 50,000.
_BORROWING_COLUMNS = 12000
# One block is done with fewer before a second launch could be. 127 rows of 4000 and one of 120,000
# take 11.1, and 22.9 with 131,072.
_OUTLIER_COLUMNS = 32768
# 124 rows of 4000 and four of 1M take 21.5, and 136 with 1. An idle launch for four costs only 0.1
# more than one for a single outlier.
_MOST_OUTLIERS = 4
# 2047 rows of 3000 and one of 1M take 54, and 141 with no launch for outliers.
_MOST_HELPED_ROWS = 2048
# The rows of a cluster. With more, a block for each row is as fast. A decode step of 36 x 40,000
# takes 75, and 80 with 2.
_MOST_COUNTED_ROWS = 5
# A counted row gains from one more block for every so many columns. A decode step of 8 x 8000 takes
# 10.6, and 11.7 with 8192.
_COUNTED_COLUMNS = 1024


def ragged_tuning(
    problem: SelectProblem,
    limits: Limits,
    binning: Binning,
    vectors: int,
    cluster: int = 1,
    rows: int = 1,
) -> Tuning:
    """A cluster serves so many `rows`."""
    group, size = cluster // rows, ITEM_SIZES[problem.dtype]
    resident = limits.multiprocessors * binning.resident
    lookahead = whole.PREFETCH_VECTORS // min(resident, problem.rows * group)
    streaming = vectors, cluster, lookahead, 0, whole.LEAST_SAMPLE_STRIDE, resident
    tuning = Tuning("ragged_rows", binning.threads, *streaming, binning)
    tuning = whole.with_capacity(problem, limits, tuning)

    # The histogram and the bins take the candidates' place, and what is left of the block's budget.
    # A block with neither partners nor neighbours gains more from bins than from L1.
    budget = limits.shared_bytes if binning.resident == group == 1 else whole.budget(tuning, limits)
    plan = build(problem, tuning)
    end = plan.geometry.candidates_at + tuning.capacity * CANDIDATE_BYTES
    end += max(0, budget - plan.shared_bytes)
    room = end - plan.geometry.bins_at - binned_bytes(problem, binning, 0)
    most = whole.most_binned(problem, group, _MOST_BINNED)
    columns = min(room // 2, most, problem.columns + 128) // 64 * 64
    ragged = Ragged(
        rows=rows,
        group=divisor(group),
        solo_columns=min(whole.SOLO_COLUMNS if group > 1 else _BORROWING_COLUMNS, columns - 64),
        eight_columns=whole.EIGHT_COLUMNS if group > 8 else 0,
        borrowing_columns=_BORROWING_COLUMNS * group if rows > 1 else 2**31,
    )
    return tuning._replace(binned=columns * size // VECTOR_BYTES, ragged=ragged)


def _with_helper(problem: SelectProblem, limits: Limits, tuning: Tuning) -> Tuning:
    """Adds the launch for outliers, if a row of this width could gain from it."""
    gains = problem.windowed and problem.columns > 2 * _OUTLIER_COLUMNS
    if not gains or limits.max_cluster == 1 or problem.rows > _MOST_HELPED_ROWS:
        return tuning
    helper = ragged_tuning(
        problem._replace(rows=_MOST_OUTLIERS), limits, paired(problem.dtype), 2, limits.max_cluster
    )
    if build(problem, helper).shared_bytes > limits.shared_bytes:
        return tuning
    helping = Helping(_OUTLIER_COLUMNS // OUTLIER_UNIT, _MOST_OUTLIERS)
    # Its rows are not consecutive, so none has a successor to prefetch for.
    resident = _MOST_HELPED_ROWS * helper.cluster
    helper = helper._replace(resident=resident, helping=helping, helps=True)
    return tuning._replace(helping=helping, helper=helper)


def counted_tuning(problem: SelectProblem, limits: Limits, cluster: int, rows: int) -> Tuning:
    tuning = ragged_tuning(problem, limits, COUNTED, 2, cluster, rows)
    solo = min(_COUNTED_COLUMNS, tuning.ragged.solo_columns)
    return tuning._replace(method="counted_rows", ragged=Ragged(rows, solo_columns=solo))


def counted(problem: SelectProblem, limits: Limits) -> Tuning:
    """The tuning for topk/counted_rows.cuh. All of its blocks should wait beside the scorer's."""
    for cluster in (limits.max_cluster, min(8, limits.max_cluster)):
        rows = divide_up(problem.rows, max(1, int(0.92 * limits.multiprocessors) // cluster))
        if rows <= min(_MOST_COUNTED_ROWS, cluster):
            return counted_tuning(problem, limits, cluster, rows)
    tuning = counted_tuning(problem, limits, 1, 1)
    # A block holds the codes of eight times as many columns as it can bin.
    is_wide = problem.vectors > 2 * 8 * tuning.binned
    return _with_helper(problem, limits, tuning) if is_wide else tuning


def tunings(problem: SelectProblem, limits: Limits) -> Iterator[Tuning]:
    """The tunings to try, from the fastest to the one that needs least shared memory."""
    cluster, two = limits.max_cluster, paired(problem.dtype)
    clusters = max(1, limits.multiprocessors * 8 // (9 * cluster))  # that run at once
    rows = divide_up(problem.rows, clusters)
    # A row must be able to gain from a group, or else from borrowing the cluster.
    least = whole.SOLO_COLUMNS + 64 if 2 * rows <= cluster else 2 * _BORROWING_COLUMNS
    if cluster > 1 and rows <= cluster and problem.columns > least:
        yield ragged_tuning(problem, limits, ROOMY, 4, cluster, rows)
    if not problem.extended:
        yield from whole.in_bins(problem, limits, 1)
    first = SMALL if whole.streams_in_quarters(problem, limits) else two
    for shape in (first, 2), (two, 2), (SMALL, 1):
        yield _with_helper(problem, limits, ragged_tuning(problem, limits, *shape))
