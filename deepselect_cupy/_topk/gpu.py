"""The launches of the tuned kernels: one for each batch of rows."""

from typing import Any

from .._core.sizes import size_class
from .._core.symbols import apply
from .._runtime import params
from .._runtime.launch import VECTOR_BYTES, Launch, Limits
from .._runtime.trace import Call
from . import tuning
from .plan import LISTS, SLOTS, Epilogue, Plan, Problem
from .request import Request, batches

_EXACT_ROWS = 1024  # below this, the planner's tables have steps


def fields(batch: Request) -> dict[str, Any]:
    """`Params` of cuda_src/topk/params.cuh, but for the plan."""
    operands, table = batch.operands, batch.page_table
    tables, table_width = table.shape if table else (0, 0)
    return {
        "input": operands.input,
        "begin": operands.begin,
        "end": operands.end,
        "rows": operands.input.shape[0],
        "columns": operands.input.shape[1],
        "k": batch.k,
        "largest": batch.largest,
        "windowed": bool(operands.begin or operands.end),
        "on_nan": batch.on_nan if batch.on_nan in ("abort", "mark") else "rank",
        "first_row": batch.first_row,
        "row_step": batch.row_step,
        "indices": operands.output_idx,
        "values": operands.output_val,
        "index_fill": batch.index_fill,
        "value_fill": batch.value_fill,
        "skips_empty": batch.skips_empty,
        "translated": bool(batch.base is not None or operands.output_idx_offset or table),
        "offset": operands.output_idx_offset,
        "base": batch.base,
        "page_rows": operands.page_rows,
        "page_table": table,
        "tables": tables,
        "table_width": table_width,
        "page_size": batch.page_size,
    }


def _class_plan(limits: Limits, dtype: str, rows: int, columns: int, *rest: Any) -> Plan:
    rows = rows if rows <= _EXACT_ROWS else size_class(rows)
    return tuning.plan(limits, dtype, rows, size_class(columns), *rest)


def launch(call: Call, batch: Request, epilogue: Epilogue, **more: Any) -> None:
    """`more` are the fields that the epilogue's kernel adds to `Params`."""
    source = batch.operands.input
    rows, columns = source.shape
    aligned = not (source.address | source.strides[0]) % VECTOR_BYTES
    order = batch.by_rank, batch.on_nan == "last"
    problem = Problem(source.dtype, rows, columns, batch.k, *order, aligned, epilogue)
    plan = apply(_class_plan, call.gpu.limits, *problem)
    cluster = plan.geometry.cluster
    call.launch(
        Launch(plan.kernel, rows * cluster, plan.threads, plan.shared_bytes, cluster),
        params.of(epilogue.source).pack(fields(batch) | {"plan": plan.geometry} | more),
    )


def select(call: Call, request: Request) -> None:
    for batch in batches(request):
        if counters := batch.operands.counters:
            launch(call, batch, LISTS, ids=batch.operands.ids, counters=counters)
        else:
            launch(call, batch, SLOTS)
