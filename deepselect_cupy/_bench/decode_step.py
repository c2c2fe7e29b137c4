"""The benchmark's whole decode step: what a server selects and samples for one token."""

import functools
from typing import Any

import numpy as np

from .._sample.api import logprobs, sample
from .._score.indexer import paged_indexer_scores, paged_indexer_topk
from . import rivals, scores
from .workloads import PAGE_KEYS, Job, Shape, fetch, paged_operands

_VOCABULARY, _TOP_K, _TOP_P, _TOP_LOGPROBS = 129280, 50, 0.95, 5
_MOST_PLAIN_PRODUCTS = 1 << 31


def _ours(k: int, q: Any, cache: Any, weights: Any, table: Any, lengths: Any, logits: Any) -> Any:
    paging: Any = {"page_table": table, "page_size": PAGE_KEYS, "idx_oob_fill_value": -1}
    slots = paged_indexer_topk(q, cache, weights, table, lengths, k, return_value=False, **paging)
    tokens = sample(logits, top_k=_TOP_K, top_p=_TOP_P, seed=table[:, 0], position=lengths)
    return slots.indices, tokens, logprobs(logits, tokens, _TOP_LOGPROBS)


def _plain(k: int, q: Any, cache: Any, weights: Any, table: Any, lengths: Any, logits: Any) -> Any:
    """The step in plain torch. A graph fixes its shapes, so it scores the whole table."""
    dots = (q @ cache[table].flatten(1, 2).mT).relu_()
    computed = (weights[:, None].to(q.dtype) @ dots)[:, 0]
    positions = computed.new_ones(computed.shape[1], dtype=lengths.dtype).cumsum(0) - 1
    best = (
        computed.masked_fill(positions >= lengths[:, None], -np.inf).topk(k, sorted=False).indices
    )
    slots = table.gather(1, best // PAGE_KEYS) * PAGE_KEYS + best % PAGE_KEYS
    values, candidates = logits.topk(_TOP_K)
    probs = values.softmax(1)
    probs = probs * (probs.cumsum(1) - probs < _TOP_P)
    tokens = candidates.gather(1, (probs / probs.clone().exponential_()).argmax(1, True))
    chosen = (every := logits.log_softmax(1)).gather(1, tokens)
    scored = chosen, (every > chosen).sum(1), every.topk(_TOP_LOGPROBS)
    return slots.masked_fill(best >= lengths[:, None], -1), tokens, scored


def job(xp: Any, shape: Shape) -> Job:
    """A step on sequences from half of the shape's length to all of it."""
    lengths = np.linspace(shape.length, max(shape.k, shape.length // 2), shape.rows).astype("int32")
    q, cache, weights, _, table = paged_operands(xp, shape, lengths)
    first = scores.make("normal", shape.rows, _VOCABULARY, "float32")
    indexed = q, cache, weights, table, xp.asarray(lengths)
    arrays = *indexed, scores.repeated(xp, first, shape.rows)

    def is_right() -> bool:
        """Checks the first sequence."""
        slots, tokens, scored = _ours(shape.k, *arrays)
        computed = paged_indexer_scores(*(a if a is cache else a[:1] for a in indexed))
        best = scores.ranked(fetch(computed)[0], shape.k)
        wanted = fetch(table)[0, best // PAGE_KEYS] * PAGE_KEYS + best % PAGE_KEYS
        settings: Any = {"seed": int(table[0, 0]), "position": int(lengths[0])}
        token = sample(first[0], top_k=_TOP_K, top_p=_TOP_P, **settings)
        logprob = first[0, token] - np.log(np.exp(first[0], dtype=float).sum())
        return (
            np.array_equal(np.sort(fetch(slots)[0]), np.sort(wanted))
            and bool(fetch(tokens)[0] == token)
            and bool(abs(fetch(scored.logprob)[0] - logprob) < 1e-5)
        )

    fits = shape.rows * shape.length * shape.heads <= _MOST_PLAIN_PRODUCTS
    others = functools.partial(rivals.plain_torch, functools.partial(_plain, shape.k), arrays, fits)
    return Job([functools.partial(_ours, shape.k, *arrays)] * 2, [cache] * 2, is_right, others)
