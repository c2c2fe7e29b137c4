"""Runs the indexer and the sampler for a few decode steps, as a serving engine would.

A sum of the selected keys and one matrix product stand in for the model.
"""

import torch

import deepselect_cupy as ds

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
REQUESTS, PAGES, PAGE_KEYS, HEADS, DIMENSION, VOCABULARY = 3, 32, 64, 16, 128, 1000

cache = torch.randn(REQUESTS * PAGES, PAGE_KEYS, DIMENSION).bfloat16()
block_table = torch.randperm(REQUESTS * PAGES).int().view(REQUESTS, PAGES)
lengths = torch.tensor([40, 700, 2000], dtype=torch.int32)
embedding = torch.randn(VOCABULARY, HEADS, DIMENSION).bfloat16()
unembedding = torch.randn(DIMENSION, VOCABULARY) / 100

# The first request is greedy. The others draw, each from its own seed.
temperature, seeds = torch.tensor([0.0, 0.7, 1.0]), torch.tensor([0, 11, 22])
tokens = torch.zeros(REQUESTS, dtype=torch.int32)

for _ in range(4):
    lengths += 1
    slots = ds.paged_indexer_topk(
        embedding[tokens], cache, None, block_table, lengths, 256,
        page_table=block_table, page_size=PAGE_KEYS, idx_oob_fill_value=-1, return_value=False,
    ).indices  # fmt: skip
    attended = (cache.view(-1, DIMENSION)[slots].float() * (slots >= 0)[..., None]).sum(1)
    logits = attended @ unembedding
    tokens = ds.sample(logits, temperature=temperature, top_p=0.9, seed=seeds, position=lengths)

    assert torch.equal((slots >= 0).sum(1), lengths.clamp(max=256).long())
    assert tokens[0] == logits[0].argmax()
    print(f"lengths {lengths.tolist()}: tokens {tokens.tolist()}")
