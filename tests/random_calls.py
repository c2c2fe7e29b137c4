"""Seeded calls of every function on the recorder's arrays, from a few rows to many gigabytes."""

import math

from recorder import array

import deepselect_cupy as ds


def _size(random, least, most):
    """Each order of magnitude is as likely, and round sizes are frequent."""
    size = round(math.exp(random.uniform(math.log(least), math.log(most))))
    return size if random.random() < 0.6 else max(least, 1 << size.bit_length() - 1)


def _some(random, **options):
    return {name: value for name, value in options.items() if random.random() < 0.25}


def _selection(random):
    return _some(
        random,
        sorted=True,
        return_value=False,
        indices_type="int32",
        nan_rank=random.choice(["last", "skip"]),
        idx_oob_fill_value=-_size(random, 1, 99),
    )


def _floats(random, *shape):
    return array(0, shape, random.choice(["bfloat16", "float32"]), random.random() < 0.2)


def topk(random):
    rows, columns = _size(random, 1, 5000), _size(random, 8, 1 << 21)
    windows = _some(random, begin=array(1, [rows], "int32"), end=array(2, [rows], "int32"))
    arguments = _floats(random, rows, columns), _size(random, 1, 9000)
    return ds.topk, arguments, windows | _selection(random) | _some(random, largest=False)


def top_k(random):
    shape = [_size(random, 2, 3000) for _ in range(2)]
    axis, x = random.randrange(2), array(0, shape, random.choice(["int8", "float32", "float64"]))
    return ds.array_api.top_k, (x, _size(random, 1, shape[axis])), {"axis": axis}


def merge_topk(random):
    shape = _size(random, 1, 300), random.choice([_size(random, 8, 50_000), 101, 16_000, 16_001])
    arguments = _floats(random, *shape), array(1, shape, "int32"), _size(random, 1, 3000)
    return ds.merge_topk, arguments, _selection(random)


def _filters(random):
    logits = _floats(random, rows := _size(random, 1, 1000), _size(random, 16, 1 << 18))
    top_k = random.choice([_size(random, 1, 9000), array(1, [rows], "int32")])
    return logits, _some(random, top_k=top_k, top_p=random.random(), temperature=random.random())


def sample(random):
    logits, options = _filters(random)
    return ds.sample, (logits,), options | {"seed": random.randrange(2**64)}


def filter_logits(random):
    logits, options = _filters(random)
    return ds.filter_logits, (logits,), options | _some(random, probs=True)


def logprobs(random):
    logits, _ = _filters(random)
    return ds.logprobs, (logits, array(1, logits.shape[:1], "int64"), random.randrange(9)), {}


def _workspace(random):
    return _some(random, workspace_bytes=_size(random, 1 << 23, 1 << 31))


def knn(random):
    rows, columns = _size(random, 1, 3000), _size(random, 100, 1 << 25)
    dtype, dimension = random.choice(["float16", "float32"]), random.choice([20, 128, 768])
    queries = array(0, (rows, dimension), dtype, random.random() < 0.2)
    mask = array(2, random.choice([(columns,), (rows, columns)]), "bool")
    options = _some(random, mask=mask, metric="l2") | _selection(random) | _workspace(random)
    return ds.knn, (queries, array(1, (columns, dimension), dtype), _size(random, 1, 5000)), options


def indexer_scores(random):
    batch, rows, keys = (
        [3] * (random.random() < 0.2),
        _size(random, 1, 9000),
        _size(random, 99, 1 << 20),
    )
    heads, dtype = random.choice([4, 32, 64, 130]), random.choice(["uint8", "bfloat16"])
    q, k = array(0, (*batch, rows, heads, 128), dtype), array(1, (*batch, keys, 128), dtype)
    begin, end = (array(number, (*batch, rows), "int32") for number in (2, 3))
    options = _some(random, begin=begin, end=end, k_scale=array(4, (*batch, keys), "float32"))
    options |= _some(random, key_mask=array(8, (*batch, keys), "bool"))
    return ds.indexer_scores, (q, k, array(5, (*batch, rows, heads), "float32")), options


def indexer_scores_backward(random):
    _, (q, k, weights), options = indexer_scores(random)
    q, k = (array(number, a.shape, "bfloat16") for number, a in enumerate((q, k)))
    options = {name: a for name, a in options.items() if name != "k_scale"} | _workspace(random)
    options |= _some(random, indices=array(6, (*q.shape[:-2], _size(random, 1, 3000)), "int32"))
    shape = options["indices"].shape if "indices" in options else (*q.shape[:-2], k.shape[-2])
    return ds.indexer_scores_backward, (array(7, shape, "float32"), q, k, weights), options


def paged_indexer_scores(random):
    batch, next_n, page = (
        _size(random, 1, 1500),
        random.choice([1, 1, 2, 9]),
        random.choice([1, 16, 64, 160]),
    )
    q = array(0, (batch, next_n, random.choice([32, 64]), 128), "uint8")
    cache = array(1, (_size(random, 1, 1 << 17), page, 1, 132), "uint8")
    table = array(2, (batch, _size(random, 2, 1 << 14)), "int32")
    lengths = array(3, random.choice([(batch,), (batch, next_n)]), "int32")
    options = _some(
        random, candidate_blocks=array(4, (batch * next_n, _size(random, 1, 4000)), "int32")
    )
    return ds.paged_indexer_scores, (q, cache, None, table, lengths), options


def _with_topk(function, scores):
    def make(random):
        _, arguments, options = scores(random)
        options |= _selection(random) | _workspace(random)
        return function, (*arguments, _size(random, 1, 5000)), options

    return make


CALLS = {
    make.__name__: make for make in (topk, top_k, merge_topk, sample, filter_logits, logprobs, knn)
} | {
    "indexer_scores": indexer_scores,
    "indexer_scores_backward": indexer_scores_backward,
    "indexer_topk": _with_topk(ds.indexer_topk, indexer_scores),
    "paged_indexer_scores": paged_indexer_scores,
    "paged_indexer_topk": _with_topk(ds.paged_indexer_topk, paged_indexer_scores),
}
