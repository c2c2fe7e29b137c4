"""The hooks of vLLM 0.35."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from .engines import tokens, top_indices
from .hooks import Hook


def _decode(
    _stock: Any, self: Any, logits: Any, seq_lens: Any, next_n: int, topk_indices: Any,
    topk_tokens: int, max_seq_len: int,
) -> None:  # fmt: skip
    end = self._row_ends(seq_lens, next_n, logits.shape[0])
    top_indices(logits, topk_tokens, end=end, output_idx=topk_indices)


def _prefill(
    _stock: Any, self: Any, logits: Any, row_starts: Any, row_ends: Any, topk_indices: Any,
    topk_tokens: int,
) -> None:  # fmt: skip
    top_indices(logits, topk_tokens, begin=row_starts, end=row_ends, output_idx=topk_indices)


def _takes_bfloat16(_stock: Any, self: Any, logits: Any, topk_tokens: int, num_rows: int) -> bool:
    return str(logits.dtype) == "torch.bfloat16"


def _sample(
    stock: Any, self: Any, processed_logits: Any, expanded_idx_mapping: Any, idx_mapping_np: Any,
    pos: Any, top_k: Any, top_p: Any, has_topp_only_rows: bool, use_fused_sampler: bool,
) -> Any:  # fmt: skip
    """The engine has applied the temperature and min_p already, but for a temperature of 0."""
    wants_filtered = self.logprobs_mode.startswith("processed") or self.return_sampling_mask
    if wants_filtered or self.use_fp64_gumbel:
        return stock(
            self, processed_logits, expanded_idx_mapping, idx_mapping_np, pos, top_k, top_p,
            has_topp_only_rows, use_fused_sampler,
        )  # fmt: skip
    states = self.sampling_states
    drawn = tokens(
        processed_logits, top_k=top_k, top_p=1.0 if top_p is None else top_p,
        temperature=states.temperature.gpu[expanded_idx_mapping].sign(),
        seed=states.seeds.gpu[expanded_idx_mapping], position=pos,
    )  # fmt: skip
    return drawn, processed_logits


_TOPK = "vllm.model_executor.layers.indexer_topk.SparseIndexerTopk"
HOOKS = {
    "topk": [
        Hook(f"{_TOPK}.forward", _decode),
        Hook(f"{_TOPK}.forward_prefill", _prefill),
        Hook(f"{_TOPK}.takes_bf16_logits", _takes_bfloat16),
    ],
    "sampler": [Hook("vllm.v1.worker.gpu.sample.sampler.Sampler._sample_random", _sample)],
}


def register(target: str, ours: Callable[..., Any]) -> None:
    path, name = target.rsplit(".", 1)
    stock = getattr(owner := pkgutil.resolve_name(path), name)

    @functools.wraps(stock)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return ours(stock, *arguments, **keywords)

    setattr(owner, name, method)
