"""`sample` on a GPU: a sorted selection whose epilogue draws."""

from typing import Any

from .._core.layout import Tensor
from .._runtime import copies
from .._runtime.trace import Call
from .._topk import gpu
from .._topk.plan import MAX_K
from .._topk.request import Operands, Request, batches
from .plan import DRAW, DRAW_BEYOND


def _flat(call: Call, name: str, kept_axes: int) -> Tensor:
    """With one leading axis, and `kept_axes` contiguous ones behind it. It may be a copy."""
    tensor = call.arrays[name]
    axes = len(tensor.shape) - kept_axes
    layout = tensor.layout.merged(axes)
    if not layout or (kept_axes and not layout.has_contiguous_rows()):
        tensor = copies.contiguous(call, tensor)
        layout = tensor.layout.merged(axes)
    assert layout
    return Tensor(tensor.address, layout)


def draw(call: Call, tokens: Tensor, seed: int | None, settings: dict[str, Any]) -> None:
    """A setting is a number, or None if there is an array of its name."""
    logits = _flat(call, "logits", 1)
    rows, columns = logits.shape
    arrays = {name: _flat(call, name, 0) for name in settings if name in call.arrays}

    # The selection is planned for the largest k that a row may have, if it can sort so many.
    most = min(settings["top_k"] or columns, columns)
    if settings["temperature"] == 0:
        most = 1
    k = max(1, min(most, MAX_K))
    request = Request(Operands(logits, tokens.viewed((rows, 1), (4, 4))), k, True, True, "mark")
    for batch in batches(request):
        own = {
            name: a.rows(batch.first_row, batch.operands.input.shape[0], 0)
            for name, a in arrays.items()
        }
        fields = {name: {"array": own.get(name), "scalar": x} for name, x in settings.items()}
        epilogue = DRAW_BEYOND if most > MAX_K else DRAW
        gpu.launch(call, batch, epilogue, seeded=seed is not None, seed=seed, **fields)
