"""The hooks of SGLang 1.0."""

from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .engines import tokens, top_indices
from .hooks import Hook


def _unfused(
    _stock: Any, self: Any, score: Any, lengths: Any, topk: int, row_starts: Any = None
) -> Any:
    return top_indices(score, topk, begin=row_starts, lengths=lengths)


def _paged(_stock: Any, logits: Any, lengths: Any, topk: int, attn_metadata: Any) -> Any:
    return _packed(_stock, logits, lengths, topk, attn_metadata, None)


def _packed(
    _stock: Any, logits: Any, lengths: Any, topk: int, attn_metadata: Any, row_starts: Any,
    row_to_batch: Any = None,
) -> Any:  # fmt: skip
    return top_indices(
        logits, topk, begin=row_starts, lengths=lengths, page_rows=row_to_batch,
        page_table=attn_metadata.real_page_table, page_size=attn_metadata.page_size,
    )  # fmt: skip


def _ragged(
    _stock: Any, logits: Any, lengths: Any, topk: int, topk_indices_offset: Any, row_starts: Any
) -> Any:
    window = {"begin": row_starts, "lengths": lengths}
    return top_indices(logits, topk, output_idx_offset=topk_indices_offset, **window)


def _sample(
    stock: Any, self: Any, logits_output: Any, sampling_info: Any, return_logprob: bool,
    top_logprobs_nums: Any, token_ids_logprobs: Any, positions: Any, *, logprob_logits: Any = None,
) -> Any:  # fmt: skip
    """Leaves seeded batches to the engine, or their tokens would depend on who shares the batch."""
    info, facts = sampling_info, sampling_info.facts
    wants_more = return_logprob or info.sampling_mask_batch_indices is not None
    repeats = self.enable_deterministic or self.rl_on_policy_target is not None
    if wants_more or repeats or info.sampling_seeds is not None or facts.all_greedy:
        return stock(
            self, logits_output, info, return_logprob, top_logprobs_nums, token_ids_logprobs,
            positions, logprob_logits=logprob_logits,
        )  # fmt: skip
    drawn = tokens(
        logits_output.next_token_logits, temperature=info.temperatures.view(-1),
        top_k=info.top_ks if facts.need_top_k else None,
        top_p=info.top_ps if facts.need_top_p else 1.0,
        min_p=info.min_ps if facts.need_min_p else 0.0, filter_order="joint",
    )  # fmt: skip
    self._sync_token_ids_across_tp(drawn, info)
    return drawn


_TOPK = "sglang.srt.layers.attention.dsa.dsa_topk_backend"
HOOKS = {
    "topk": [
        Hook(f"{_TOPK}.DSATopKBackend.topk_func", _unfused),
        Hook(f"{_TOPK}._topk_transform_v2_paged", _paged),
        Hook(f"{_TOPK}._topk_transform_v2_packed", _packed),
        Hook(f"{_TOPK}._topk_transform_v2_ragged", _ragged),
    ],
    "sampler": [Hook("sglang.srt.layers.sampler.Sampler.forward", _sample)],
}


def register(target: str, ours: Callable[..., Any]) -> None:
    HookRegistry.register(target, ours, HookType.AROUND)
