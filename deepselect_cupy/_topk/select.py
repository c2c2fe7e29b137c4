"""The steps of a checked selection, for every operation that selects."""

from collections.abc import Callable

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


def with_outputs(call: Call, request: Request, fill: Callable[[Call, Request], None]) -> TopK:
    """Makes the outputs that the caller did not give, has them filled, and returns all."""
    made = {}
    for name in ("output_idx", "output_val"):
        if name not in call.arrays and (wanted := getattr(request.operands, name)):
            tensor, made[name] = call.empty(wanted.layout)
            request = request.on(**{name: tensor})
    fill(call, request)
    results = {name: call.result(array) for name, array in made.items()}
    return TopK._make(
        call.given(name) if name in call.arrays else results.get(name)
        for name in ("output_val", "output_idx")
    )


def select_given(call: Call, request: Request, **names: str) -> TopK:
    """Selects among the caller's own arrays. `names` are theirs for the `input` and any `ids`."""
    for operand, name in names.items():
        tensor = getattr(request.operands, operand)
        if call.gpu and not tensor.layout.has_contiguous_rows():
            request = request.on(**{operand: call.contiguous(name, tensor)})
    return with_outputs(call, request, select)
