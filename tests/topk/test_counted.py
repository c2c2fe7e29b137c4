"""The select that takes its histogram from the scorer."""

import counted
import inputs
import numpy as np
import pytest
import reference

N, K = 9000, 300
pytestmark = pytest.mark.parametrize("shape", counted.SHAPES)


@pytest.mark.parametrize(
    "options",
    [{"abort_when_nan_found": False}, {"largest": False, "sorted": True, "nan_rank": "last"}],
)
def test_every_kind_of_row(kernels, shape, options):
    x = inputs.every_kind(N, "float32")
    x[0, 5] = np.nan
    counted.check(kernels, shape, np.concatenate([x, x[:1] * 0 + x[1:2] / 2**16]), K, **options)


@pytest.mark.parametrize("k", [1, K, 4096])
@pytest.mark.parametrize("by_rank", [False, True])
def test_every_length_of_run_and_edge(kernels, shape, k, by_rank):
    """A thread has one vector, two, or words of them. The last rows are too long for a block."""
    lengths = 0, 1, k - 1, k, k + 1, 1023, 1025, 2046, 2051, 4101, 8190, 11_999, 21_001, 40_000
    end = np.array(lengths, np.int32)
    x = inputs.normal((len(end), 40_000), "float32")
    x[np.arange(len(end)), end - 1] = 9
    inputs.blank_outside(x, end * 0, end)
    counted.check(kernels, shape, x, k, end=end, sorted=by_rank)


def test_both_sides_of_each_number_of_finalists(kernels, shape):
    """Up to 256 are ranked at once. With more, the row starts afresh. They span their bin."""
    random, rows = np.random.default_rng(0), []
    for count in (2, 33, 256, 257, 1537):
        for winners in {1, min(count, K) // 2 + 1, min(count, K)}:
            for sign, spread in (1, 1), (1, 1 << 17), (-1, 1 << 17):
                steps = np.r_[0, spread - 1, random.integers(0, spread, count - 2)]
                first = reference.bits(np.float32(3))
                finalists = inputs.from_bits(first + steps, "float32") * np.float32(sign)
                outside = np.sort(
                    inputs.from_bits([first - 1, first + (1 << 17)], "float32") * sign
                )
                others = outside.repeat([N - count - K + winners, K - winners])
                rows.append(random.permutation(np.concatenate([finalists, others])))
    counted.check(kernels, shape, np.stack(rows), K)


def test_the_ends_of_the_range_of_float16(kernels, shape):
    edges = np.float32([2.0**-20, 2.0**-14, 2.0**16 * 127 / 128, 2.0**16])
    steps = np.random.default_rng(0).permutation(2000) - 1000 << 10
    x = inputs.from_bits(reference.bits(edges)[:, None] + steps, "float32")
    for k in (950, 1000, 1001, 1050):
        counted.check(kernels, shape, np.concatenate([x, -x]), k)


def test_only_a_complete_histogram_is_trusted(kernels, shape):
    """Each counts the row's worst score as its best, which misleads a select that trusts it."""
    x = inputs.normal((4, N), "float32")
    miscounted = np.where(x == x.min(1, keepdims=True), np.float32(9), x)
    counts = counted.histograms(miscounted, [N, N, N, N - 1])
    counts[1, : counted.BINS // 2] = counts[2, : counted.BINS // 4] = 0
    got = counted.topk(kernels, shape, x, K, counts, return_value=False).indices
    assert (got == reference.topk(x, K)[1]).all(1).tolist() == [False, True, True, True]


def test_a_count_that_overflows(kernels, shape):
    x = np.ones((2, 66_000), "float32") * np.float32([[1], [65 / 64]])
    x[:, ::500] = inputs.normal((2, 132), "float32")
    counted.check(kernels, shape, x, K)


def test_slots_of_a_page_table(kernels, shape):
    x, end = inputs.normal((4, N), "float32"), np.int32([N, K - 1, 1100, 5000])
    table = np.random.default_rng(0).integers(0, 10**6, (4, N // 64 + 1), np.int32)
    raw = np.empty((4, K), np.int32)
    options = {"end": end, "indices_type": "int32", "idx_oob_fill_value": -1, "nan_rank": "last"}
    paged = options | {"page_table": table, "page_size": 64}
    got = counted.topk(kernels, shape, x, K, output_raw_idx=raw, **paged)
    reference.assert_same(got, reference.topk(x, K, **paged))
    np.testing.assert_array_equal(raw, reference.topk(x, K, **options)[1])
