"""The sparse-attention indexer: its scores, and their top k in bounded memory."""

import functools
from typing import Any, Literal, Unpack

from .._core.layout import Shape
from .._runtime.dispatch import run
from .._runtime.function import Function, Results
from .._topk import TopK
from .._topk.api import run_selection, selection
from .._topk.options import IndexerOptions
from . import operands, operations

Format = Literal["mxfp4", "mxfp8"] | None

_BY_QUERY = ("q", "weights", "q_scale", "candidate_blocks")
_CONTIGUOUS: dict[str, Any] = {
    "by_row": (*_BY_QUERY, "begin", "end"),
    "shared": ("k", "k_scale", "key_mask"),
    "added": ("key_mask",),
    "can_batch": lambda arrays, _: (
        len(arrays["q"].shape) == 3
        and all(arrays[n].shape == arrays["q"].shape[:1] for n in ("begin", "end") if n in arrays)
    ),
}
_PAGED: dict[str, Any] = {
    "by_row": (*_BY_QUERY, "context_lens", "block_table"),
    "shared": ("kv_cache",),
    "by_row_number": ("sequences",),
}


def _queries(q: Shape) -> Shape:
    return q[:-2]


def _tokens(q: Shape) -> Shape:
    return (q[0] * q[1] if len(q) > 3 else q[0],)


def _matrix(arrays: dict[str, Any], _: Any) -> Results:
    if "indices" in arrays:
        return {"out": (tuple(arrays["indices"].shape), "float32")}
    if "k" in arrays:
        return {"out": ((*_queries(arrays["q"].shape), arrays["k"].shape[-2]), "float32")}
    columns = arrays["block_table"].shape[1] * arrays["kv_cache"].shape[1]
    return {"out": ((*_tokens(arrays["q"].shape), columns), "float32")}


def _functions(
    prefix: str, check: Any, leading: Any, arrays: Any, *only_scores: str
) -> tuple[Function, Function]:
    more = {name: (*arrays.get(name, ()), *only_scores) for name in ("by_row", "added")}
    scores = Function(
        name=f"{prefix}_scores",
        operation=functools.partial(operations.scores, check),
        results=_matrix,
        numbers=("candidate_block_size", "fill"),
        strings=("format",),
        is_smooth=True,
        **arrays | more,
    )
    return scores, selection(
        leading,
        "float32",
        name=f"{prefix}_topk",
        operation=functools.partial(operations.top, check),
        numbers=("candidate_block_size", "workspace_bytes"),
        strings=("format",),
        **arrays,
    )


_SCORES, _TOP = _functions("indexer", operands.contiguous, _queries, _CONTIGUOUS, "indices")
_PAGED_SCORES, _PAGED_TOP = _functions("paged_indexer", operands.paged, _tokens, _PAGED)


def indexer_scores(
    q: Any,
    k: Any,
    weights: Any,
    *,
    k_scale: Any = None,
    begin: Any = None,
    end: Any = None,
    format: Format = None,
    q_scale: Any = None,
    candidate_blocks: Any = None,
    candidate_block_size: int = 8,
    out: Any = None,
    fill: bool = True,
    indices: Any = None,
    key_mask: Any = None,
    stream: Any = None,
) -> Any:
    """`score[i, j] = k_scale[j] * sum_h(weights[i, h] * relu(dot(q[i, h], k[j])))`, in float32.

    Every array may have a leading batch axis, if all have. The windows may go without it. No
    operand is copied, whatever its strides.

    Args:
        q: `[Q, H, D]` float8_e4m3fn, bfloat16 or float16; on the host also float32. uint8 is read
            as float8_e4m3fn.
        k: `[S, D]`, of the same dtype.
        weights: `[Q, H]` float32, bfloat16 or float16, or None for all ones.
        k_scale: float32 `[S]`; with a `format`, as `q_scale`.
        begin, end: One integer a query, or an array that broadcasts to that. Outside
            `[begin, end)`, the query's scores are -inf.
        format: "mxfp8" for e4m3 elements, or "mxfp4" for two e2m1 codes a byte, the first in the
            low half. The latter are uint8 or int8 `[..., D / 2]`. In both, each 32 elements of `q`
            and `k` have a scale.
        q_scale: With a `format`, UE8M0 bytes: uint8 `[Q, H, D / 32]`, or the same bytes as int32.
            A byte is worth 2**(byte - 127), and 255 is NaN. With "mxfp8", None stands for scales
            of 1. "mxfp4" needs both arrays of scales.
        candidate_blocks: int32 `[Q, m]`: distinct block numbers in any order, counted from each
            window's start. Only their keys are scored. A number that is negative or outside the
            window is ignored.
        candidate_block_size: The keys in such a block: a power of two, up to 128.
        out: A float32 array for the result, whose last axis is contiguous.
        fill: If false, what would be -inf for lack of a score is unspecified, and costs nothing.
        indices: int32 or int64 `[Q, m]`. Only these keys are scored for each query. They may come
            in any order, and repeat. One that is negative or outside the window scores -inf.
        key_mask: bool `[S]`. Where it is false, a key scores -inf, whatever it holds.
        stream: As for `topk`.

    Returns:
        `[Q, S]`, or with `indices` `[Q, m]`: an array of `q`'s library and device.

    Example:
        >>> q, k = np.float16([[[1, 0], [0, 1]]]), np.float16([[1, 2], [3, -4], [5, 6]])
        >>> ds.indexer_scores(q, k, np.float32([[1, 10]]), end=np.int32([2])).tolist()
        [[21.0, 3.0, -inf]]
    """
    arrays = {
        "q": q, "k": k, "weights": weights, "k_scale": k_scale, "begin": begin, "end": end,
        "q_scale": q_scale, "candidate_blocks": candidate_blocks, "out": out, "indices": indices,
        "key_mask": key_mask,
    }  # fmt: skip
    scalars = {"format": format, "candidate_block_size": candidate_block_size, "fill": fill}
    return run(_SCORES, arrays, scalars, stream)


def indexer_topk(
    q: Any,
    k: Any,
    weights: Any,
    topk: int,
    *,
    k_scale: Any = None,
    begin: Any = None,
    end: Any = None,
    format: Format = None,
    q_scale: Any = None,
    candidate_blocks: Any = None,
    candidate_block_size: int = 8,
    workspace_bytes: int | None = None,
    key_mask: Any = None,
    **options: Unpack[IndexerOptions],
) -> TopK:
    """`topk` of `indexer_scores` within each window, bit for bit, without holding all the scores.

    Args:
        q, k, weights, k_scale, begin, end, format, q_scale: As for `indexer_scores`.
        topk: How many keys to select for each query.
        candidate_blocks, candidate_block_size: As for `indexer_scores`. No other key competes.
            They do not combine with `keep_first`, `keep_last` or `block_size`.
        workspace_bytes: The most memory to use beyond inputs and outputs. The default is 480 MiB.
        key_mask: bool `[S]`. Where it is false, a key is never selected, whatever it holds.
        options: Those of `topk`, other than `hint`.

    Example:
        >>> q, k = np.float16([[[1, 0], [0, 1]]]), np.float16([[1, 2], [3, -4], [5, 6]])
        >>> ds.indexer_topk(q, k, np.float32([[1, 10]]), 2, sorted=True).indices.tolist()
        [[2, 0]]
    """
    arrays = {
        "q": q, "k": k, "weights": weights, "k_scale": k_scale, "begin": begin, "end": end,
        "q_scale": q_scale, "candidate_blocks": candidate_blocks, "key_mask": key_mask,
    }  # fmt: skip
    return run_selection(
        _TOP, arrays, options, IndexerOptions, topk=topk, format=format,
        candidate_block_size=candidate_block_size, workspace_bytes=workspace_bytes,
    )  # fmt: skip


def paged_indexer_scores(
    q: Any,
    kv_cache: Any,
    weights: Any,
    block_table: Any,
    context_lens: Any,
    *,
    sequences: Any = None,
    format: Format = None,
    q_scale: Any = None,
    candidate_blocks: Any = None,
    candidate_block_size: int = 8,
    out: Any = None,
    fill: bool = True,
    stream: Any = None,
) -> Any:
    """`indexer_scores` for decoding, on a paged cache. Columns are positions in the sequence.

    Args:
        q: `[B, next_n, H, D]`, or `[B, H, D]` for one query each.
        kv_cache: `[blocks, page, 1, n]` or `[blocks, page, n]`, with any number of keys a page. As
            bytes, a page is contiguous, and holds its keys and then their scales: a float32 each,
            or with a `format`, UE8M0 bytes. With `n` = `D` and `q`'s dtype, it has no scales.
        weights: `[B * next_n, H]` floats, or None for all ones.
        block_table: int32 `[B, pages]`. The keys of a page outside the cache score -inf.
        context_lens: `[B, next_n]` integers: how many keys each query sees. Or `[B]`: how many a
            sequence's last query sees, with one fewer for each before it.
        sequences: `[B]` integers: which row of `block_table` each uses, in place of its own. With
            it, `q [T, H, D]` may hold any number of tokens of each sequence.
        format, q_scale, candidate_blocks, candidate_block_size, out, fill, stream: As for
            `indexer_scores`.

    Returns:
        `[B * next_n, pages * page]`, an array of `q`'s library and device.

    Example:
        >>> cache = np.float16([[[1], [2]], [[3], [4]]])  # two pages of two keys
        >>> q, table, lengths = np.float16([[[1]]]), np.int32([[1, 0]]), np.int32([3])
        >>> ds.paged_indexer_scores(q, cache, None, table, lengths).tolist()
        [[3.0, 4.0, 1.0, -inf]]
    """
    arrays = {
        "q": q, "kv_cache": kv_cache, "weights": weights, "block_table": block_table,
        "context_lens": context_lens, "sequences": sequences, "q_scale": q_scale,
        "candidate_blocks": candidate_blocks, "out": out,
    }  # fmt: skip
    scalars = {"format": format, "candidate_block_size": candidate_block_size, "fill": fill}
    return run(_PAGED_SCORES, arrays, scalars, stream)


def paged_indexer_topk(
    q: Any,
    kv_cache: Any,
    weights: Any,
    block_table: Any,
    context_lens: Any,
    topk: int,
    *,
    sequences: Any = None,
    format: Format = None,
    q_scale: Any = None,
    candidate_blocks: Any = None,
    candidate_block_size: int = 8,
    workspace_bytes: int | None = None,
    **options: Unpack[IndexerOptions],
) -> TopK:
    """`topk` of `paged_indexer_scores` within each context, bit for bit.

    Args:
        q, kv_cache, weights, block_table, context_lens, sequences, format, q_scale: As for
            `paged_indexer_scores`.
        topk, candidate_blocks, candidate_block_size, workspace_bytes, options: As for
            `indexer_topk`.

    Returns:
        `values` and `indices`, both `[B * next_n, topk]`.

    Example:
        >>> cache = np.float16([[[1], [2]], [[3], [4]]])  # two pages of two keys
        >>> q, table, lengths = np.float16([[[1]]]), np.int32([[1, 0]]), np.int32([3])
        >>> ds.paged_indexer_topk(q, cache, None, table, lengths, 2).indices.tolist()
        [[0, 1]]
    """
    arrays = {
        "q": q, "kv_cache": kv_cache, "weights": weights, "block_table": block_table,
        "context_lens": context_lens, "sequences": sequences, "q_scale": q_scale,
        "candidate_blocks": candidate_blocks,
    }  # fmt: skip
    return run_selection(
        _PAGED_TOP, arrays, options, IndexerOptions, topk=topk, format=format,
        candidate_block_size=candidate_block_size, workspace_bytes=workspace_bytes,
    )  # fmt: skip
