"""The steps of a checked selection, for every operation that selects."""

import math
from collections.abc import Callable

from .._core.layout import merged_axes
from .._runtime import copies, params
from .._runtime.trace import Call
from . import TopK, general, gpu, host
from .options import OUTPUTS
from .request import Request

_MOST_FOLDS = params.declared("Params").fields["fold_sizes"][1].size // 4


def select(call: Call, request: Request) -> None:
    if not call.gpu:
        call.do(host.select, request)
    elif request.is_general:
        general.select(call, request)
    else:
        gpu.select(call, request)


def with_outputs(call: Call, request: Request, fill: Callable[[Call, Request], None]) -> TopK:
    """Makes the outputs that the caller did not give, has them filled, and returns all."""
    for name in ("output_idx", "output_val"):
        if name not in call.arrays and (wanted := getattr(request.operands, name)):
            request = request.on(**{name: call.output(name, wanted.layout)})
    fill(call, request)
    return TopK(call.result("output_val"), call.result("output_idx"))


def select_given(call: Call, request: Request, spreads: bool = False) -> None:
    """Selects among the caller's own arrays, in as many launches whatever their strides.

    If it `spreads`, a few huge rows get the whole GPU, for which it takes scratch memory.
    """
    source, outputs = request.operands.input, []
    if not call.gpu or 0 in source.shape[:-1]:
        return select(call, request)
    axes = len(source.shape) - 1
    for name, tensor in request.operands._asdict().items():
        if not tensor:
            continue
        has_rows = name not in ("input", "ids") or tensor.layout.has_contiguous_rows()
        if has_rows and (axes < 2 or tensor.layout.merged(axes)):
            continue
        if name in OUTPUTS:
            outputs.append((stand_in := copies.scratch(call, tensor.layout), tensor))
        elif name == "input" and has_rows:
            folds = merged_axes(zip(source.shape[:-1], source.strides, strict=False))[::-1]
            if len(folds) > _MOST_FOLDS or math.prod(source.shape[:-1]) >= 2**32:
                continue
            request = request._replace(folds=tuple(folds))
            stand_in = source.viewed(source.shape, (*[0] * axes, source.strides[-1]))
        else:
            stand_in = copies.contiguous(call, tensor)
        request = request.on(**{name: stand_in})
    spreads = spreads and general.is_faster(request, call.gpu.limits)
    (general.select if spreads else select)(call, request)
    for stand_in, given in outputs:
        copies.copy(call, stand_in, given)
