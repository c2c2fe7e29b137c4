"""`topk` on a GPU: plans each batch of rows, and launches it."""

import functools
import operator
from collections.abc import Iterator, Sequence

from .._runtime.libraries import Library
from .._runtime.program import SCRATCH, Device, Program, Step, symbol
from . import general as _general
from . import params as _params
from . import plan as _plan
from . import tuning as _planner
from .request import Batch, Operands, Request, batches


def problem(request: Request, batch: Batch, address: int) -> _plan.Problem:
    source = batch.operands.input
    rows, columns = source.shape
    aligned = not ((address + batch.offsets[0]) | source.strides[0]) % _plan.VECTOR_BYTES
    nan_last = request.on_nan == "last"
    shape = source.dtype, rows, columns, request.k
    return _plan.Problem(*shape, request.by_rank, nan_last, aligned, request.from_lists)


@functools.lru_cache(maxsize=4096)
def _launches(
    request: Request, limits: _plan.Limits, misalignment: int
) -> list[tuple[_plan.Plan, tuple[int, ...] | None, bytes]]:
    launches = []
    for batch in batches(request):
        plan = _planner.plan(problem(request, batch, misalignment), limits)
        offsets = batch.offsets if any(batch.offsets) else None
        launches.append((plan, offsets, _params.pack_rest(request, batch, plan.geometry)))
    return launches


@functools.lru_cache(maxsize=256)
def _general_program(request: Request, limits: _plan.Limits) -> Program:
    addresses = [symbol(1 + place) for place in range(len(Operands._fields))]
    made = _general.steps(request, addresses, SCRATCH, limits)
    return Program(made, _general.scratch_bytes(request, limits), request.operands.input.device)


def select(
    request: Request, addresses: list[int], library: Library, device: Device, stream: int
) -> None:
    if request.is_general:
        return _general_program(request, device.limits).run(addresses, library, device, stream)
    # One launch as a rule, and no scratch: a Program would only add to the call's host time.
    for plan, offsets, rest in _launches(request, device.limits, addresses[0] % _plan.VECTOR_BYTES):
        moved = map(operator.add, addresses, offsets) if offsets else addresses
        device.launch(plan, _params.ADDRESSES.pack(*moved) + rest, stream)


def steps(
    request: Request, addresses: Sequence[int], scratch: int, limits: _plan.Limits
) -> Iterator[Step]:
    """`select` as part of a larger Program."""
    if request.is_general:
        yield from _general.steps(request, addresses, scratch, limits)
        return
    for plan, offsets, rest in _launches(request, limits, addresses[0] % _plan.VECTOR_BYTES):
        yield plan, (*(map(operator.add, addresses, offsets) if offsets else addresses), rest)
