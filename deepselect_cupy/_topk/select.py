"""The steps of a checked selection, for every operation that selects."""

from collections.abc import Callable

from .._core.layout import Layout, Tensor
from .._runtime import copies
from .._runtime.trace import Call
from . import TopK, general, gpu, host
from .request import Request


def select(call: Call, request: Request) -> None:
    if not call.gpu:
        call.do(host.select, request)
    elif request.is_general:
        general.select(call, request)
    else:
        gpu.select(call, request)


def scratch_bytes(call: Call, request: Request, columns: int, listed: bool = False) -> int:
    """What it takes to select in one row of so many float32 scores."""
    row = Tensor(0, Layout.contiguous((1, columns), "float32", call.device))
    request = request.on(input=row, ids=row if listed else None)
    return general.row_scratch_bytes(request, call.gpu.limits) if call.gpu else 0


def with_outputs(call: Call, request: Request, fill: Callable[[Call, Request], None]) -> TopK:
    """Makes the outputs that the caller did not give, has them filled, and returns all."""
    for name in ("output_idx", "output_val"):
        if name not in call.arrays and (wanted := getattr(request.operands, name)):
            request = request.on(**{name: call.output(name, wanted.layout)})
    fill(call, request)
    return TopK(call.result("output_val"), call.result("output_idx"))


def select_given(call: Call, request: Request) -> None:
    """Selects among the caller's own arrays, whose rows need not be contiguous."""
    for name in ("input", "ids"):
        tensor = getattr(request.operands, name)
        if call.gpu and tensor and not tensor.layout.has_contiguous_rows():
            request = request.on(**{name: copies.contiguous(call, tensor)})
    select(call, request)
