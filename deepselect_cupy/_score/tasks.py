"""The tasks of a call that computes its own scores, as the host and the GPU both take them."""

import dataclasses
import math
from typing import Any, NamedTuple

from .._core.checks import float_bits
from .._runtime.program import Tensor
from .._topk.checks import INT32_MAX
from .._topk.request import Operands, Request
from .operands import Scoring, Target


class Score(NamedTuple):
    scoring: Scoring
    target: Target


class Measure(NamedTuple):
    """The term that a metric needs of each vector."""

    vectors: Tensor  # [1, count, dimension]
    terms: Tensor  # [1, count]
    metric: str


class Select(NamedTuple):
    request: Request
    addresses: tuple[int, ...]
    scratch: int = 0


Task = Score | Measure | Select


class Wanted(NamedTuple):
    """A selection without its input. Arrays have two leading axes, as a Scoring's have."""

    request: Request
    arrays: dict[str, Tensor]

    def part(self, first: int, count: int, axis: int, across: int = 1) -> "Wanted":
        arrays = {
            name: tensor if name == "page_table" else tensor.rows(first, count, axis)
            for name, tensor in self.arrays.items()
        }
        return self.but(first_row=self.request.first_row + first * across)._replace(arrays=arrays)

    def but(self, **fields: Any) -> "Wanted":
        return self._replace(request=dataclasses.replace(self.request, **fields))

    def among(self, **inputs: Tensor | None) -> Select:
        ordered = [(self.arrays | inputs).get(name) for name in Operands._fields]
        operands = Operands._make(t and t.layout for t in ordered)
        request = dataclasses.replace(self.request, operands=operands)
        return Select(request, tuple(t.address if t else 0 for t in ordered))

    def interim(self, values: Tensor, indices: Tensor) -> "Wanted":
        """The same ranking, into the workspace, with NaN left for the final selection to report."""
        worst = float_bits("", -math.inf if self.request.largest else math.inf, "float32")
        on_nan = "last" if self.request.on_nan == "last" else "first"
        plain = self.but(by_rank=False, on_nan=on_nan, index_fill=INT32_MAX, value_fill=worst)
        return plain._replace(arrays={"output_val": values, "output_idx": indices})
