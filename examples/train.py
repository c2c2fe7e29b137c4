"""Teaches an indexer to pick the keys that a fixed attention head looks at most."""

import torch

import deepselect_cupy.torch as ds

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
TOKENS, WIDTH, HEADS, DIMENSION, TOPK = 256, 32, 4, 16, 16

hidden = torch.randn(TOKENS, WIDTH)
end = torch.arange(1, TOKENS + 1)  # the causal windows
future = torch.arange(TOKENS) >= end[:, None]
queries, keys = hidden @ torch.randn(2, WIDTH, 4) / WIDTH**0.5
attention = (queries @ keys.T).masked_fill(future, -torch.inf).softmax(-1)

projection = torch.nn.Linear(WIDTH, HEADS * DIMENSION + DIMENSION + HEADS)
optimizer, covered = torch.optim.Adam(projection.parameters(), 0.01), []
for step in range(81):
    q, k, weights = projection(hidden).split([HEADS * DIMENSION, DIMENSION, HEADS], -1)
    operands = q.view(TOKENS, HEADS, DIMENSION).bfloat16(), k.bfloat16(), weights / 8

    predicted = ds.indexer_scores(*operands, end=end).log_softmax(-1).masked_fill(future, 0)
    loss = (attention.xlogy(attention) - attention * predicted).sum(-1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    if step % 20 == 0:
        picked = ds.indexer_topk(*operands, TOPK, end=end, return_value=False).indices
        covered.append(attention[TOPK:].gather(1, picked[TOPK:]).sum(1).mean())
        print(
            f"step {step}: KL {loss:.3f}, and the picked keys hold {covered[-1]:.0%} of attention"
        )

assert covered[-1] > 2 * covered[0]
