"""The one-round select, on rows built for each way in which it settles the k-th's bin."""

import backends
import inputs
import numpy as np
import pytest
import reference

from deepselect_cupy._topk import plan as _plan

N, K = 9000, 300
BINNED = [how for how in backends.PATHS if how.startswith("binned")]
every_binning = pytest.mark.parametrize("how", BINNED)


def with_finalists(count, winners, dtype, spread, random):
    """A row in which `count` scores lie in the k-th's bin, and `winners` of those win. They take
    `spread` neighbouring values, from 2^-16 on, which is the start of a bin of any width."""
    row = np.full(N, -1, dtype)
    places = random.permutation(N)
    # A float32 row is centred on its best sample, which is then zero.
    row[(2 * np.arange(32) + 1) * N // 64] = 0
    places = places[row[places] != 0]
    first = reference.bits(np.array(2.0**-16, dtype))
    row[places[:count]] = inputs.from_bits(first + random.integers(0, spread, count), dtype)
    row[places[count : count + K - winners]] = 5
    return row


@every_binning
@pytest.mark.parametrize(
    ("dtype", "spread"), [("float32", 1 << 16), ("float16", 7), ("bfloat16", 4)]
)
def test_both_sides_of_each_number_of_finalists(kernels, how, dtype, spread):
    """Up to 128 are ranked, and up to three eighths of the number of bins are listed."""
    bits = backends.PATHS[how](_plan.SelectProblem(dtype, 1, N, K)).binning.bits
    listed, random = (1 << bits) // 8 * 3, np.random.default_rng(0)
    rows = [
        with_finalists(count, winners, dtype, each, random)
        for count in (1, 8, 33, 128, 129, listed, listed + 1, 8500)
        for winners in {1, min(count, K) // 2 + 1, min(count, K)}
        for each in (1, spread)
    ]
    with kernels.planned(how):
        kernels.check(np.stack(rows), K)
        kernels.check(-np.stack(rows[::5]), K, largest=False, sorted=True)


@every_binning
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_scores_beyond_the_range_of_float16(kernels, how, dtype):
    scales = 1e-42, 1e-30, 1e-7, 3e-5, 3e4, 1e5, 1e30, 7e37
    x = inputs.normal((len(scales), N), "float64") * np.array(scales)[:, None]
    x = np.concatenate([x, -abs(x), np.maximum(x - 3 * abs(x).mean(1, keepdims=True), 0)])
    with kernels.planned(how):
        kernels.check(x.astype(dtype), K)


@every_binning
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("nan_rank", ["first", "last"])
def test_any_centre_gives_the_same_winners(kernels, how, largest, nan_rank):
    """The centre is the best of 32 scores. Subtracting a large one makes all others look equal."""
    centres = 0, -0.0, 1e-40, 1, 1e8, 2.0**99, 2.0**100, 3e38, np.inf, np.nan
    x = inputs.normal((2 * len(centres), N), "float32")
    x[:, (2 * np.arange(32) + 1) * N // 64] = np.float32([*centres, *np.negative(centres)])[:, None]
    x[:, 1:9] = [3.4e38, -3.4e38, np.inf, -np.inf] * 2
    x[::3, 10:2000:3] = np.float32(-3.4e38) + inputs.normal(664, "float32") ** 2 * np.float32(1e36)
    with kernels.planned(how):
        kernels.check(x, K, largest=largest, nan_rank=nan_rank)


@pytest.mark.parametrize("how", ["binned", "registers", "streamed", "ragged", "ragged-cluster"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_int32_indices_alone_with_offsets_at_their_limits(kernels, how, dtype):
    """Those are written as vectors, unless one might not fit."""
    offset = np.array([0, 7, -N, -(2**31), -(2**31) - 900, 2**31 - N, 2**31 - N + 1, 2**32, 5])
    x, end = inputs.normal((len(offset), N), dtype), np.int32([N] * 8 + [K - 1])
    x[:, [0, -1]] = 9
    options = {"return_value": False, "indices_type": "int32", "nan_rank": "last", "end": end}
    for more in ({}, {"output_idx_offset": offset}, {"begin": end // 7, "output_idx_offset": -end}):
        out = np.full((len(x), K + 8), -7, np.int32)
        with kernels.planned(how):
            kernels.topk(x, K, output_idx=out[:, 4:-4], **options, **more)
        np.testing.assert_array_equal(out[:, 4:-4], reference.topk(x, K, **options, **more)[1])
        assert (out[:, :4] == -7).all() and (out[:, -4:] == -7).all()
