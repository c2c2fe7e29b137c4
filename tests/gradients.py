"""Inputs of the indexer's backward, and their gradients in float64."""

import numpy as np
from indexers import within

import deepselect_cupy as ds


class Problem:
    """Two sequences. Some indices repeat, are negative, or lie outside the window."""

    def __init__(self, heads=4, dimension=64, queries=5, keys=150, listed=0, dtype="bfloat16"):
        normal = np.random.default_rng(0).standard_normal
        integers = np.random.default_rng(1).integers
        self.q = normal((2, queries, heads, dimension)).astype(dtype)
        self.k = normal((2, keys, dimension)).astype(dtype)
        self.weights = normal((2, queries, heads), np.float32)
        self.grad = normal((2, queries, listed or keys), np.float32)
        begin = integers(-3, keys // 2 + 1, (2, queries), np.int32)
        self.options = {"begin": begin, "end": begin + integers(-3, keys + 1, (2, queries))}
        if listed:
            self.options["indices"] = integers(-9, keys + 9, (2, queries, listed), np.int32)

    def elements(self):
        """Each slot's key, and whether it is an element."""
        keys, options = self.k.shape[1], self.options
        allowed = within(keys, options["begin"], options["end"])
        allowed &= options.get("key_mask", np.ones((2, keys), bool))[:, None]
        columns = options.get("indices", np.broadcast_to(np.arange(keys), allowed.shape))
        inside = columns.clip(0, keys - 1)
        return inside, (columns == inside) & np.take_along_axis(allowed, inside, 2)

    def wanted(self):
        columns, live = self.elements()
        dense = np.zeros((*live.shape[:2], self.k.shape[1]))
        np.add.at(dense, (*np.indices(live.shape)[:2], columns), np.where(live, self.grad, 0))
        q, k = self.q.astype(float), np.nan_to_num(self.k.astype(float))[:, None]
        dots, weights = (
            q @ k.mT,
            1 if self.weights is None else self.weights.astype(float)[..., None],
        )
        through = (dots > 0) * dense[:, :, None] * weights
        return through @ k, (through.mT @ q).sum(1), (dots.clip(0) * dense[:, :, None]).sum(3)

    def run(self, backend, **more):
        grad = np.where(self.elements()[1], self.grad, np.float32(np.nan))
        operands = grad, self.q, self.k, self.weights
        return backend.call(ds.indexer_scores_backward, *operands, **self.options, **more)

    def check(self, backend, **more):
        got = self.run(backend, **more)
        for own, right, operand in zip(
            got, self.wanted(), (self.q, self.k, self.weights), strict=True
        ):
            assert (own is None) == (operand is None)
            if operand is not None:
                assert (own.shape, own.dtype) == (operand.shape, operand.dtype)
                assert np.linalg.norm(own.astype(float) - right) < 2**-7 * np.linalg.norm(right)
        return got
