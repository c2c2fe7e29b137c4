"""SGLang's dispatchers with the plugin loaded, and docs/engines.md, against its own code."""

from types import SimpleNamespace

import pytest
import torch
from draws import ROWS, assert_drawn_from
from sglang.srt.layers import sampler as samplers
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_batch_info import SamplingFacts

import deepselect_cupy as ds

STOCK_TOPK, K = DSATopKBackend.topk_func, 32
STARTS, LENGTHS, REQUESTS = torch.tensor([[0, 0, 250, 250], [249, 0, 9, 250], [0, 0, 1, 1]]).int()
load_plugins()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _by_torch_backend(logits, starts, lengths=LENGTHS):
    return STOCK_TOPK(DSATopKBackend.TORCH, logits, lengths, K, starts).long()


def _assert_same_sets(ours, theirs):
    assert (
        ours.dtype == torch.int32 and ours.sort().values.tolist() == theirs.sort().values.tolist()
    )


def _transform(logits, method, table=None, **options):
    """The backend that is chosen has no kernels here, so only the plugin can serve the call."""
    metadata = SimpleNamespace(
        real_page_table=table, page_size=64, token_to_batch_idx=REQUESTS, prefill_cp_sharded=False
    )
    return DSATopKBackend.SGL_KERNEL.topk_transform(logits, LENGTHS, K, method, metadata, **options)


@pytest.mark.parametrize("starts", [None, STARTS])
def test_unfused(starts):
    logits = torch.randn(4, 500)
    ours = _transform(logits, None, row_starts=starts, force_unfused_topk=True)
    _assert_same_sets(ours, _by_torch_backend(logits, starts))


@pytest.mark.parametrize("starts", [None, STARTS], ids=["paged", "packed"])
def test_through_a_page_table(starts):
    logits, table = torch.randn(4, 500), torch.randperm(16).view(4, 4).int()
    found, own = _by_torch_backend(logits, starts), table if starts is None else table[REQUESTS]
    slots = own.gather(1, found.clamp(min=0) // 64) * 64 + found % 64
    ours = _transform(logits, TopkTransformMethod.PAGED, table, row_starts=starts)
    _assert_same_sets(ours, slots.where(found >= 0, -1))


def test_ragged():
    logits, offsets = torch.randn(4, 500), REQUESTS * 7000
    found = _by_torch_backend(logits, STARTS)
    options = {"row_starts": STARTS, "topk_indices_offset": offsets}
    ours = _transform(logits, TopkTransformMethod.RAGGED, **options)
    _assert_same_sets(ours, (found + offsets[:, None]).where(found >= 0, -1))


def test_first_and_last_tokens_are_kept():
    logits, lengths = torch.randn(4, 500), LENGTHS.clamp(min=20)
    ours = ds.topk(
        logits, K, begin=STARTS, lengths=lengths, relative=True, keep_first=3, keep_last=5,
        indices_type="int32", idx_oob_fill_value=-1,
    ).indices  # fmt: skip
    settings = SimpleNamespace(num_init_tokens=3, num_local_tokens=5)
    Indexer._mask_init_and_local_tokens(settings, logits, lengths, STARTS)
    _assert_same_sets(ours, _by_torch_backend(logits, STARTS, lengths))


def _info(rows, k=1 << 30, p=1.0, min_p=0.0, seeds=None):
    return SimpleNamespace(
        facts=SamplingFacts.from_top_ks(k, k, need_top_p=p < 1, need_min_p=min_p > 0),
        temperatures=torch.full((rows, 1), 0.7), top_ks=torch.full([rows], k).int(),
        top_ps=torch.full([rows], p), min_ps=torch.full([rows], min_p), sampling_seeds=seeds,
        sampling_mask_batch_indices=None, sampling_support_logprobs_capture_indices=None,
        grammars=None,
    )  # fmt: skip


def _sample(logits, info, return_logprob=False):
    """Its constructor needs a process group."""
    sampler = samplers.Sampler.__new__(samplers.Sampler)
    torch.nn.Module.__init__(sampler)
    vars(sampler).update(
        enable_deterministic=False, rl_on_policy_target=None, use_ascend_backend=False,
        use_log_softmax_logprob=False, output_logprob_processor=samplers.OutputLogprobProcessor(),
    )  # fmt: skip
    output, rows = SimpleNamespace(next_token_logits=logits), len(logits)
    tokens = sampler(output, info, return_logprob, [3] * rows, [None] * rows, torch.arange(rows))
    return tokens, output


@pytest.mark.parametrize(
    "filters", [{}, {"k": 6}, {"p": 0.7}, {"k": 6, "p": 0.7}, {"p": 0.95, "min_p": 0.2}], ids=str
)
def test_the_sampler_draws_from_what_the_torch_filter_keeps(filters):
    row, info = torch.randn(20).sort(descending=True).values, _info(ROWS, **filters)
    logits, kept = row.repeat(ROWS, 1), (row / 0.7).softmax(0).repeat(ROWS, 1)
    tokens, _ = _sample(logits, info)
    assert torch.equal(logits[0], row)  # the engine's own sampler overwrites them
    samplers.top_k_top_p_min_p_filter_sorted_probs_torch(
        kept, info.top_ks, info.top_ps, info.min_ps, True
    )
    assert_drawn_from(tokens, kept[0])


def test_a_row_with_nothing_to_draw_gets_a_token():
    assert _sample(torch.full((1, 4), torch.nan), _info(1))[0].tolist() == [0]


def test_the_engine_serves_logprobs_which_come_after_the_temperature():
    logits = torch.randn(2, 300)
    tokens, output = _sample(logits.clone(), _info(2), return_logprob=True)
    ours = ds.logprobs(logits, tokens, 3, temperature=0.7)
    torch.testing.assert_close(output.next_token_logprobs, ours.logprob)
