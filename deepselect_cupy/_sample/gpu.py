"""The sampler's functions on a GPU."""

import math
from typing import Any

from .._core import checks as check
from .._core.layout import Layout, Tensor
from .._core.symbols import apply
from .._runtime import copies, params
from .._runtime.trace import Call
from .._topk import gpu
from .._topk.plan import divisor
from .._topk.request import Operands, Request, batches
from .._topk.select import select
from . import plan
from .request import REALS, SETTINGS, Draw, is_greedy


def _flat(call: Call, tensor: Tensor, kept_axes: int = 0) -> Tensor:
    """A view, or else a copy, with one leading axis and `kept_axes` contiguous ones behind it."""
    axes = len(tensor.shape) - kept_axes
    layout = tensor.layout.merged(axes)
    if not layout or (kept_axes and not layout.has_contiguous_rows()):
        tensor = copies.contiguous(call, tensor)
        layout = tensor.layout.merged(axes)
    assert layout
    return Tensor(tensor.address, layout)


def _setting(call: Call, name: str, given: Any, first_row: int = 0) -> dict[str, Any]:
    """A `Setting` of cuda_src/sample/settings.cuh."""
    if isinstance(given, Tensor):
        return {"array": _flat(call, given).rows(first_row, 1, 0)}
    return {"real" if name in REALS else "integer": given}


def _draw(call: Call, draw: Draw, logits: Tensor, results: Tensor) -> None:
    """Launches the draw. Both `logits` and `results` have one leading axis."""
    top_k = None if isinstance(draw.top_k, Tensor) else draw.top_k
    top_k = 1 if is_greedy(draw.top_k, draw.temperature) else top_k
    k, epilogue = plan.selection(top_k, logits.shape[1])
    for batch in batches(Request(Operands(logits, results), k=k, by_rank=True, on_nan="mark")):
        settings = [
            {"array": getattr(draw, name), "entries": getattr(draw, name).shape[0]}
            if draw.requests_for(name)
            else _setting(call, name, getattr(draw, name), batch.first_row)
            for name in SETTINGS
        ]
        requests = draw.requests and _flat(call, draw.requests).rows(batch.first_row, 1, 0)
        fields: dict[str, Any] = {
            "order": draw.order,
            "source": draw.source,
            "requests": requests,
            "settings": settings,
        }
        if plan.is_small(top_k, logits.shape[1]):
            launch = apply(plan.small_draw, logits.dtype, *(shape := batch.operands.input.shape))
            fields |= gpu.fields(batch) | {"plan": {"cluster": divisor(1)}}
            fields["tries_roughly"] = draw.source != "none" and plan.tries_roughly(*shape)
            call.launch(launch, params.of(epilogue.source).pack(fields))
        else:
            gpu.launch(call, batch, epilogue, **fields)


def sample(call: Call, draw: Draw, tokens: Tensor) -> None:
    logits = _flat(call, draw.logits, 1)
    _draw(call, draw, logits, tokens.viewed((logits.shape[0], 1), (4, 4)))


def filter_logits(call: Call, draw: Draw, probs: bool, out: Tensor) -> None:
    if 0 in out.shape:
        return
    logits = _flat(call, draw.logits, 1)
    rows, columns = logits.shape
    kept = copies.scratch(call, Layout.contiguous((rows, plan.KEPT_WORDS), "int32", call.device))
    _draw(call, draw, logits, kept)
    merges = out.layout.merged(len(out.shape) - 1) is not None
    target = out if merges else copies.scratch(call, out.layout)
    launch = apply(plan.filtering, logits.dtype, rows, columns)
    fields = {
        "logits": logits, "out": _flat(call, target, 1), "kept": kept, "columns": columns,
        "splits": launch.blocks // rows, "probs": probs,
    }  # fmt: skip
    call.launch(launch, params.of("sample/filter.cu").pack(fields))
    if not merges:
        copies.copy(call, target, out)


def logprobs(
    call: Call, logits: Tensor, tokens: Tensor, temperature: Any, logprob: Tensor, rank: Tensor,
    top_logprobs: Tensor, top_tokens: Tensor,
) -> None:  # fmt: skip
    """The results are contiguous."""
    if 0 in rank.shape:
        return
    logits, n = _flat(call, logits, 1), top_tokens.shape[-1]
    (rows, columns), k = logits.shape, max(n, 1)
    values = copies.scratch(call, Layout.contiguous((rows, k), logits.dtype, call.device))
    best = Layout.contiguous((rows, 1), "int32", call.device)
    indices = _flat(call, top_tokens, 1) if n else copies.scratch(call, best)
    none = check.float_bits("", -math.inf, logits.dtype)
    operands = Operands(logits, indices, values)
    select(call, Request(operands, k=k, by_rank=True, index_fill=-1, value_fill=none))
    launch = apply(plan.reduction, call.gpu.limits, logits.dtype, rows, columns)
    fields = {
        "input": logits, "columns": columns, "k": n, "indices": indices, "values": values,
        "plan": {"cluster": divisor(launch.cluster)},
        "temperature": _setting(call, "temperature", temperature),
        "token": _setting(call, "tokens", tokens),
        "logprob": _flat(call, logprob), "rank": _flat(call, rank),
        "top_logprobs": _flat(call, top_logprobs, 1),
    }  # fmt: skip
    call.launch(launch, params.of("sample/logprobs.cu").pack(fields))
