"""Operands for the indexer and the vector search, and what their scores must be."""

import numpy as np
import reference

import deepselect_cupy as ds

FLOAT8 = "float8_e4m3fn"
# A share of sum(|weights| * |q| . |k|) * |scale|. Hopper adds float8 products with about 13 bits.
TOLERANCE = 2**-10


def stored(x):
    return x.view(np.uint8) if x.dtype == FLOAT8 else x


def operands(queries, keys, heads=32, dimension=128, dtype=FLOAT8):
    random = np.random.default_rng(0)
    q, k = (
        random.standard_normal(s, np.float32).astype(dtype)
        for s in ((queries, heads, dimension), (keys, dimension))
    )
    return (
        q,
        k,
        random.standard_normal((queries, heads), np.float32),
        0.5 + random.random(keys, np.float32),
    )


def assert_scores(got, q, k, weights, scale, begin=0, end=2**31):
    def formula(q, k, weights, scale):
        return np.einsum("qhs,qh->qs", np.maximum(q @ k.T, 0), weights) * scale

    wide = [np.asarray(a).astype(np.float64) for a in (q, k, weights, scale)]
    columns = np.arange(len(k))
    inside = np.broadcast_to((columns >= np.c_[begin]) & (columns < np.c_[end]), got.shape)
    assert got.dtype == np.float32 and (got[~inside] == -np.inf).all()
    assert (abs(got - formula(*wide)) <= TOLERANCE * formula(*map(abs, wide)))[inside].all()


def paged_operands(batch, next_n, pages, heads=64, dimension=128):
    """Also the keys and scales of each sequence in order."""
    random = np.random.default_rng(1)
    q, k, weights, scale = operands(batch * next_n, batch * pages * 64, heads, dimension)
    table = random.permutation(batch * pages).astype(np.int32).reshape(batch, pages)
    cache = np.empty((batch * pages, 64 * (dimension + 4)), np.uint8)
    cache[table.ravel()] = np.concatenate(
        [a.reshape(len(cache), -1).view(np.uint8) for a in (k, scale)], 1
    )
    lengths = np.linspace(pages * 64 + 5, 0, batch).astype(np.int32)[:, None] - np.arange(
        next_n, dtype=np.int32
    )
    arguments = (
        stored(q).reshape(batch, next_n, heads, -1),
        cache.reshape(-1, 64, 1, dimension + 4),
        weights,
        table,
        lengths,
    )
    return arguments, stored(k).reshape(batch, -1, dimension), scale.reshape(batch, -1)


def integers(count, dimension, dtype, seed):
    return np.random.default_rng(seed).integers(-2, 3, (count, dimension)).astype(dtype)


def exact_scores(queries, corpus, metric):
    q, c = queries.astype(np.float64), corpus.astype(np.float64)
    with np.errstate(invalid="ignore"):
        if metric == "l2":
            return np.reshape([((c - query) ** 2).sum(1) for query in q], (len(q), len(c)))
        lengths = np.sqrt((q * q).sum(1)[:, None] * (c * c).sum(1))
        return q @ c.T if metric == "ip" else np.nan_to_num(q @ c.T / lengths)


def assert_exact(backend, queries, corpus, k, metric, workspace_bytes=None, **options):
    scores = exact_scores(queries, corpus, metric).astype(np.float32)
    order = {
        "largest": metric != "l2",
        "value_oob_fill_value": np.inf if metric == "l2" else -np.inf,
    }
    wanted = reference.topk(scores, k, **{"sorted": True} | order | options)
    got = backend.call(
        ds.knn, queries, corpus, k, metric=metric, workspace_bytes=workspace_bytes, **options
    )
    np.testing.assert_array_equal(got.indices, wanted[1])
    np.testing.assert_array_equal(got.values, wanted[0])
