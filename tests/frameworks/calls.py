"""A call of every public function, on arrays whose first axis may have any size."""

import numpy as np

import deepselect_cupy as ds


def _normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def _integers(least, most, *shape):
    return np.random.default_rng(shape).integers(least, most, shape, np.int32)


def _indexer(rows, n):
    operands = _normal(rows, 4, 64, dtype="float16"), _normal(n, 64, dtype="float16")
    return *operands, _normal(rows, 4), _integers(0, n, rows)


def _paged(rows, n):
    q, cache = _normal(rows, 2, 4, 64, dtype="float16"), _normal(9, 16, 64, dtype="float16")
    return q, cache, _integers(0, 9, rows, n // 16), _integers(2, n, rows)


# The function, and what makes its arrays from a number of rows and of columns.
CALLS = {
    "topk": (
        lambda x, end: ds.topk(x, 8, sorted=True, end=end, nan_rank="last", indices_type="int32"),
        lambda rows, n: (_normal(rows, n), _integers(0, n, rows)),
    ),
    "topk-paged": (
        lambda x, table: ds.topk(x, 8, page_table=table, page_size=64, return_value=False).indices,
        lambda rows, n: (_normal(rows, n), _integers(0, 99, rows, 20)),
    ),
    "merge_topk": (
        lambda x, ids: ds.merge_topk(x, ids, 5, largest=False),
        lambda rows, n: (_normal(rows, n), _integers(0, 1 << 30, rows, n)),
    ),
    "top_k": (
        lambda x: (ds.array_api.top_k(x, 2, axis=0), ds.array_api.top_k(x, 3, axis=None)),
        lambda rows, n: (_normal(rows, n),),
    ),
    "sample": (
        lambda x, k: ds.sample(x, top_k=k, top_p=0.9, temperature=0.7, uniform=0.6),
        lambda rows, n: (_normal(rows, n), _integers(1, 50, rows)),
    ),
    "sample-seeded": (
        lambda x: ds.sample(x, seed=2**63 + 5),
        lambda rows, n: (_normal(rows, n),),
    ),
    "sample-requests": (
        lambda x, seed, position: ds.sample(x, seed=seed, position=position, filter_order="joint"),
        lambda rows, n: (_normal(rows, n), _integers(0, 999, rows), _integers(0, 9, rows)),
    ),
    "filter_logits": (
        lambda x, k: ds.filter_logits(x, top_k=k, top_p=0.9, probs=True),
        lambda rows, n: (_normal(rows, n), _integers(1, 50, rows)),
    ),
    "logprobs": (
        lambda x, tokens: ds.logprobs(x, tokens, 3, temperature=0.7),
        lambda rows, n: (_normal(rows, n), _integers(0, n, rows)),
    ),
    "knn": (
        lambda queries, corpus: ds.knn(queries, corpus, 4, metric="l2"),
        lambda rows, n: (_normal(rows, 24), _normal(n, 24)),
    ),
    "knn-masked": (
        lambda queries, corpus, mask: ds.knn(queries, corpus, 4, metric="cosine", mask=mask),
        lambda rows, n: (_normal(rows, 24), _normal(n, 24, dtype="int8"), _normal(rows, n) > 0),
    ),
    "Index": (
        lambda queries, corpus: ds.Index(corpus, metric="l2").search(queries, 4),
        lambda rows, n: (_normal(rows, 24), _normal(n, 24)),
    ),
    "indexer_scores": (lambda q, k, w, end: ds.indexer_scores(q, k, w, end=end), _indexer),
    "indexer_scores-indexed": (
        lambda q, k, w, end, at: ds.indexer_scores(q, k, w, indices=at, key_mask=k[:, 0] > -1),
        lambda rows, n: (*_indexer(rows, n), _integers(-2, n, rows, 7)),
    ),
    "indexer_scores_backward": (
        lambda grad, q, k, w, end: ds.indexer_scores_backward(grad, q, k, w, end=end),
        lambda rows, n: (_normal(rows, n), *_indexer(rows, n)),
    ),
    "indexer_topk": (lambda q, k, w, end: ds.indexer_topk(q, k, w, 9, end=end), _indexer),
    "paged_indexer_scores": (
        lambda q, cache, table, lengths: ds.paged_indexer_scores(q, cache, None, table, lengths),
        _paged,
    ),
    "paged_indexer_topk": (
        lambda q, cache, table, lengths: ds.paged_indexer_topk(q, cache, None, table, lengths, 9),
        _paged,
    ),
}


def as_lists(result):
    return [as_lists(each) for each in result] if isinstance(result, tuple) else result.tolist()
