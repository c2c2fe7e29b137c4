"""`sample` on a GPU: a sorted selection whose output stage draws."""

import operator
import struct
from collections.abc import Iterator

from .._core.layout import Layout
from .._runtime.program import Part, Step, Tensor, strided, symbol
from .._topk import gpu as _gpu
from .._topk import params as _params
from .._topk import tuning as _planner
from .._topk.plan import MAX_K, Limits
from .._topk.request import Operands, Request, batches

SETTINGS = ("top_k", "top_p", "min_p", "temperature", "uniform")  # `Sampling` in topk/params.cuh


def _flat(tensor: Tensor, axes: int) -> Tensor:
    layout = tensor.layout.merged(axes)
    assert layout
    return Tensor(tensor.address, layout)


def steps(given: dict[str, Tensor], scalars: tuple[float, ...], limits: Limits) -> Iterator[Step]:
    """The tokens and then the seed are numbered after the `given` arrays."""
    logits = _flat(given["logits"], len(given["logits"].layout.shape) - 1)
    rows, columns = logits.layout.shape
    tokens = Layout.contiguous((rows, 1), "int32", logits.layout.device)
    scalar = dict(zip(SETTINGS, scalars, strict=True))

    # The selection is planned for the largest k that a row may have, if it can sort so many.
    most = min(int(scalar["top_k"]) or columns, columns)
    if "temperature" not in given and scalar["temperature"] == 0:
        most = 1
    k = max(1, min(most, MAX_K))
    operands = Operands._make((logits.layout, tokens, *[None] * (len(Operands._fields) - 2)))
    request = Request(operands, k, True, True, "mark", index_fill=-1, value_fill=0, page_size=1)
    addresses = (logits.address, symbol(len(given) + 1), *[0] * (len(operands) - 2))
    for batch in batches(request):
        problem = _gpu.problem(request, batch, logits.address)
        plan = _planner.plan(problem._replace(draws=True, draws_beyond=most > k), limits)
        parts: list[Part] = [*map(operator.add, addresses, batch.offsets)]
        parts.append(_params.pack_rest(request, batch, plan.geometry))
        for name in SETTINGS:
            array = given.get(name)
            array = array and _flat(array, len(array.layout.shape))
            parts += strided(array and array.rows(batch.first_row, problem.rows, 0))
            parts.append(struct.pack("=d", scalar[name]))
        yield plan, [*parts, symbol(len(given) + 2)]
