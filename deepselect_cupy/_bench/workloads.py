"""The benchmark's workloads: what to call, and how to check its result."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.sizes import divide_up
from .._sample.api import sample
from .._score.indexer import indexer_scores, indexer_topk, paged_indexer_scores, paged_indexer_topk
from .._search.api import knn
from .._topk.api import topk
from . import rivals, scores, timing

_CHECKED_ROWS = 4
_MOST_UNFUSED_SCORES = 1 << 31
HEAD_DIMENSION, PAGE_KEYS = 128, 64


class Shape(NamedTuple):
    dtype: str
    rows: int
    length: int
    k: int
    heads: int
    dimension: int


class Job(NamedTuple):
    calls: list[timing.Call]  # they are timed, and on a GPU keep nothing that they allocate
    inputs: list[Any]  # what each has to read at the least
    is_right: Callable[[], bool]  # once the first has run
    others: Callable[[], dict[str, rivals.Times | None]]
    write: timing.Call | None = None  # on a GPU, stands for the kernel that makes the scores


def _after_writing(xp: Any, x: Any) -> tuple[int, timing.Call | None]:
    """How many calls to time on scores that were just written, and what writes them."""
    return (1, None) if xp is np else (timing.steps_for(x.nbytes), timing.writer(x))


def fetch(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else np.asarray(array.get())


def _normal(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    """Standard normal, in sixteenths, so that a dot product is exact in float32."""
    quantiles = [statistics.NormalDist().inv_cdf((i + 0.5) / 256) for i in range(256)]
    table = (np.round(16 * np.array(quantiles)) / 16).astype(dtype)
    return np.asarray(table[np.random.default_rng(seed).integers(0, 256, shape, np.uint8)])


def _indexer_operands(xp: Any, shape: Shape, keys: int) -> tuple[Any, ...]:
    random = np.random.default_rng(0)
    q, k = (
        _normal((*leading, HEAD_DIMENSION), shape.dtype, seed)
        for seed, leading in enumerate(((shape.rows, shape.heads), (keys,)))
    )
    q, k = (a.view(np.uint8) if a.itemsize == 1 else a for a in (q, k))
    weights = random.standard_normal((shape.rows, shape.heads), np.float32)
    return tuple(map(xp.asarray, (q, k, weights, 0.5 + random.random(keys, np.float32))))


def paged_operands(xp: Any, shape: Shape) -> tuple[Any, ...]:
    """The keys and their scales come in pages, and a table that shuffles those follows."""
    pages = shape.rows * divide_up(shape.length, PAGE_KEYS)
    q, k, weights, scale = _indexer_operands(xp, shape, pages * PAGE_KEYS)
    table = xp.asarray(np.random.default_rng(0).permutation(pages).reshape(shape.rows, -1), "int32")
    return q, k.reshape(pages, PAGE_KEYS, -1), weights, scale.reshape(pages, -1), table


def prefill(xp: Any, shape: Shape) -> Job:
    q, k, weights, scale = _indexer_operands(xp, shape, shape.length)
    out = {"output_idx": xp.empty((shape.rows, shape.k), "int32"), "return_value": False}
    some = slice(None, None, divide_up(shape.rows, _CHECKED_ROWS))

    def is_right() -> bool:
        computed = indexer_scores(q[some], k, weights[some], k_scale=scale)
        return scores.is_top(fetch(computed), None, fetch(out["output_idx"][some]))

    def unfused() -> None:
        topk(indexer_scores(q, k, weights, k_scale=scale), shape.k, **out)

    def others() -> dict[str, rivals.Times | None]:
        fits = shape.rows * shape.length <= _MOST_UNFUSED_SCORES
        return {
            "unfused": rivals.Times(timing.microseconds([unfused] * 2, xp is not np))
            if fits
            else None
        }

    call = functools.partial(indexer_topk, q, k, weights, shape.k, k_scale=scale, **out)
    return Job([call] * 2, [k] * 2, is_right, others)


def decode(xp: Any, shape: Shape) -> Job:
    q, k, weights, scale, table = paged_operands(xp, shape)
    cache = xp.hstack([k.reshape(len(k), -1), scale.view("uint8")]).reshape(
        len(k), PAGE_KEYS, 1, -1
    )
    lengths = xp.full((shape.rows, 1), shape.length, "int32")
    out = {"output_idx": xp.empty((shape.rows, shape.k), "int32"), "return_value": False}

    def is_right() -> bool:
        computed = paged_indexer_scores(q[-1:], cache, weights[-1:], table[-1:], lengths[-1:])
        return scores.is_top(fetch(computed), None, fetch(out["output_idx"][-1:]))

    caches = [cache] if xp is np else timing.rotation(cache)[:8]
    calls: list[timing.Call] = [
        functools.partial(
            paged_indexer_topk, q[:, None], each, weights, table, lengths, shape.k, **out
        )
        for each in caches
    ]
    return Job(calls, caches, is_right, dict)


def search(xp: Any, shape: Shape) -> Job:
    sizes = enumerate((shape.rows, shape.length))
    on_host = [_normal((count, shape.dimension), shape.dtype, seed) for seed, count in sizes]
    queries, corpus = map(xp.asarray, on_host)
    values, indices = (xp.empty((shape.rows, shape.k), kind) for kind in ("float32", "int64"))
    some = slice(None, None, divide_up(shape.rows, _CHECKED_ROWS))

    def is_right() -> bool:
        parts = np.array_split(on_host[1], divide_up(shape.length, 1 << 16))
        exact = np.hstack([on_host[0][some].astype("f4") @ part.astype("f4").T for part in parts])
        return scores.is_top(exact, fetch(values[some]), fetch(indices[some]))

    def others() -> dict[str, rivals.Times | None]:
        if "torch.topk" not in rivals.installed():
            return {}
        if shape.rows * shape.length > _MOST_UNFUSED_SCORES:
            return {"torch.topk": None}
        return {
            "torch.topk": rivals.in_torch(
                lambda q, c: (q @ c.T).topk(shape.k), (queries, corpus), 2, None
            )
        }

    call = functools.partial(knn, queries, corpus, shape.k, output_val=values, output_idx=indices)
    return Job([call] * 2, [corpus] * 2, is_right, others)


def sampler(xp: Any, shape: Shape) -> Job:
    first = scores.make("normal", shape.rows, shape.length, shape.dtype)
    logits, uniform = scores.repeated(xp, first, shape.rows), np.linspace(0, 0.99, shape.rows)
    draw = functools.partial(sample, logits, top_k=shape.k, top_p=0.95, uniform=xp.asarray(uniform))
    steps, write = _after_writing(xp, logits)

    def is_right() -> bool:
        for row, u, token in zip(first, uniform, fetch(draw()), strict=False):
            order = scores.ranked(row, shape.k)
            through = np.exp(row[order].astype(np.float64) - float(row.max())).cumsum()
            mass = through[through.searchsorted(0.95 * through[-1])]
            low, high = through.searchsorted([(u - 1e-6) * mass, (u + 1e-6) * mass])
            if token not in order[low : high + 1]:
                return False
        return True

    return Job([draw] * steps, [logits] * steps, is_right, dict, write)


def selection(xp: Any, shape: Shape, first_rows: np.ndarray, by_rank: bool) -> Job:
    """`by_rank`: sorted, with values and int64 indices. Otherwise int32 indices alone."""
    x = scores.repeated(xp, first_rows, shape.rows)
    indices = xp.empty((shape.rows, shape.k), "int64" if by_rank else "int32")
    values = xp.empty(indices.shape, x.dtype) if by_rank else None
    options = {"output_idx": indices, "output_val": values, "return_value": by_rank}
    steps, write = _after_writing(xp, x)
    return Job(
        [functools.partial(topk, x, shape.k, by_rank, **options)] * steps,
        [x] * steps,
        lambda: scores.is_top(first_rows, fetch(values) if by_rank else None, fetch(indices)),
        lambda: {name: time(x, shape.k, by_rank) for name, time in rivals.installed().items()},
        write,
    )
