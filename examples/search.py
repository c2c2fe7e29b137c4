"""Keeps a vector index up to date, saves it, and searches it again after loading."""

import tempfile
from pathlib import Path

import torch

import deepselect_cupy as ds

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)

documents, ids = torch.randn(20_000, 96), 1_000_000 + torch.arange(20_000)
queries = documents[[5, 15_000]] + 0.1 * torch.randn(2, 96)

index = ds.Index(documents[:10_000], metric="cosine", ids=ids[:10_000])
index.add(documents[10_000:], ids=ids[10_000:])
assert index.search(queries, 1).indices.tolist() == [[1_000_005], [1_015_000]]

index.remove([1_000_005])
with tempfile.TemporaryDirectory() as folder:
    index.save(path := Path(folder) / "documents.index")
    index = ds.Index.load(path, like=queries)

similarities, found = index.search(queries, 3, idx_oob_fill_value=-1)
assert 1_000_005 not in found and found[1, 0] == 1_015_000
print(f"{len(index)} documents; the nearest are {found.tolist()}")
