"""The indexer's backward in NumPy, in float64, a bounded block at a time."""

from typing import Any

import numpy as np

from .._core.layout import Tensor
from .gradients import Gradients, Upstream
from .host import are_elements, in_numpy, windows

_SLOTS = 1024
_ELEMENTS = 1 << 18  # in a block


def _add_block(
    arrays: Any, grad: np.ndarray, row: tuple[int, slice], bounds: Any, sums: np.ndarray, first: int
) -> Any:
    """Adds some queries' parts to the `sums` of the keys from `first` on.

    It gives those queries' sums of `grad * on * k`: see cuda_src/score/backward.cuh.
    """
    q = arrays.format.values(arrays.q[row], None)
    weights = 1 if arrays.weights is None else arrays.weights[row].astype(float)[..., None]
    through_keys = np.zeros_like(q)
    for at in range(0, grad.shape[1], _SLOTS):
        slots = slice(at, min(at + _SLOTS, grad.shape[1]))
        columns = arrays.candidates[(*row, slots)] if arrays.indexed else np.r_[slots][None]
        if not (inside := are_elements(arrays, row[0], columns, *bounds)).any():
            continue
        wanted = inside if arrays.indexed else inside.any(0, keepdims=True)
        keys = np.zeros((*wanted.shape, q.shape[2]))
        keys[wanted] = arrays.format.values(arrays.k[row[0], columns[wanted]], None)
        passed = (q @ keys.mT > 0) * np.where(inside, grad[:, slots], 0).astype(float)[:, None]
        through_keys += passed @ keys
        added = (
            (passed * weights).mT @ q
            if arrays.indexed
            else np.tensordot(passed * weights, q, ((0, 1), (0, 1)))[None]
        )
        wanted = wanted & (columns >= first) & (columns < first + len(sums))
        np.add.at(sums, columns[wanted] - first, added[wanted])
    return through_keys


def backward(upstream: Upstream, gradients: Gradients, scratch: Tensor) -> None:
    """`scratch` is float64, with room for the gradients of a slab's keys."""
    arrays, to, sums = in_numpy(upstream.scoring), in_numpy(gradients), scratch.numpy()
    (begin, end), grad = windows(arrays, upstream.scoring.columns), upstream.grad.numpy()
    sequences, queries, heads, dimensions = arrays.q.shape
    each = min(_SLOTS, grad.shape[2]) * (heads + dimensions * arrays.indexed) + heads * dimensions
    step = max(1, _ELEMENTS // max(1, each))
    with np.errstate(all="ignore"):
        for sequence in range(sequences):
            sums[...] = 0
            for at in range(0, queries, step):
                row = sequence, slice(at, at + step)
                bounds = begin[row][:, None], end[row][:, None]
                through = _add_block(arrays, grad[row], row, bounds, sums, upstream.first_key)
                if to.grad_q is not None:
                    weights = (
                        1
                        if arrays.weights is None
                        else arrays.weights[row][..., None].astype(float)
                    )
                    to.grad_q[row] = through * weights
                if to.grad_weights is not None:
                    to.grad_weights[row] = (
                        through * arrays.format.values(arrays.q[row], None)
                    ).sum(2)
            to.grad_k[sequence] = sums
