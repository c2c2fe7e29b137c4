"""The launches of the tuned kernels: one for each batch of rows, and one for its outliers."""

from typing import Any

from .._core.sizes import divide_up, size_class
from .._core.symbols import apply
from .._runtime import params
from .._runtime.launch import VECTOR_BYTES, Launch, Limits
from .._runtime.trace import Call
from . import planner, tiny
from .plan import LISTS, MERGES, SLOTS, Epilogue, SelectPlan, SelectProblem
from .request import Request, batches

_EXACT_ROWS = 1024  # below this, the planner's tables have steps
# For each multiprocessor, in a launch on lists that may be idle. On an H200, 4096 windows of 4096
# in 256K keys take 329 microseconds, and 340 with no limit.
_LIST_THREADS = 4096


def fields(batch: Request) -> dict[str, Any]:
    """`Params` of cuda_src/topk/params.cuh, but for the plan."""
    operands, table, raw = batch.operands, batch.page_table, batch.operands.output_raw_idx
    tables, table_width = table.shape if table else (0, 0)
    return {
        "input": operands.input,
        "begin": operands.begin,
        "end": operands.end,
        "rows": operands.input.shape[0],
        "columns": operands.input.shape[1] if batch.columns is None else batch.columns,
        "rebase_mask": batch.rebase_mask,
        "length_mask": 2**32 - 1 if batch.end_is_length else 0,
        "k": batch.k,
        "largest": batch.largest,
        "windowed": batch.is_windowed,
        "on_nan": "rank" if batch.on_nan in ("first", "last") else batch.on_nan,
        "first_row": batch.first_row,
        "row_step": batch.row_step,
        "indices": operands.output_idx,
        "values": operands.output_val,
        "index_fill": batch.index_fill,
        "value_fill": batch.value_fill,
        "skips_empty": batch.skips_empty,
        "needed": batch.needed and batch.needed.address,
        "bare": batch.is_bare,
        "translated": batch.is_translated,
        "raw_indices": raw,
        "offset": operands.output_idx_offset,
        "base": batch.base,
        "origin": operands.origin,
        "page_rows": operands.page_rows,
        "page_table": table,
        "tables": tables,
        "table_width": table_width,
        "page_size": batch.page_size,
        "keep_first": batch.keep_first,
        "keep_last": batch.keep_last,
        "block_shift": batch.block_size.bit_length() - 1,
        "ids": operands.ids,
        "counters": operands.counters,
        "histograms": operands.histograms,
        "late_windows": batch.late_windows,
        "of_search": batch.of_search,
        "folds": len(batch.folds),
        "fold_sizes": [size for size, _ in batch.folds],
        "fold_strides": [stride for _, stride in batch.folds],
    }


def ranking_fields(request: Request) -> dict[str, Any]:
    """The fields of `GeneralParams` in cuda_src/topk/general.cuh that say how elements rank."""
    return request.ranking._asdict() | {"absent_id": request.absent_id, "by_rank": request.by_rank}


def _class_plan(
    limits: Limits, most: int, dtype: str, rows: int, columns: int, *rest: Any
) -> SelectPlan:
    """One plan for all shapes of a size class, up to `most` columns."""
    rows = rows if rows <= _EXACT_ROWS else size_class(rows)
    return planner.plan(limits, dtype, rows, min(size_class(columns), most), *rest)


def launch(call: Call, batch: Request, epilogue: Epilogue, **more: Any) -> None:
    """`more` are the fields that the epilogue's kernel adds to `Params`."""
    source = batch.operands.input
    rows, columns = source.shape
    problem = SelectProblem(
        source.dtype, rows, columns, batch.k,
        by_rank=batch.by_rank and epilogue != MERGES,  # merge_rows.cu is told its order at launch
        nan_last=batch.nan_last, aligned=batch.is_aligned, epilogue=epilogue,
        windowed=batch.is_windowed,
        extended=batch.is_extended and epilogue != LISTS,  # a list leaves NaN to the dense pass
        blocks=batch.block_size > 1, plain=batch.is_plain, counted=bool(batch.operands.histograms),
    )  # fmt: skip
    most = batch.most_merged if epilogue == MERGES else 1 << 31
    plan = apply(_class_plan, call.gpu.limits, most, *problem)
    # A launch that skips empty rows has nothing to do as a rule, and a second would double that.
    # One with a flag lets its successor start before the inputs are written.
    if batch.skips_empty or batch.needed:
        plan = apply(SelectPlan.alone, plan)
    common, pack = fields(batch) | more, params.of(epilogue.source).pack

    def enqueue(plan: SelectPlan, clusters: int) -> None:
        cluster = plan.geometry.cluster.value
        shape = clusters * cluster, plan.threads, plan.shared_bytes, cluster
        # PDL pays only behind one of our own kernels, which let their successors start early.
        launch = Launch(plan.kernel, *shape, overlaps=call.has_launched)
        call.launch(launch, pack(common | {"plan": plan.geometry}))

    clusters = divide_up(rows, plan.geometry.ragged.rows)
    if epilogue == LISTS and batch.needed:
        most = call.gpu.limits.multiprocessors * (_LIST_THREADS // plan.threads)
        clusters = apply(min, clusters, most)
    enqueue(plan, clusters)
    if problem.windowed and plan.helper:
        enqueue(plan.helper, plan.geometry.helping.most_outliers)


def _is_tiny(batch: Request) -> bool:
    source = batch.operands.input
    if batch.is_windowed or batch.is_translated or batch.is_extended:
        return False
    return tiny.serves(source.dtype, source.shape[1], batch.k)


def _launch_tiny(call: Call, batch: Request) -> None:
    source = batch.operands.input
    rows, columns = source.shape
    made = apply(tiny.plan, call.gpu.limits, source.dtype, rows, columns, batch.k, batch.nan_last)
    whole, pack = fields(batch), params.of(tiny.SOURCE).pack
    repeated = {name: whole[name] for name in tiny.REPEATED} | {
        "lane_shift": made.lane_shift,
        "aligned": batch.is_aligned and not columns * source.item_size % VECTOR_BYTES,
        "by_rank": batch.by_rank,
    }
    call.launch(made.launch, pack(repeated | {"all": whole}))


def select(call: Call, request: Request) -> None:
    for batch in batches(request):
        if batch.operands.counters:
            launch(call, batch, LISTS, complete=batch.complete_lists)
        elif batch.operands.ids:
            launch(call, batch, MERGES, **ranking_fields(batch))
        elif _is_tiny(batch):
            _launch_tiny(call, batch)
        else:
            launch(call, batch, SLOTS)
