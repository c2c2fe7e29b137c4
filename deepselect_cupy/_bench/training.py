"""The benchmark's training workload: the indexer's scores, and then their backward."""

import functools
import importlib
from typing import Any

import numpy as np

from .._score.backward import indexer_scores_backward
from .._score.indexer import indexer_scores
from . import rivals
from .workloads import Job, Shape, fetch, indexer_operands, normal

_MOST_DOTS = 1 << 28  # that torch holds at once


def _by_autograd(q: Any, k: Any, weights: Any, grad: Any, indices: Any = None) -> None:
    """The same work in torch, in the operands' dtype, a few queries at a time."""
    torch = importlib.import_module("torch")
    k, step = k.detach().requires_grad_(), max(1, _MOST_DOTS // (q.shape[1] * grad.shape[1]))
    for first in range(0, len(q), step):
        rows, seen = slice(first, first + step), max(1, len(k) - len(q) + first + step)
        own_q, own_weights = (x[rows].detach().requires_grad_() for x in (q, weights))
        keys = k[:seen] if indices is None else torch.nn.functional.embedding(indices[rows], k)
        scores = own_weights.to(q.dtype)[:, None] @ (own_q @ keys.mT).relu()
        scores[:, 0].float().backward(grad[rows, : scores.shape[-1]])


def _exact(array: Any) -> np.ndarray:
    return fetch(array).astype(float)


def job(xp: Any, shape: Shape) -> Job:
    """The queries end a causal sequence. Each scores k of its keys, or all if k is the length."""
    q, k, weights, _ = indexer_operands(xp, shape, shape.length)
    end = (xp.arange(shape.rows) + shape.length - shape.rows + 1).clip(1, None)
    shifts = xp.arange(shape.rows) * 7919 % end
    columns = xp.arange(shape.k)[None]
    options = {"end": end}
    if shape.k < shape.length:
        columns = ((columns * end[:, None] + shifts[:, None]) // shape.k).astype("int32")
        options["indices"] = columns
    grad = normal(xp, (shape.rows, shape.k), "float32", 5) * (columns < end[:, None])

    def call() -> Any:
        scores = indexer_scores(q, k, weights, **options)
        return scores, indexer_scores_backward(grad, q, k, weights, **options)

    def is_right() -> bool:
        """Against float64, for the last query and for the last key that it scores."""
        scores, grads = call()
        key = columns[-1, -1]
        shares = (grad * (columns == key)).sum(1)
        users = xp.flatnonzero(shares)
        heads, keys, own, g = map(_exact, (q[-1], k[columns[-1]], weights[-1], grad[-1]))
        all_heads, all_weights, shares = (_exact(x[users]) for x in (q, weights, shares))
        dots, passed = heads @ keys.T, (all_heads @ keys[-1] > 0) * all_weights * shares[:, None]
        pairs = (
            (scores[-1], own @ dots.clip(0)),
            (grads.q[-1], own[:, None] * ((dots > 0) * g @ keys)),
            (grads.k[int(key)], np.einsum("qh,qhd->d", passed, all_heads)),
            (grads.weights[-1], dots.clip(0) @ g),
        )
        norm = np.linalg.norm
        return all(norm(_exact(a) - b) <= 2**-7 * norm(b) for a, b in pairs)

    arrays = q, k, weights, grad, *[columns] * (shape.k < shape.length)
    return Job(
        [call], [q], is_right, functools.partial(rivals.plain_torch, _by_autograd, arrays, True)
    )
