"""The kernels' one argument: `Params` in cuda_src/topk/params.cuh, field for field."""

import struct

from .plan import Geometry
from .request import Batch, Operands, Request

ADDRESSES = struct.Struct(f"={len(Operands._fields)}Q")
_REST = struct.Struct(
    f"={len(Operands._fields)}q{len(Operands._fields)}B7x8q9I{len(Geometry._fields)}I4x"
)
_ON_NAN = {"abort": 0, "mark": 1, "first": 2, "last": 2}


def pack_rest(request: Request, batch: Batch, geometry: Geometry) -> bytes:
    """All that follows the addresses."""
    operands, table = batch.operands, batch.operands.page_table
    return _REST.pack(
        *(layout.strides[0] if layout else 0 for layout in operands),
        *(layout.item_size if layout else 0 for layout in operands),
        *((*table.shape, table.strides[1]) if table else (0, 0, 0)),
        request.page_size,
        batch.first_row,
        batch.row_step,
        request.base,
        request.index_fill,
        request.value_fill,
        *operands.input.shape,
        request.k,
        request.largest,
        bool(operands.begin or operands.end),
        bool(request.base or operands.output_idx_offset or table),
        _ON_NAN[request.on_nan],
        request.skips_empty,
        *geometry,
    )
