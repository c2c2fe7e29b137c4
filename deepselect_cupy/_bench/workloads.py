"""The benchmark's workloads: what to call, and how to check its result."""

import functools
import math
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
_MOST_UNFUSED_SCORES, _MADE_AT_ONCE = 1 << 31, 1 << 24
HEAD_DIMENSION, PAGE_KEYS = 128, 64


class Shape(NamedTuple):
    dtype: str
    rows: int
    length: int
    k: int
    heads: int
    dimension: int
    live: int = 0  # the mean length of an indexer's windows, unless they are all of its keys
    metric: Any = "ip"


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


def normal(xp: Any, shape: tuple[int, ...], dtype: str, seed: int) -> Any:
    """Standard normal, in sixteenths, so that a dot product is exact in float32.

    Each element is a hash of its place, since CuPy's generators need cuRAND. float8 comes as bytes.
    """
    quantiles = [statistics.NormalDist().inv_cdf((i + 0.5) / 256) for i in range(256)]
    table = (np.round(16 * np.array(quantiles)) / 16).astype(dtype)
    bits = xp.asarray(table.view(f"u{table.itemsize}"))
    made = xp.empty(math.prod(shape), bits.dtype)
    for first in range(0, len(made), _MADE_AT_ONCE):
        x = xp.arange(first, min(first + _MADE_AT_ONCE, len(made)), dtype="uint64") + (seed << 40)
        for _ in range(3):
            x = (x ^ x >> 29) * np.uint64(0x9E3779B97F4A7C15)
        made[first : first + len(x)] = bits[x >> 56]
    return made.reshape(shape).view(dtype if table.itemsize > 1 else "uint8")


def ragged_lengths(rows: int, mean: int) -> np.ndarray:
    """Evenly spread from half the mean to one and a half times it, in no order."""
    return (mean * (0.5 + (np.random.default_rng(0).permutation(rows) + 0.5) / rows)).astype("i4")


def indexer_operands(xp: Any, shape: Shape, keys: int) -> tuple[Any, ...]:
    """The queries, the keys, the weights and the keys' scales."""
    return (
        normal(xp, (shape.rows, shape.heads, HEAD_DIMENSION), shape.dtype, 1),
        normal(xp, (keys, HEAD_DIMENSION), shape.dtype, 2),
        normal(xp, (shape.rows, shape.heads), "float32", 3),
        1 + normal(xp, (keys,), "float32", 4) / 6,
    )


def paged_operands(xp: Any, shape: Shape, lengths: np.ndarray) -> tuple[Any, ...]:
    """The keys and their scales come in pages, and a table that shuffles those follows."""
    used = np.arange(0, shape.length, PAGE_KEYS) < lengths[:, None]
    pages, table = int(used.sum()), np.zeros(used.shape, "int32")
    table[used] = np.random.default_rng(0).permutation(pages)
    q, k, weights, scale = indexer_operands(xp, shape, pages * PAGE_KEYS)
    return q, k.reshape(pages, PAGE_KEYS, -1), weights, scale.reshape(pages, -1), xp.asarray(table)


def prefill(xp: Any, shape: Shape) -> Job:
    """With `live`, requests of so many keys are packed end to end, and share the queries evenly."""
    q, k, weights, scale = indexer_operands(xp, shape, shape.length)
    begin = xp.arange(shape.rows) * (shape.length // (shape.live or 1)) // shape.rows * shape.live
    bounds = (
        {"begin": begin.astype("i4"), "end": (begin + shape.live).astype("i4")}
        if shape.live
        else {}
    )
    out = {"output_idx": xp.empty((shape.rows, shape.k), "int32"), "return_value": False}
    some = slice(None, None, divide_up(shape.rows, _CHECKED_ROWS))

    def is_right() -> bool:
        computed = indexer_scores(
            q[some], k, weights[some], k_scale=scale, **{n: a[some] for n, a in bounds.items()}
        )
        return scores.is_top(fetch(computed), None, fetch(out["output_idx"][some]))

    def unfused() -> None:
        topk(indexer_scores(q, k, weights, k_scale=scale, **bounds), shape.k, **bounds, **out)

    def others() -> dict[str, rivals.Times | None]:
        fits = shape.rows * shape.length <= _MOST_UNFUSED_SCORES
        return {
            "unfused": rivals.Times(timing.microseconds([unfused] * 2, xp is not np))
            if fits
            else None
        }

    call = functools.partial(indexer_topk, q, k, weights, shape.k, k_scale=scale, **bounds, **out)
    return Job([call] * 2, [k] * 2, is_right, others)


def decode(xp: Any, shape: Shape) -> Job:
    full = np.full(shape.rows, shape.length, "int32")
    on_host = ragged_lengths(shape.rows, shape.live) if shape.live else full
    q, k, weights, scale, table = paged_operands(xp, shape, on_host)
    cache = xp.hstack([k.reshape(len(k), -1), scale.view("uint8")]).reshape(
        len(k), PAGE_KEYS, 1, -1
    )
    lengths = xp.asarray(on_host[:, None])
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
    queries, corpus = (
        normal(xp, (count, shape.dimension), shape.dtype, seed)
        for seed, count in enumerate((shape.rows, shape.length), 1)
    )
    values, indices = (xp.empty((shape.rows, shape.k), kind) for kind in ("float32", "int64"))
    some = slice(None, None, divide_up(shape.rows, _CHECKED_ROWS))

    def is_right() -> bool:
        """Against a selection from all scores, some of which are held to a float64 product."""
        every = fetch(
            knn(queries[some], corpus, shape.length, metric=shape.metric, sorted=False).values
        )
        found, sign = fetch(indices[some]), -1 if shape.metric == "l2" else 1
        q, c = (fetch(a).astype(float) for a in (queries[:1], corpus[indices[0]]))
        dots, lengths = (q * c).sum(1), np.linalg.norm(q) * np.linalg.norm(c, axis=1)
        exact = {"ip": dots, "cosine": dots / lengths, "l2": ((q - c) ** 2).sum(1)}[shape.metric]
        is_top = scores.is_top(sign * every, sign * fetch(values[some]), found)
        return is_top and np.allclose(fetch(values[0]), exact, 1e-6, 0)

    others = functools.partial(
        rivals.plain_torch, lambda q, c: (q @ c.T).topk(shape.k), (queries, corpus),
        shape.rows * shape.length <= _MOST_UNFUSED_SCORES,
    )  # fmt: skip
    call = functools.partial(
        knn, queries, corpus, shape.k, metric=shape.metric, output_val=values, output_idx=indices
    )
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
