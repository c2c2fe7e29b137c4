"""Selects the best 512 scores of each row of a ragged batch, on the GPU if torch finds one."""

import torch

import deepselect_cupy as ds

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)

# The buffer has the greatest width, and the lengths stay on the device.
scores = torch.randn(4, 32768)
lengths = torch.tensor([32768, 9000, 512, 100], dtype=torch.int32)

values, indices = ds.topk(scores, 512, sorted=True, end=lengths, idx_oob_fill_value=-1)

for row, length in enumerate(lengths.tolist()):
    found = min(length, 512)
    assert torch.equal(values[row, :found], scores[row, :length].topk(found).values)
    assert (indices[row, found:] == -1).all()
    print(f"row {row}: {found} of {length} scores, the best in column {indices[row, 0]}")
