"""The operations that compute their own scores, given how to check their operands."""

from collections.abc import Callable
from typing import Any

from .._core.checks import integer
from .._core.layout import Layout, Tensor
from .._runtime.trace import Call
from .._topk import TopK
from .._topk.checks import Role, checked
from .._topk.options import ARRAYS
from .._topk.request import Operands, Request
from .._topk.select import with_outputs
from .operands import Scoring, Target
from .pipeline import Pipeline, score

WORKSPACE_BYTES = 480 << 20  # under 512 MB, even once an allocator has rounded it up
Check = Callable[[dict[str, Tensor]], Scoring]


def _matrix(call: Call, scoring: Scoring) -> Layout:
    sequences, queries = scoring.leading
    return Layout.contiguous((sequences * queries, scoring.columns), "float32", call.device)


def scores(check: Check, call: Call) -> Any:
    scoring = check(call.arrays)
    matrix, made = call.empty(_matrix(call, scoring))
    score(call, scoring, Target(matrix.split(scoring.leading), masks=True))
    return call.result(made)


def top(
    check: Check, call: Call, topk: Any, workspace_bytes: Any, k_name: str = "topk", **options: Any
) -> TopK:
    """Options are checked as those of a `topk` of the whole score matrix, which never exists."""
    scoring = check(call.arrays)
    arrays = {name: call.arrays[name] for name in ARRAYS if name in call.arrays}
    arrays["input"] = Tensor(0, _matrix(call, scoring))
    request = checked(call, Role(k_name=k_name), arrays, topk, options)
    room = WORKSPACE_BYTES if workspace_bytes is None else workspace_bytes
    pipeline = Pipeline(call, integer("workspace_bytes", room, 0, 2**63))

    def fill(_: Call, request: Request) -> None:
        by_sequence = (tensor and tensor.split(scoring.leading) for tensor in request.operands)
        pipeline.run(scoring, request._replace(operands=Operands._make(by_sequence)))

    return with_outputs(call, request, fill)
