"""The sparse-attention indexer: its scores, and their top k in bounded memory."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

from . import _cuda, _gpu, _gpu_scores, _host, _host_scores, _planner, _score_plan, _scoring, _views
from ._arguments import integer
from ._call import NAMES, SCALARS, check_apart, checked
from ._layout import Layout
from ._plan import divide_up, round_up
from ._request import Operands, Request
from ._scoring import Scoring, Tensor
from ._topk import TopK, topk

_WORKSPACE_BYTES = 480 << 20  # under 512 MB, even once an allocator has rounded it up
_ROW_ALIGNMENT = 32  # scores, so that each row starts on a cache line
_OUTPUT_ARRAYS = ("output_idx", "output_val", "output_idx_offset", "page_rows", "page_table")
_OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(topk).parameters.items()
    if name in (*SCALARS[1:], *_OUTPUT_ARRAYS, "stream")
}


class _Context:
    """One call's arrays, and the library, device and stream of its first."""

    def __init__(self, arrays: dict[str, Any], required: int, stream: Any) -> None:
        (name, self._like), *others = arrays.items()
        self.library, self.stream, view, self._scope = _views.first(name, self._like, stream)
        self.device = view[1].device
        self._views, self._borrows = {name: view}, not self.library.has_streams
        for place, (name, array) in enumerate(others, 1):
            if array is not None or place < required:
                self._views[name], borrowed = _views.other(
                    name, array, self.library, self.device, self.stream
                )
                self._borrows |= borrowed
        self.given = {name: Tensor(*view[:2]) for name, view in self._views.items()}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._scope or contextlib.nullcontext():
            try:
                yield
            finally:
                if self.stream is not None and self._borrows:
                    _cuda.gpu(self.device).hold(self._views, self.stream)

    def result(self, made: Any) -> Any:
        return self.library.result(made, self._like)

    def score(self, scoring: Scoring, out: Tensor, masks: bool) -> None:
        if self.stream is None:
            _host_scores.score(scoring, out)
        else:
            _gpu_scores.score(scoring, out, masks, _cuda.gpu(self.device), self.stream)

    def select(self, request: Request, addresses: list[int]) -> None:
        if self.stream is None:
            _host.select(request, addresses)
        else:
            _gpu.select(request, addresses, _cuda.gpu(self.device), self.stream)


def indexer_scores(
    q: Any,
    k: Any,
    weights: Any,
    *,
    k_scale: Any = None,
    begin: Any = None,
    end: Any = None,
    stream: Any = None,
) -> Any:
    """`score[i, j] = k_scale[j] * sum_h(weights[i, h] * relu(dot(q[i, h], k[j])))`, in float32.

    Args:
        q: `[Q, H, D]` float8_e4m3fn or bfloat16; on the host also float16 or float32. uint8 is
            read as float8_e4m3fn.
        k: `[S, D]`, of the same dtype.
        weights: float32 `[Q, H]`.
        k_scale: float32 `[S]`.
        begin, end: One integer a query. Outside `[begin, end)`, its scores are -inf.
        stream: As for `topk`.

    Returns:
        `[Q, S]`, an array of `q`'s library and device.
    """
    arrays = {"q": q, "k": k, "weights": weights, "k_scale": k_scale, "begin": begin, "end": end}
    context = _Context(arrays, 3, stream)
    scoring = _scoring.contiguous(context.given)
    layout = Layout.contiguous((scoring.leading[1], scoring.columns), "float32", context.device)
    with context.running():
        address, scores = context.library.allocator(layout)()
        context.score(scoring, Tensor(address, layout).split(scoring.leading), masks=True)
        return context.result(scores)


def indexer_topk(
    q: Any,
    k: Any,
    weights: Any,
    topk: int,
    *,
    k_scale: Any = None,
    begin: Any = None,
    end: Any = None,
    workspace_bytes: int | None = None,
    **options: Any,
) -> TopK:
    """`topk` of `indexer_scores` within each window, bit for bit, without holding all the scores.

    Args:
        q, k, weights, k_scale, begin, end: As for `indexer_scores`.
        topk: How many keys to select for each query.
        workspace_bytes: The most memory to use beyond inputs and outputs. The default is 480 MiB.
        options: Those of `topk`, other than `hint`.
    """
    arrays = {"q": q, "k": k, "weights": weights, "k_scale": k_scale, "begin": begin, "end": end}
    return _score_and_select(_scoring.contiguous, arrays, 3, topk, workspace_bytes, options)


def paged_indexer_topk(
    q: Any,
    kv_cache: Any,
    weights: Any,
    block_table: Any,
    context_lens: Any,
    topk: int,
    *,
    workspace_bytes: int | None = None,
    **options: Any,
) -> TopK:
    """`indexer_topk` for decoding, on a paged cache. Indices are positions in the sequence.

    Args:
        q: `[B, next_n, H, D]` float8_e4m3fn, or uint8 read as that.
        kv_cache: uint8 `[blocks, 64, 1, D + 4]`. A page holds 64 keys, then their float32 scales.
        weights: float32 `[B * next_n, H]`.
        block_table: int32 `[B, pages]`. The keys of a page outside the cache score -inf.
        context_lens: `[B, next_n]` integers: how many keys each query sees.
        topk, workspace_bytes, options: As for `indexer_topk`.

    Returns:
        `values` and `indices`, both `[B * next_n, topk]`.
    """
    arrays = {
        "q": q,
        "kv_cache": kv_cache,
        "weights": weights,
        "block_table": block_table,
        "context_lens": context_lens,
    }
    return _score_and_select(_scoring.paged, arrays, len(arrays), topk, workspace_bytes, options)


def _part_size(scoring: Scoring, row_bytes: int, workspace_bytes: Any) -> int:
    """How many queries, or sequences of a paged cache, to score at a time."""
    total, least = scoring.leading[scoring.axis], row_bytes * scoring.leading[1 - scoring.axis]
    room = (
        _WORKSPACE_BYTES
        if workspace_bytes is None
        else integer("workspace_bytes", workspace_bytes, 0, 2**63)
    )
    if room < least:
        raise ValueError(
            f"workspace_bytes is {room}; for {scoring.columns} keys it must be at least {least}"
        )
    most = room // max(1, least)
    if most >= total:
        return max(1, total)
    whole = 1 if scoring.table else _score_plan.block_queries(scoring.q.layout.shape[2])
    parts = divide_up(total, most // whole * whole or most)
    return min(round_up(divide_up(total, parts), whole), most)  # of nearly equal size


@functools.lru_cache(maxsize=4096)
def _part_request(whole: Request, operands: Operands, first_row: int) -> Request:
    return dataclasses.replace(whole, operands=operands, first_row=first_row)


def _score_and_select(
    check: Callable[[dict[str, Tensor]], Scoring],
    arrays: dict[str, Any],
    required: int,
    k: Any,
    workspace_bytes: Any,
    options: dict[str, Any],
) -> TopK:
    if unknown := options.keys() - _OPTIONS.keys():
        raise TypeError(f"{min(unknown)} is no option; they are {', '.join(_OPTIONS)}")
    options = _OPTIONS | options | {"topk": k}
    context = _Context(
        arrays | {name: options[name] for name in _OUTPUT_ARRAYS}, required, options["stream"]
    )
    given, scoring = context.given, check(context.given)
    leading, axis, columns = scoring.leading, scoring.axis, scoring.columns

    # The call is checked as a topk of the whole score matrix, though only parts of it ever exist.
    row_bytes = 4 * round_up(columns, _ROW_ALIGNMENT)
    matrix = Layout((math.prod(leading), columns), (row_bytes, 4), "float32", 4, context.device)
    tensors = {name: given[name] for name in _OUTPUT_ARRAYS if name in given}
    layouts = (matrix, *(tensors[name].layout if name in tensors else None for name in NAMES[1:]))
    call = checked(context.library, layouts, tuple(options[name] for name in SCALARS))
    for output in given.keys() & {"output_idx", "output_val"}:
        for name in given.keys() - {output}:
            check_apart(output, given[output].numpy(), name, given[name].numpy())
    size = _part_size(scoring, row_bytes, workspace_bytes)
    if context.stream is not None:
        _planner.check_k(call.request.k, columns)

    with context.running():
        results = {name: options[name] for name in ("output_val", "output_idx")}
        made = {}
        for name, make in (("output_val", call.make_values), ("output_idx", call.make_indices)):
            if make:
                address, made[name] = make()
                tensors[name] = Tensor(address, getattr(call.request.operands, name))
        table = tensors.pop("page_table", None)
        by_row = {name: tensor.split(leading) for name, tensor in tensors.items()}
        across = leading[1 - axis]
        with context.library.scratch(
            size * across * row_bytes, context.device, context.stream
        ) as address:
            scores = Tensor(address, matrix).split(leading)
            for first in range(0, leading[axis], size):
                count = min(size, leading[axis] - first)
                part, part_scores = scoring.part(first, count), scores.rows(0, count, axis)
                context.score(part, part_scores, masks=False)
                named = {name: tensor.rows(first, count, axis) for name, tensor in by_row.items()}
                found = named | {
                    "input": part_scores,
                    "begin": part.begin,
                    "end": part.end,
                    "page_table": table,
                }
                ordered = [found.get(name) for name in NAMES]
                operands = Operands._make(t and t.layout for t in ordered)
                request = _part_request(call.request, operands, first * across)
                context.select(request, [t.address if t else 0 for t in ordered])
        return TopK._make(
            (results | {name: context.result(array) for name, array in made.items()}).values()
        )
