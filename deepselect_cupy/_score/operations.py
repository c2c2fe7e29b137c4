"""The indexer's operations, given how to check their operands."""

import math
from collections.abc import Callable
from typing import Any

from .._core import checks as check
from .._core.layout import Layout, Shape, Tensor
from .._runtime.trace import Call
from .._topk import TopK
from .._topk.api import SCALARS
from .._topk.checks import Role, checked
from .._topk.options import ARRAYS
from .._topk.request import Operands, Request
from .._topk.select import with_outputs
from . import gpu, host
from .operands import Checked
from .scorer import mask, score, select_keys
from .scoring import Masking, Scoring, Target

Check = Callable[..., Checked]  # takes the arrays, and the scalars that describe them


def _matrix(call: Call, scoring: Scoring, rows: Shape) -> Layout:
    return Layout.contiguous(
        (*rows, scoring.slots if scoring.indexed else scoring.columns), "float32", call.device
    )


def _by_sequence(tensor: Tensor, scoring: Scoring, rows: Shape) -> Tensor:
    return tensor if len(rows) == 2 else tensor.split(scoring.leading)


def scores(check_operands: Check, call: Call, fill: Any, **described: Any) -> Any:
    scoring, rows = check_operands(call.arrays, **described)
    layout = _matrix(call, scoring, rows)
    if given := call.arrays.get("out"):
        check.output("out", given.layout, ("float32",), layout.shape)
        call.will_write(("out",))
    matrix = _by_sequence(call.output("out", layout), scoring, rows)
    fills = check.flag("fill", fill) and not scoring.indexed
    if fills and (scoring.begin or scoring.end or scoring.candidates):
        if call.gpu:
            gpu.fill(call, scoring, matrix)
        else:
            call.do(host.fill, matrix)
    score(call, scoring, Target(matrix))
    if fills and scoring.key_mask and not scoring.candidates:
        mask(call, scoring, Masking(matrix, -math.inf))
    return call.result("out")


def top(check_operands: Check, call: Call, topk: Any, workspace_bytes: Any, **options: Any) -> TopK:
    """Options are checked as those of a `topk` of the whole score matrix, which never exists."""
    described = {name: value for name, value in options.items() if name not in SCALARS}
    scoring, rows = check_operands(call.arrays, **described)
    arrays = {name: call.arrays[name] for name in ARRAYS if name in call.arrays}
    arrays["input"] = Tensor(0, _matrix(call, scoring, rows))
    request = checked(call, Role(), arrays, topk, options)
    if scoring.candidates and request.ranks_by_place:
        raise ValueError(
            "candidate_blocks was given with keep_first, keep_last or block_size; use those in the "
            "call that picks the blocks"
        )
    call.workspace.limit(workspace_bytes)

    def fill(_: Call, request: Request) -> None:
        operands = Operands._make(t and _by_sequence(t, scoring, rows) for t in request.operands)
        if options["relative"] and request.block_size == 1:
            operands = operands._replace(origin=scoring.begin)
        select_keys(call, scoring, request._replace(operands=operands))

    return with_outputs(call, request, fill)
