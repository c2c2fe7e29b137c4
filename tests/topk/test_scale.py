"""Sizes that only a GPU gets through."""

import inputs
import numpy as np
import pytest
import reference

import deepselect_cupy as ds

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def pool():
    yield cupy.get_default_memory_pool()
    cupy.get_default_memory_pool().free_all_blocks()


def zeros(shape):
    if cupy.cuda.Device().mem_info[0] < 3 * np.prod(shape):
        pytest.skip("needs more GPU memory")
    return cupy.zeros(shape, np.float16)


def test_more_than_2_to_the_31_elements():
    x = zeros((40_000, 60_000))
    rows = cupy.arange(len(x))
    x[rows, rows + 9] = 1
    assert (
        ds.topk(x, 2, sorted=True).indices.get() == np.arange(len(x))[:, None] * [1, 0] + [9, 0]
    ).all()


def test_the_longest_row():
    x = zeros(2**31)[1:]
    x[-1], x[2**30] = 2, 1
    assert ds.topk(x, 3, sorted=True, indices_type="int32").indices.tolist() == [
        2**31 - 2,
        2**30,
        0,
    ]


def test_ten_million_columns_need_no_scratch(pool):
    host = np.stack([inputs.row(kind, 10_000_000, "float32") for kind in ("normal", "ascending")])
    x = cupy.asarray(host)
    pool.free_all_blocks()
    before = pool.total_bytes()
    result = ds.topk(x, 2048, sorted=True)
    assert pool.total_bytes() - before <= result.values.nbytes + result.indices.nbytes
    np.testing.assert_array_equal(result.indices.get(), reference.topk(host, 2048, sorted=True)[1])


def test_running_out_of_memory_leaves_the_process_usable():
    x = cupy.arange(100, dtype=np.float32)
    with pytest.raises(MemoryError):
        ds.topk(cupy.broadcast_to(x, (2**30, 100)), 4096)
    assert ds.topk(x, 1).indices.tolist() == [99]


def wrong_rows(x, k, end, largest, result):
    """Counts the rows that do not hold exactly their k best in rank order, without selecting."""
    columns, rows = cupy.arange(x.shape[1], dtype=np.int32), cupy.arange(len(x))[:, None]
    wide = (x.view("u2").astype("u4") << 16).view("f4") if x.dtype == "bfloat16" else x
    raw = wide.view(f"i{wide.itemsize}").astype(np.int64)  # as integers, denormals survive
    magnitude = raw & (2 ** (8 * wide.itemsize - 1) - 1)
    order = cupy.where((raw < 0) == largest, magnitude, -magnitude) * 2**31 + columns
    count = cupy.minimum(end, k)[:, None]
    real = cupy.arange(k) < count
    picked = cupy.where(real, result.indices, 0).clip(0, x.shape[1] - 1)
    got = order[rows, picked]
    right = cupy.where(real, result.indices < end[:, None], result.indices == reference.FILL).all(1)
    right &= ((got[:, 1:] > got[:, :-1]) | ~real[:, 1:]).all(1)
    right &= ((order <= got[rows, count - 1]) & (columns < end[:, None])).sum(1) == count[:, 0]
    right &= ((reference.bits(result.values) == reference.bits(x)[rows, picked]) | ~real).all(1)
    return int((~right).sum())


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_soak(dtype):
    """With the other dtypes, over a million rows: each a different stretch of some hard input."""
    random = np.random.default_rng(inputs.DTYPES.index(dtype))
    source = cupy.asarray(reference.bits(inputs.every_kind(1 << 20, dtype, random))).ravel()
    total = 0
    for _ in range(2000):
        n, k = (
            int(np.exp(random.uniform(low, np.log(most))))
            for low, most in ((5, 1 << 20), (0, 4097))
        )
        rows = max(1, int(np.exp(random.uniform(0, np.log(min(2e7 / max(n, k), 20_000))))))
        starts = cupy.asarray(random.integers(0, len(source) - n, (rows, 1)))
        x = source[starts + cupy.arange(n)].view(dtype)
        end = cupy.asarray(random.integers(1, 2 * n, rows).clip(1, n))
        largest = bool(random.integers(2))
        ranked = ds.topk(x, k, sorted=True, end=end, largest=largest)
        assert wrong_rows(x, k, end, largest, ranked) == 0, (rows, n, k, largest)
        plain = ds.topk(x, k, sorted_index=True, end=end, largest=largest, return_value=False)
        assert (plain.indices == cupy.sort(ranked.indices)).all(), (rows, n, k, largest)
        total += rows
        if total > 350_000:
            break
    assert total > 350_000
    ranked.indices[0, 0] += 1
    assert wrong_rows(x, k, end, largest, ranked) == 1
