"""The kernels' one argument: `Params` in cuda_src/params.cuh, field for field."""

import struct

from ._plan import Plan
from ._request import Batch, Options

LAYOUT = struct.Struct("=" + "Qqq" * 8 + "7q" + "7I" + "11I")
_ON_NAN = {"abort": 0, "mark": 1, "first": 2, "last": 2}
_ABSENT = (0, 0, 0)


def pack(batch: Batch, options: Options, plan: Plan) -> bytes:
    rows, table = batch.rows, options.page_table
    operands: list[int] = []
    for view in (*rows, table):
        # An empty page table may have no address, and must still count as present.
        operands += (view.address or 16, view.strides[0], view.item_size) if view else _ABSENT
    return LAYOUT.pack(
        *operands,
        *((*table.shape, table.strides[1]) if table else _ABSENT),
        options.page_size,
        batch.first_row,
        batch.row_step,
        options.index_fill,
        options.value_fill,
        rows.input.shape[1],
        options.k,
        options.largest,
        bool(rows.begin or rows.end),
        bool(rows.offset or table),
        _ON_NAN[options.on_nan],
        *plan.geometry,
    )
