"""The sparse-attention indexer: its scores, and their top k in bounded memory."""

import functools
from typing import Any, Unpack

from .._runtime.call import run
from .._topk import TopK
from .._topk.options import IndexerOptions, split
from . import operands, operations

_SCORES = functools.partial(operations.scores, operands.contiguous)
_TOP = functools.partial(operations.top, operands.contiguous)
_PAGED_TOP = functools.partial(operations.top, operands.paged)


def indexer_scores(
    q: Any,
    k: Any,
    weights: Any,
    *,
    k_scale: Any = None,
    begin: Any = None,
    end: Any = None,
    stream: Any = None,
) -> Any:
    """`score[i, j] = k_scale[j] * sum_h(weights[i, h] * relu(dot(q[i, h], k[j])))`, in float32.

    Args:
        q: `[Q, H, D]` float8_e4m3fn or bfloat16; on the host also float16 or float32. uint8 is
            read as float8_e4m3fn.
        k: `[S, D]`, of the same dtype.
        weights: float32 `[Q, H]`.
        k_scale: float32 `[S]`.
        begin, end: One integer a query. Outside `[begin, end)`, its scores are -inf.
        stream: As for `topk`.

    Returns:
        `[Q, S]`, an array of `q`'s library and device.
    """
    arrays = {"q": q, "k": k, "weights": weights, "k_scale": k_scale, "begin": begin, "end": end}
    return run(_SCORES, arrays, {}, stream)


def indexer_topk(
    q: Any,
    k: Any,
    weights: Any,
    topk: int,
    *,
    k_scale: Any = None,
    begin: Any = None,
    end: Any = None,
    workspace_bytes: int | None = None,
    **options: Unpack[IndexerOptions],
) -> TopK:
    """`topk` of `indexer_scores` within each window, bit for bit, without holding all the scores.

    Args:
        q, k, weights, k_scale, begin, end: As for `indexer_scores`.
        topk: How many keys to select for each query.
        workspace_bytes: The most memory to use beyond inputs and outputs. The default is 480 MiB.
        options: Those of `topk`, other than `hint`.
    """
    arrays = {"q": q, "k": k, "weights": weights, "k_scale": k_scale, "begin": begin, "end": end}
    more, scalars, stream = split(options, IndexerOptions)
    scalars |= {"topk": topk, "workspace_bytes": workspace_bytes}
    result: TopK = run(_TOP, arrays | more, scalars, stream)
    return result


def paged_indexer_topk(
    q: Any,
    kv_cache: Any,
    weights: Any,
    block_table: Any,
    context_lens: Any,
    topk: int,
    *,
    workspace_bytes: int | None = None,
    **options: Unpack[IndexerOptions],
) -> TopK:
    """`indexer_topk` for decoding, on a paged cache. Indices are positions in the sequence.

    Args:
        q: `[B, next_n, H, D]` float8_e4m3fn, or uint8 read as that.
        kv_cache: uint8 `[blocks, 64, 1, D + 4]`. A page holds 64 keys, then their float32 scales.
        weights: float32 `[B * next_n, H]`.
        block_table: int32 `[B, pages]`. The keys of a page outside the cache score -inf.
        context_lens: `[B, next_n]` integers: how many keys each query sees.
        topk, workspace_bytes, options: As for `indexer_topk`.

    Returns:
        `values` and `indices`, both `[B * next_n, topk]`.
    """
    arrays = {
        "q": q,
        "kv_cache": kv_cache,
        "weights": weights,
        "block_table": block_table,
        "context_lens": context_lens,
    }
    more, scalars, stream = split(options, IndexerOptions)
    scalars |= {"topk": topk, "workspace_bytes": workspace_bytes}
    result: TopK = run(_PAGED_TOP, arrays | more, scalars, stream)
    return result
