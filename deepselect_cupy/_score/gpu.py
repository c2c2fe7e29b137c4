"""The launches of the scoring kernels."""

import math
from typing import Any

from .._core.layout import Tensor
from .._core.sizes import INT32_MAX, divide_up
from .._core.symbols import apply
from .._runtime import params, tma
from .._runtime.launch import VECTOR_BYTES, Launch
from .._runtime.sources import Kernel
from .._runtime.trace import Call
from .._topk.pipeline import in_parts
from .._topk.plan import HISTOGRAM_BYTES
from . import plan
from .scoring import Masking, Scoring, Target
from .tensor_plan import RUN_KEYS, SM90_PAGED, USUAL, ScoreProblem, StreamKernel, padded_heads

_FILL_THREADS, _FILL_COLUMNS = 256, 8192  # for a block
_SURVEY_THREADS = 1024
_SINGLE_PAGE = 1 << 31  # keys, so that every column is in page 0


def _run_keys(scoring: Scoring) -> int:
    """How many of a paged cache's keys can be copied at a time, or 0 if bulk copies will not do."""
    k, scale = scoring.k, scoring.scale
    if not scoring.table or k.strides[1] != k.shape[2] * k.item_size:
        return 0
    page = int(k.shape[1])
    run = min(page & -page, RUN_KEYS[-1], *[scoring.candidate_size] * bool(scoring.candidates))
    whole = not scale or (scale.address | run * scale.strides[1]) % VECTOR_BYTES == 0
    return run if whole and run in RUN_KEYS else 0


def _is_usual(scoring: Scoring, heads: int) -> bool:
    """Whether a paged cache's operands are as `with_constants` in score/sm90_paged.cu has them."""
    q, weights, scale, table = scoring.q, scoring.weights, scoring.scale, scoring.table
    if not (weights and scale and table and scoring.end) or scoring.table_rows or scoring.needed:
        return False
    words = weights.item_size, scoring.end.item_size
    steps = weights.strides[2], scale.strides[1], table.strides[1]
    return bool(
        q.shape[2] == heads
        and q.shape[3] == q.strides[2] == 128
        and scoring.k.shape[1] == _run_keys(scoring) == 64
        and all(size == 4 for size in (*words, *steps))
    )


def problem_of(scoring: Scoring, thresholded: bool = False, counts: bool = False) -> ScoreProblem:
    sequences, queries, heads, items = scoring.q.shape
    return ScoreProblem(
        scoring.format, sequences, queries, heads, items,
        columns=scoring.slots if scoring.candidates else scoring.columns,
        aligned=tma.can_read(scoring.q) and tma.can_read(scoring.k), thresholded=thresholded,
        paged=bool(scoring.table), candidates=bool(scoring.candidates),
        in_runs=bool(_run_keys(scoring)), counts=counts,
    )  # fmt: skip


def fields_of(scoring: Scoring) -> dict[str, Any]:
    """The fields of `ScoreParams` that describe the operands."""
    arrays = {name: x for name, x in scoring._asdict().items() if isinstance(x, Tensor)}
    sizes = zip(("sequences", "queries", "heads", "dimensions"), scoring.q.shape, strict=True)
    page = scoring.k.shape[1] if scoring.table else _SINGLE_PAGE
    return (
        arrays
        | dict(sizes)
        | {
            "columns": scoring.columns,
            "padded_heads": padded_heads(scoring.q.shape[2]),
            "needed": scoring.needed and scoring.needed.address,
            "causal": scoring.lag is not None,
            "lag": scoring.lag,
            "shortest": scoring.shortest,
            "longest": INT32_MAX if scoring.longest is None else scoring.longest,
            "rebase_mask": scoring.rebase_mask,
            "slots": scoring.slots,
            "indexed": scoring.indexed,
            "candidate_shift": scoring.candidate_size.bit_length() - 1,
            "page_keys": page,
            "page_fraction": (2**32 - 1) // page,
            "weight_type": scoring.weights and scoring.weights.dtype,
            "run_shift": max(0, _run_keys(scoring).bit_length() - 1),
            "tables": scoring.table.shape[0] if scoring.table else 0,
            "pages": scoring.k.shape[0],
            "step": 1,
        }
    )


def score(call: Call, scoring: Scoring, target: Target) -> None:
    columns, step = scoring.columns, 1 if target.step is None else target.step
    keys = scoring if target.step is None else scoring.sample(step)
    problem = problem_of(keys, target.threshold is not None, target.histograms is not None)
    launch, unit, most_units, splits = plan.plan(problem, call.gpu.limits)
    each = divide_up(problem.queries, unit)
    if most_units and problem.sequences * each > most_units:
        most = most_units // each * problem.queries or most_units * unit
        return in_parts(call, 0, most, unit, score, scoring, target)

    fields = fields_of(keys) | target._asdict()
    fields |= {
        "columns": columns,
        "step": step,
        "splits": splits,
        "unit_queries": unit,
        "unit_shift": apply(int.bit_length, min(unit, 32) - 1),
        "sequence_units": each,
        "block_fraction": (2**32 - 1) // launch.blocks,
        "flip": 0 if fields.pop("largest") else 1 << 31,
        "capacity": target.scores.shape[-1],
        "histograms_at": launch.shared_bytes - unit * HISTOGRAM_BYTES if target.histograms else 0,
    }
    if isinstance(kernel := launch.kernel, StreamKernel):
        fields["key_map"] = tma.tensor_map(call, keys.k, kernel.stage_keys)
    elif kernel.source == SM90_PAGED:
        fields["key_map"] = tma.tensor_map(call, keys.k, _run_keys(keys), ahead=False)
        if kernel in USUAL and each == 1 and _is_usual(scoring, kernel.head_step):
            one_query = bool(problem.queries == 1 and not scoring.lag)
            launch = launch._replace(kernel=kernel._replace(usual=True, one_query=one_query))
    call.launch(launch, params.of(kernel.source).pack(fields))


def _by_rows(call: Call, kernel: Kernel, scoring: Scoring, **more: Any) -> None:
    if 0 not in (*scoring.leading, scoring.columns):
        splits = divide_up(scoring.columns if scoring.candidates else scoring.width, _FILL_COLUMNS)
        launch = Launch(kernel, math.prod(scoring.leading) * splits, _FILL_THREADS, 0)
        fields = fields_of(scoring) | more | {"splits": splits}
        call.launch(launch, params.of(kernel.source).pack(fields))


def fill(call: Call, scoring: Scoring, scores: Tensor) -> None:
    """Writes -inf wherever `score` may write nothing."""
    _by_rows(call, plan.FILL, scoring, scores=scores)


def mask(call: Call, scoring: Scoring, masking: Masking) -> None:
    _by_rows(call, plan.MASK, scoring, **masking._asdict())


def survey(call: Call, scoring: Scoring, widths: list[int]) -> Tensor:
    """The `needed` flags of the passes after the first: a second narrow one, and the rest.

    `widths` are the longest windows of the narrow passes.
    """
    flags = call.workspace.rows((), 2, "int32")
    fields = fields_of(scoring._replace(needed=flags, shortest=widths[0] + 1))
    packed = params.of(plan.SURVEY.source).pack(fields | {"longest_narrow": widths[-1]})
    call.launch(Launch(plan.SURVEY, 1, _SURVEY_THREADS, 0), packed)
    return flags
