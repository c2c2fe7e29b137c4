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

    def _launch(self, made: plan.SearchPlan, points: Tensor, **more: Any) -> None:
        fields = self._fields | {"points": _vectors(points), "splits": made.splits} | more
        self._call.launch(made.launch, params.declared("SearchParams").pack(fields))

    def _every(self, step: int, points: Tensor) -> Tensor:
        return points.rows(0, divide_up(self._search.columns, step), 0, step)

    def _wgmma(self, points: Tensor, queries: Tensor, use: str, **more: Any) -> None:
        lists_nan = use == "bound" or self._nans == "first"
        shape = points.shape, queries.shape[0]
        made = plan.wgmma_filter(points.dtype, *shape, use, lists_nan, self._limits)
        for name, vectors, rows in (
            ("point_map", points, plan.TILE_POINTS),
            ("query_map", queries, plan.GROUP_QUERIES),
        ):
            more[name] = tma.tensor_map(self._call, vectors.split((1, vectors.shape[0])), rows)
        self._launch(made, points, **more)

    def frame(self) -> None:
        self._launch(plan.frame(self._search), self._search.corpus)

    def prepare_queries(self) -> None:
        self._launch(plan.prepare_queries(self._search), self._search.corpus)

    def prepare_points(self, first: int, halves: Tensor) -> None:
        """Copies as many points, from `first` on, as `halves` has room for."""
        points = self._search.corpus.rows(first, halves.shape[0], 0)
        point_bytes = halves.shape[1] * points.item_size
        made = apply(plan.prepare_points, points.dtype, points.shape[0], point_bytes)
        more = {"first_point": first, "lane_shift": apply(plan.lane_shift, point_bytes)}
        self._launch(plan.SearchPlan(made.launch), points, halves=_vectors(halves), **more)

    def score(self, step: int = 1, **more: Any) -> None:
        """Lists the scores if it is told of a threshold, and else stores them."""
        search, points = self._search, self._every(step, self._search.corpus)
        if search.is_exact:
            use = "list" if "threshold" in more else "redo" if more.get("only_if") else "store"
            self._wgmma(points, search.queries, use, step=step, **more)
        else:
            self._launch(
                plan.direct(search, points.shape[0], self._limits), points, step=step, **more
            )

    def bound(self, step: int = 1, **more: Any) -> None:
        """Bounds the scores of every step-th point with mma.sync."""
        points = self._every(step, self._search.halves or self._search.corpus)
        made = plan.mma_filter(self._search, points.shape[0], self._limits)
        self._launch(made, points, step=step, **more)

    def bound_halves(self, first: int, halves: Tensor) -> None:
        """Bounds the scores of some prepared points with wgmma."""
        operands = self._fields["operands"]
        layout = operands.layout._replace(dtype="float16", item_size=2)
        shape = operands.shape[0], divide_up(halves.shape[1], PADDING) * PADDING
        queries = operands._replace(layout=layout).viewed(shape, (operands.strides[0], 2))
        self._wgmma(halves, queries, "bound", first_point=first)

    def rescore(self, expected: int, **more: Any) -> None:
        self._launch(
            plan.rescore(self._search, expected, self._limits), self._search.corpus, **more
        )
