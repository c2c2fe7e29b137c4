"""The launches of the vector search's kernels."""

import functools
import operator
from typing import Any

from .._core.layout import Tensor
from .._core.sizes import divide_up
from .._core.symbols import apply
from .._runtime import params, tma
from .._runtime.trace import Call
from . import plan
from .operands import PADDING, Search


def _vectors(tensor: Tensor) -> dict[str, Any]:
    """`Vectors` in search/vectors.cuh."""
    (count, dimensions), (stride, step) = tensor.shape, tensor.strides
    bits = functools.reduce(operator.or_, (tensor.address, stride, dimensions * step))
    grain = apply(min, (bits | 16) & -(bits | 16), 16) if step == tensor.item_size else 0
    shape = {"count": count, "dimensions": dimensions, "stride": stride, "step": step}
    return shape | {"address": tensor.address, "grain": grain, "type": tensor.dtype}


def _map(call: Call, vectors: Tensor, rows: int) -> dict[str, Any]:
    return tma.tensor_map(call, vectors.split((1, vectors.shape[0])), rows)


class Launches:
    """`fields` are those of `SearchParams` in search/params.cuh that all of them get."""

    def __init__(self, call: Call, search: Search, on_nan: str, **fields: Any) -> None:
        self._call, self._search, self._limits = call, search, call.gpu.limits
        self._nans = on_nan if on_nan in ("last", "skip") else "first"
        frame, terms, _ = search.prepared or (None, None, None)
        self._fields: dict[str, Any] = fields | {
            "queries": _vectors(search.queries), "metric": search.metric, "nans": self._nans,
            "columns": search.columns, "mask": search.mask, "frame": frame, "terms": terms,
            "step": 1,
        }  # fmt: skip

    def _launch(self, made: plan.SearchPlan, keys: Tensor, **more: Any) -> None:
        fields = self._fields | {"keys": _vectors(keys), "splits": made.splits} | more
        self._call.launch(made.launch, params.declared("SearchParams").pack(fields))

    def _every(self, step: int, keys: Tensor) -> Tensor:
        return keys.rows(0, divide_up(self._search.columns, step), 0, step)

    def _wgmma(self, keys: Tensor, queries: Tensor, use: str, **more: Any) -> None:
        lists_nan = use == "bound" or self._nans == "first"
        shape = keys.shape, queries.shape[0]
        made = plan.wgmma_filter(keys.dtype, *shape, use, lists_nan, self._limits)
        more["key_map"] = _map(self._call, keys, plan.TILE_KEYS)
        more["query_map"] = _map(self._call, queries, plan.GROUP_QUERIES)
        self._launch(made, keys, **more)

    def frame(self) -> None:
        self._launch(plan.frame(self._search), self._search.corpus)

    def prepare_queries(self) -> None:
        self._launch(plan.prepare_queries(self._search), self._search.corpus)

    def prepare_keys(self, first: int, halves: Tensor) -> None:
        """As many as there is room for."""
        keys = self._search.corpus.rows(first, halves.shape[0], 0)
        key_bytes = halves.shape[1] * keys.item_size
        made = apply(plan.prepare_keys, keys.dtype, keys.shape[0], key_bytes)
        more = {"first_key": first, "lane_shift": apply(plan.lane_shift, key_bytes)}
        self._launch(plan.SearchPlan(made.launch), keys, halves=_vectors(halves), **more)

    def score(self, exact: bool, step: int = 1, **more: Any) -> None:
        """Lists the scores if it is told of a threshold, and else stores them."""
        search, keys = self._search, self._every(step, self._search.corpus)
        if exact:
            use = "list" if "threshold" in more else "redo" if more.get("only_if") else "store"
            self._wgmma(keys, search.queries, use, step=step, **more)
        else:
            self._launch(plan.direct(search, keys.shape[0], self._limits), keys, step=step, **more)

    def bound(self, step: int = 1, **more: Any) -> None:
        """With mma.sync."""
        keys = self._every(step, self._search.halves or self._search.corpus)
        made = plan.mma_filter(self._search, keys.shape[0], self._limits)
        self._launch(made, keys, step=step, **more)

    def bound_halves(self, first: int, halves: Tensor) -> None:
        """With wgmma."""
        operands = self._fields["operands"]
        layout = operands.layout._replace(dtype="float16", item_size=2)
        shape = operands.shape[0], divide_up(halves.shape[1], PADDING) * PADDING
        queries = operands._replace(layout=layout).viewed(shape, (operands.strides[0], 2))
        self._wgmma(halves, queries, "bound", first_key=first)

    def rescore(self, expected: int, **more: Any) -> None:
        made = plan.rescore(self._search, expected, self._limits)
        self._launch(made, self._search.corpus, **more)
