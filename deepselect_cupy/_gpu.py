"""`topk` on a GPU: plans each batch of rows, and launches it."""

from typing import Protocol

from . import _params, _plan
from ._request import Options, Rows, batches


class Device(Protocol):
    limits: _plan.Limits

    def launch(self, plan: _plan.Plan, params: bytes, stream: int) -> None: ...


def select(rows: Rows, options: Options, device: Device, stream: int) -> None:
    for batch in batches(rows):
        source = batch.rows.input
        count, columns = source.shape
        aligned = (source.address | (source.strides[0] if count > 1 else 0)) % _plan.VECTOR_BYTES == 0
        nan_last = options.on_nan == "last"
        problem = _plan.Problem(source.dtype, count, columns, options.k, options.by_rank, nan_last, aligned)
        plan = _plan.plan(problem, device.limits)
        device.launch(plan, _params.pack(batch, options, plan), stream)
