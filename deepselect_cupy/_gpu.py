"""`topk` on a GPU: plans each batch of rows, and launches it."""

import functools
import operator
from typing import Protocol

from . import _params, _plan, _planner
from ._request import Request, batches


class Device(Protocol):
    limits: _plan.Limits

    def launch(self, plan: _plan.Launch, params: bytes, stream: int) -> None: ...


@functools.lru_cache(maxsize=4096)
def _launches(
    request: Request, limits: _plan.Limits, misalignment: int
) -> list[tuple[_plan.Plan, tuple[int, ...] | None, bytes]]:
    launches = []
    for batch in batches(request):
        source = batch.operands.input
        rows, columns = source.shape
        aligned = not ((misalignment + batch.offsets[0]) | source.strides[0]) % _plan.VECTOR_BYTES
        nan_last = request.on_nan == "last"
        problem = _plan.Problem(
            source.dtype, rows, columns, request.k, request.by_rank, nan_last, aligned
        )
        plan = _planner.plan(problem, limits)
        offsets = batch.offsets if any(batch.offsets) else None
        launches.append((plan, offsets, _params.pack_rest(request, batch, plan)))
    return launches


def select(request: Request, addresses: list[int], device: Device, stream: int) -> None:
    for plan, offsets, rest in _launches(request, device.limits, addresses[0] % _plan.VECTOR_BYTES):
        moved = map(operator.add, addresses, offsets) if offsets else addresses
        device.launch(plan, _params.ADDRESSES.pack(*moved) + rest, stream)
