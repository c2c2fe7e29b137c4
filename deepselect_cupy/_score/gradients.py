"""The checked operands of the indexer's backward, as the host and the GPU both take them."""

from typing import NamedTuple

from .._core.layout import Shape, Tensor
from .scoring import Scoring


class Upstream(NamedTuple):
    """The operands, and the gradient of their scores."""

    scoring: Scoring
    grad: Tensor  # [sequence, query, column or slot]
    keys: int  # a slab of so many keys gets its gradient
    first_key: int = 0

    @property
    def leading(self) -> Shape:
        return self.scoring.leading[0], self.keys

    def cut(self, first: int, count: int, axis: int) -> "Upstream":
        """The operands of only some sequences, for axis 0, or for a slab of the keys."""
        if axis:
            return self._replace(keys=count, first_key=self.first_key + first)
        cuts = self.scoring.cut(first, count, 0), self.grad.rows(first, count, 0)
        return self._replace(scoring=cuts[0], grad=cuts[1])


class Gradients(NamedTuple):
    """Where the gradients go. Only the first slab of keys has a place for those of the queries."""

    grad_q: Tensor | None
    grad_k: Tensor
    grad_weights: Tensor | None

    def cut(self, first: int, count: int, axis: int) -> "Gradients":
        keys = self.grad_k.rows(first, count, axis)
        if axis and first > 0:
            return Gradients(None, keys, None)
        q, weights = (t and (t if axis else t.rows(first, count, 0)) for t in self[::2])
        return Gradients(q, keys, weights)
