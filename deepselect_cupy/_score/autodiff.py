"""What torch's and JAX's differentiable indexers share. It works on either's arrays and tracers."""

from collections.abc import Callable
from typing import Any

from .backward import IndexerGrads, indexer_scores_backward
from .indexer import indexer_topk

# The arrays beside the three operands on which the gradients depend.
SAVED = ("k_scale", "begin", "end", "key_mask", "indices", "candidate_blocks")
SCALES = ("k_scale", "q_scale")
_TRANSLATING = ("output_idx_offset", "page_table", "page_size", "page_rows")
_NOT_OF_COLUMNS = (*_TRANSLATING, "relative", "output_idx", "output_val", "output_raw_idx")


def no_derivative(name: str) -> TypeError:
    return TypeError(f"{name} is a scale, which has no derivative; detach it, or stop its gradient")


def check(q: Any, options: dict[str, Any]) -> None:
    """Refuses a call whose result has no derivative with respect to its operands."""
    if options.get("format") or q.dtype.itemsize == 1:
        raise TypeError(
            f"q has dtype {q.dtype} and format is {options.get('format')}, so the scores have no "
            "derivative; pass bfloat16 or float16, or ask for no gradient"
        )
    if options.get("block_size", 1) != 1:
        raise TypeError(
            "block_size is not 1, so the values have no derivative; pass the blocks to "
            "indexer_scores as candidate_blocks, or ask for no gradient"
        )


def columns_of(
    indices: Any, operands: tuple[Any, Any, Any], topk: int, options: dict[str, Any]
) -> Any:
    """The keys that `indexer_topk` selected. It selects again if its `indices` do not tell."""
    translated = options.get("relative") or any(options.get(n) is not None for n in _TRANSLATING)
    if not translated and not 0 <= options.get("idx_oob_fill_value", -1) < operands[1].shape[-2]:
        return indices
    plain = {name: value for name, value in options.items() if name not in _NOT_OF_COLUMNS}
    plain |= {"idx_oob_fill_value": -1, "return_value": False}
    return indexer_topk(*operands, topk, **plain).indices


def pull_back(
    grad: Any, operands: Any, saved: dict[str, Any], block_size: int, workspace_bytes: Any,
    take: Callable[[Any, Any, int], Any], arange: Callable[[int], Any],
) -> IndexerGrads:  # fmt: skip
    """The backward, with the scale and the candidate blocks that it does not take itself.

    `take` is the framework's take_along_axis.
    """
    scale, begin, end, key_mask, indices, blocks = (saved.get(name) for name in SAVED)
    keys = operands[1].shape[-2]
    if indices is None and blocks is not None and keys:
        start = 0 if begin is None else begin.clip(0, keys)[..., None, None]
        columns = start + blocks.clip(-1, keys // block_size + 1)[..., None] * block_size
        slots = blocks.shape[-1] * block_size
        indices = (columns + arange(block_size)).reshape(*blocks.shape[:-1], slots)
        grad = take(grad, indices.clip(0, keys - 1), -1)
    if scale is not None and keys:
        scale = scale[..., None, :]
        grad = grad * (scale if indices is None else take(scale, indices.clip(0, keys - 1), -1))
    return indexer_scores_backward(
        grad, *operands, indices=indices, begin=begin, end=end, key_mask=key_mask,
        workspace_bytes=workspace_bytes,
    )  # fmt: skip
