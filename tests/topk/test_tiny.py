"""Rows that share a warp."""

import backends
import inputs
import numpy as np
import pytest

from deepselect_cupy._topk import tiny

SHAPES = [(1, 1), (8, 2), (8, 8), (23, 3), (64, 6), (128, 8), (250, 32), (256, 1), (512, 10)]
SHAPES += [(61, 2), (1001, 17)]


@pytest.fixture(params=[0, 512], ids=["few lanes", "many lanes"])
def lanes(request):
    with backends.replaced(tiny, _BUSY_THREADS=request.param):
        yield


@pytest.mark.usefixtures("lanes")
@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_every_kind_of_row(kernels, dtype, n, k):
    assert tiny.serves(dtype, n, k)
    x = inputs.every_kind(n, dtype)
    kernels.check(x, k, sorted=True, nan_rank="first")
    kernels.check(inputs.placed(x, 1, 2), k, largest=False, abort_when_nan_found=False)
    kernels.check(x, k, nan_rank="last", return_value=False, indices_type="int32")


@pytest.mark.usefixtures("lanes")
@pytest.mark.parametrize("largest", [False, True])
def test_keys_at_any_distance(kernels, largest):
    """Random bits, then keys on both sides of each distance that an item can hold."""
    random = np.random.default_rng(0)
    scattered = random.integers(0, 2**32, (20, 32), np.uint32)
    steps = (1 << random.integers(22, 30, (40, 1))) * random.integers(0, 3, (40, 32))
    near = 0x3F800000 + steps + random.integers(-2, 2, steps.shape)
    x = np.vstack([scattered, near.astype(np.uint32)]).view(np.float32)
    for n, k in ((32, 32), (32, 4), (8, 8)):
        kernels.check(x[:, :n], k, sorted=True, largest=largest, nan_rank="first")


@pytest.mark.parametrize("rows", [16, 65, 67])
def test_counting_in_small_blocks_in_large_ones_and_not_at_all(kernels, rows):
    with backends.replaced(tiny, _BUSY_THREADS=1):
        kernels.check(inputs.normal((rows, 7), "bfloat16"), 3, sorted=True)


@pytest.mark.parametrize(("dtype", "n"), [("float32", 1024), ("bfloat16", 2048)])
def test_both_sides_of_its_limits(kernels, dtype, n):
    x = inputs.normal((5, n + 1), dtype)
    for columns, k, served in ((n, 32, True), (n + 1, 32, False), (n, 33, False), (5, 6, False)):
        assert tiny.serves(dtype, columns, k) == served
        kernels.check(x[:, :columns], k, sorted=True)
