"""The `forward` of each kind of indexer in transformers, computed from the module's own layers.

Each takes the stock method's arguments, and leaves the cache as the stock method does.
"""

import sys
from typing import Any

import torch

import deepselect_cupy as ds

_MOST_SCORES = 1 << 27  # that are held at once, in float32
_GROUP = 32  # queries
_INDICES_ONLY: dict[str, Any] = {"return_value": False, "nan_rank": "last"}


def _family(module: Any) -> Any:
    """The Python module that defines the model, and with it the model's rotary embedding."""
    return sys.modules[type(module).__module__]


def _ends(mask: Any) -> Any:
    """For each query, a column from which on all keys are masked.

    Groups of queries share one, which takes a single cheap pass over the mask.
    """
    _, queries, columns = mask.shape
    groups = queries // _GROUP
    seen = torch.unflatten(mask[:, : groups * _GROUP], 1, (groups, _GROUP)).amax(2)
    if seen.is_floating_point():
        seen = seen > torch.finfo(seen.dtype).min
    ends = (seen * torch.arange(1, columns + 1, device=mask.device)).amax(-1)
    return torch.nn.functional.pad(
        ends.repeat_interleave(_GROUP, 1), (0, queries % _GROUP), value=columns
    )


def _top_under_mask(q: Any, k: Any, weights: Any, mask: Any, topk: int) -> Any:
    """Selects under any boolean or additive mask `[B, Q, S]`, without reading it on the host.

    A query that sees fewer than `topk` keys also gets masked ones, which attention masks again.
    """
    batch, queries, columns = q.shape[0], q.shape[1], k.shape[1]
    mask = mask.expand(batch, queries, columns)
    end, step = _ends(mask), max(1, _MOST_SCORES // (batch * columns))
    indices = end.new_empty((batch, queries, topk), dtype=torch.int32)
    for first in range(0, queries, step):
        rows = slice(None), slice(first, first + step)
        scores = ds.indexer_scores(q[rows], k, weights[rows], end=end[rows], fill=False)
        if mask.is_floating_point():
            scores += mask[rows]
        else:
            scores.masked_fill_(~mask[rows], -torch.inf)
        window = end[rows].clamp(min=topk)  # one that reaches unscored keys is selected whole
        ds.topk(scores, topk, end=window, output_idx=indices[rows], **_INDICES_ONLY)
    return indices


def lightning(rope: str, rotates_last: bool) -> Any:
    """DeepSeek V3.2's indexer, whose heirs differ in the rotary embedding and where it applies."""

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def forward(
        module: Any, hidden_states: Any, q_resid: Any, position_embeddings: Any,
        attention_mask: Any, position_ids: Any, past_key_values: Any = None,
    ) -> Any:  # fmt: skip
        dtype, width = hidden_states.dtype, module.qk_rope_head_dim
        q = torch.unflatten(module.wq_b(q_resid), -1, (module.n_heads, module.head_dim)).to(dtype)
        k = module.k_norm(module.wk(hidden_states).to(module.k_norm.weight.dtype)).to(dtype)
        part = slice(module.head_dim - width, None) if rotates_last else slice(width)
        rotate = getattr(_family(module), rope)
        q[..., part], k[:, :, None, part] = rotate(
            q[..., part], k[:, :, None, part], *position_embeddings, unsqueeze_dim=2
        )
        if past_key_values is not None:
            k = past_key_values.update_indexer(k, module.layer_idx)
        weights = module.weights_proj(hidden_states.to(module.weights_proj.weight.dtype)).float()
        weights = weights * (module.n_heads**-0.5 * module.softmax_scale)
        topk = min(module.index_topk, k.shape[1])
        return _top_under_mask(q, k.to(dtype), weights, attention_mask, topk)

    return forward


def _with_window_before(windows: Any, before_first: Any, absent: float) -> Any:
    """Joins the first half of each window's channels to the second half of the next window's."""
    lent, own = windows.chunk(2, -1)
    first = torch.full_like(own[:, 0], absent) if before_first is None else before_first
    return torch.cat([torch.cat([first[:, None].to(own.dtype), lent[:, :-1]], 1), own], 2)


def _compressed_keys(module: Any, states: Any, cache: Any) -> Any:
    """One key for each window of tokens that is complete now: a gated mean over two windows."""
    rate, start, before = module.compress_rate, 0, (None, None)
    values, gates = module.kv_proj(states), module.gate_proj(states)
    if cache is not None:
        values, gates, start = cache.store_compression_weights("indexer", values, gates)
    if not (count := values.shape[1] // rate):
        return values[:, :0, : module.head_dim]
    values, gates = (torch.unflatten(x[:, : count * rate], 1, (-1, rate)) for x in (values, gates))
    gates = gates + module.position_bias
    if cache is not None:
        before = cache.update_overlap_state("indexer", values, gates, module.head_dim)
    shares = _with_window_before(gates, before[1], -torch.inf).softmax(2, dtype=torch.float32)
    values = _with_window_before(values, before[0], 0)
    keys = module.kv_norm((values * shares.to(values.dtype)).sum(2))
    positions = start + rate * torch.arange(count, device=keys.device).expand(len(keys), -1)
    return _rotated(module, keys[:, :, None], positions)[:, :, 0]


def _rotated(module: Any, heads: Any, positions: Any) -> Any:
    """Rotates the last channels of `[B, S, H, D]` heads in place, in neighbouring pairs.

    The model's own function gives the same values, but passes over the heads nine times.
    """
    angles = module.rotary_emb(heads, position_ids=positions, layer_type=module.rope_layer_type)
    cos, sin = (x.float()[:, :, None, :, None] for x in angles)
    pairs = torch.unflatten(heads[..., -2 * cos.shape[3] :], -1, (-1, 2))
    pairs.copy_((pairs * cos).addcmul_(pairs.flip(-1), torch.cat([-sin, sin], -1)))
    return heads


@torch.no_grad()  # type: ignore[untyped-decorator]
def compressed(
    module: Any, hidden_states: Any, q_residual: Any, position_ids: Any, past_key_values: Any,
    layer_idx: int,
) -> Any:  # fmt: skip
    """DeepSeek V4's indexer, which selects among compressed keys. It fills with -1."""
    cache = None if past_key_values is None else past_key_values.layers[layer_idx]
    k = _compressed_keys(module, hidden_states, cache)
    if cache is not None:
        k = cache.update_compressor_states("indexer", k)
    if not k.shape[1]:
        return position_ids.new_empty((*hidden_states.shape[:2], 0), dtype=torch.int64)
    q = torch.unflatten(module.q_b_proj(q_residual), -1, (-1, module.head_dim))
    q = _rotated(module, q, position_ids)
    scorer, dtype = module.scorer, hidden_states.dtype
    weights = scorer.weights_proj(hidden_states).float()
    return ds.indexer_topk(
        q.to(dtype), k.to(dtype), weights * (scorer.weights_scaling * scorer.softmax_scale),
        min(module.index_topk, k.shape[1]), end=(position_ids + 1) // module.compress_rate,
        idx_oob_fill_value=-1, **_INDICES_ONLY,
    ).indices  # fmt: skip


@torch.no_grad()  # type: ignore[untyped-decorator]
def pooled(
    module: Any, hidden_states: Any, position_embeddings: Any, attention_mask: Any,
    past_key_values: Any,
) -> Any:  # fmt: skip
    """Qwen's indexer, which selects among blocks of the visible tokens and returns a mask.

    The blocks are the same for all of a sequence's queries if each sees the first so many of the
    same tokens, as under causality and padding. Any other mask is left to the stock method.
    """
    is_boolean, ratio = attention_mask.dtype == torch.bool, module.compress_ratio
    (batch, queries, _), dtype = hidden_states.shape, hidden_states.dtype
    visible = (attention_mask if is_boolean else attention_mask == 0)[:, 0]
    is_token, counts = visible.any(1, keepdim=True), visible.sum(-1, keepdim=True)
    ranks = is_token.cumsum(-1) - 1
    if queries > 1 and not torch.equal(visible, is_token & (ranks < counts)):
        return NotImplemented

    rotate, (cos, sin) = _family(module).apply_rotary_pos_emb, position_embeddings
    heads = torch.unflatten(module.index_qk_proj(hidden_states), -1, (-1, module.index_head_dim))
    q, k = module.q_layernorm(heads[:, :, :-1]), heads[:, :, -1]
    q = rotate(q, cos=cos[:, -queries:], sin=sin[:, -queries:], unsqueeze_dim=2)
    if past_key_values is not None:
        k = past_key_values.update_indexer(k, module.layer_idx)

    # A query's last, incomplete block is always attended. It also stands in for empty slots.
    blocks, last = visible.shape[-1] // ratio, counts // ratio
    attended = visible.new_zeros((batch, queries, blocks + 1)).scatter_(-1, last, True)
    if blocks:
        tokens = (~is_token[:, 0]).argsort(dim=-1, stable=True)[:, : blocks * ratio, None]
        members = torch.unflatten(k.take_along_dim(tokens, 1), 1, (blocks, ratio))
        k = members.float().mean(2).to(k.dtype)
        starts = tokens[:, ::ratio].clamp(max=cos.shape[1] - 1)  # a static cache is longer
        cos, sin = cos.take_along_dim(starts, 1), sin.take_along_dim(starts, 1)
        k = rotate(module.k_layernorm(k)[:, :, None], cos=cos, sin=sin, unsqueeze_dim=2)[:, :, 0]
        chosen = ds.indexer_topk(
            q.to(dtype), k.to(dtype), None, min(module.block_topk, blocks), end=last[..., 0],
            **_INDICES_ONLY,
        ).indices  # fmt: skip
        attended.scatter_(-1, chosen.minimum(last), True)
    block_of_token = (ranks.clamp(min=0) // ratio).expand(batch, queries, -1)
    mask = (visible & attended.gather(-1, block_of_token))[:, None]
    if is_boolean:
        return mask
    return attention_mask.new_zeros(mask.shape).masked_fill_(
        ~mask, torch.finfo(attention_mask.dtype).min
    )
