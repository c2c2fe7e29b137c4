"""vLLM's dispatchers with the plugin loaded, and the rows of docs/engines.md, against its code."""

from types import SimpleNamespace

import pytest
import torch
from draws import ROWS, assert_drawn_from
from vllm.model_executor.kernels.attention.dsa.candidate_blocks import select_candidate_blocks
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.sampler import Sampler

import deepselect_cupy as ds

STOCK_DECODE, K = SparseIndexerTopk.forward, 128
load_general_plugins()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _int32(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def _by_torch_backend(logits, seq_lens, next_n=1):
    indices = torch.empty(len(logits), K, dtype=torch.int32)
    STOCK_DECODE(SparseIndexerTopk("torch"), logits, seq_lens, next_n, indices, K, 900)
    return indices.sort().values


@pytest.mark.parametrize("next_n", [1, 2])
@pytest.mark.parametrize("by_row", [False, True])
def test_decode_fills_the_buffer_as_the_torch_backend_does(next_n, by_row):
    logits, lens = torch.randn(4 * next_n, 900), _int32(900, 0, 50, 301)[:, None]
    lens = lens.expand(-1, next_n) if by_row else lens
    buffer = torch.full((len(logits), K + 8), 7, dtype=torch.int32)
    SparseIndexerTopk("auto")(logits, lens, next_n, buffer[:, :K], K, 900)  # "auto" needs a GPU
    assert torch.equal(buffer[:, :K].sort().values, _by_torch_backend(logits, lens, next_n))
    assert (buffer[:, K:] == 7).all()


def test_bfloat16_and_nan_are_taken_as_they_are():
    logits = torch.arange(200).bfloat16().repeat(2, 1)
    logits[1], indices, module = torch.nan, torch.empty(2, K).int(), SparseIndexerTopk("auto")
    assert module.takes_bf16_logits(logits, K, 2) and not module.takes_bf16_logits(indices, K, 2)
    module(logits, _int32(200, 200), 1, indices, K, 200)
    assert indices.tolist() == [list(range(200 - K, 200)), list(range(K))]


@pytest.mark.parametrize("starts", [None, _int32(0, 7, 500)])
def test_prefill_counts_from_each_start(starts):
    logits, lengths, indices = torch.randn(3, 900), _int32(899, 30, 400), torch.empty(3, K).int()
    shifts = lengths * 0 if starts is None else starts
    SparseIndexerTopk("auto").forward_prefill(logits, starts, shifts + lengths, indices, K)
    moved = torch.stack([row.roll(-int(n)) for row, n in zip(logits, shifts, strict=True)])
    assert torch.equal(indices.sort().values, _by_torch_backend(moved, lengths))


def _sample(logits, top_k=None, top_p=None, **settings):
    """Rows belong in turn to a request that draws and to a greedy one."""
    states = {"temperature": torch.tensor([0.7, 0]), "seeds": torch.tensor([-(2**63), 5])}
    sampler = object.__new__(Sampler)
    vars(sampler).update(
        logprobs_mode="raw_logprobs", return_sampling_mask=False, use_fp64_gumbel=False,
        sampling_states=SimpleNamespace(**{n: SimpleNamespace(gpu=x) for n, x in states.items()}),
    )  # fmt: skip
    vars(sampler).update(settings)
    positions = torch.arange(len(logits))
    requests = (positions % 2).int()
    return sampler._sample_random(
        logits, requests, requests.numpy(), positions, top_k, top_p, False, False
    )


@pytest.mark.parametrize(("k", "p"), [(None, None), (6, None), (None, 0.7), (6, 0.7), (20, 1.0)])
def test_the_sampler_draws_from_what_the_torch_filter_keeps(k, p):
    logits = torch.randn(20).repeat(2 * ROWS, 1)
    top_k, top_p = k and torch.full([2 * ROWS], k).int(), p and torch.full([2 * ROWS], p)
    tokens, _ = _sample(logits, top_k, top_p)
    kept = apply_top_k_top_p_pytorch(logits.clone(), top_k, top_p)
    assert_drawn_from(tokens[::2], kept[0].softmax(0))
    assert (tokens[1::2] == logits[0].argmax()).all()
    assert torch.equal(ds.filter_logits(logits, top_k=top_k, top_p=top_p if p else 1.0), kept)


def test_a_row_with_nothing_to_draw_gets_a_token():
    logits = torch.tensor([[torch.nan] * 4, [-torch.inf] * 4])
    assert _sample(logits)[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    "setting", [{"logprobs_mode": "processed_logprobs"}, {"return_sampling_mask": True}]
)
def test_the_engine_serves_a_server_that_returns_filtered_logits(setting, monkeypatch):
    monkeypatch.setattr("vllm.v1.sample.ops.topk_topp_sampler.HAS_TRITON", False)
    _, processed = _sample(torch.randn(2, 20), _int32(3, 3), **setting)
    assert processed.isfinite().sum(1).tolist() == [3, 3]


def test_the_page_table_maps_as_the_engine_does():
    logits, end, requests = torch.randn(3, 512), _int32(512, 40, 300), _int32(1, 0, 1)
    table, positions = torch.randperm(16).view(2, 8).int(), torch.empty(3, K).int()
    slots = ds.topk(
        logits, K, end=end, page_rows=requests, page_table=table, page_size=64,
        output_raw_idx=positions, idx_oob_fill_value=-1, indices_type="int32",
    ).indices  # fmt: skip
    theirs = triton_convert_req_index_to_global_index(
        requests, table, positions, BLOCK_SIZE=64, NUM_TOPK_TOKENS=K
    )
    assert torch.equal(slots, theirs)


def test_candidate_blocks_keep_the_newest(monkeypatch):
    logits, begin = torch.randn(8, 700), torch.randint(0, 90, (8,)).int()
    end, theirs = begin + torch.randint(1, 600, (8,)).int(), torch.empty(8, 16).int()
    with monkeypatch.context() as changes:
        changes.setattr(torch.Tensor, "is_cuda", True)
        select_candidate_blocks(logits, begin, end, 16, 8, theirs)
    options = {"begin": begin, "end": end, "idx_oob_fill_value": -1, "indices_type": "int32"}
    ours, plain = (ds.topk(logits, 16, block_size=8, keep_last=n, **options) for n in (1, 0))
    assert torch.equal(ours.indices.sort().values, theirs.sort().values)
    assert not torch.equal(plain.indices, ours.indices)


def test_logprobs_are_the_engines():
    logits, tokens = torch.randn(3, 300), torch.tensor([5, 0, 299])
    theirs, ours = compute_topk_scores(logits, 4, tokens), ds.logprobs(logits, tokens, 4)
    assert theirs.logprob_token_ids[:, 1:].tolist() == ours.top_tokens.tolist()
    assert theirs.selected_token_ranks.tolist() == ours.rank.tolist()
    torch.testing.assert_close(
        theirs.logprobs, torch.column_stack([ours.logprob, ours.top_logprobs])
    )
