"""Hard inputs, on every path."""

import inputs
import numpy as np
import pytest
import reference
from backends import PATH_COLUMNS, PATHS
from inputs import DTYPES

from benchmarks import adversary
from deepselect_cupy._topk import plan as _plan

N = PATH_COLUMNS
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


@every_dtype
@pytest.mark.parametrize("by_rank", [False, True])
def test_every_kind_of_row(path, dtype, by_rank):
    x = inputs.every_kind(N, dtype)
    path.check(x, 301, sorted=by_rank, sorted_index=not by_rank)
    path.check(x, 64, sorted=by_rank, largest=False, indices_type="int32")


@every_dtype
@pytest.mark.parametrize("k", [1, 4096])
def test_least_and_most_k(path, dtype, k):
    path.check(inputs.every_kind(N, dtype, seed=k)[::2], k, sorted=True)


@every_dtype
def test_windows_of_padded_batches(path, dtype):
    windows = [
        (0, N),
        (0, 0),
        (0, -4),
        (-5, 9),
        (0, 1),
        (3, 5),
        (7, 2),
        (1, 100),
        (9, 109),
        (1, 102),
    ]
    windows += [(N - 1, N + 99), (N + 7, N + 9), (N // 3, N - 2), (-(2**31), 2**31 - 1), (8, 16)]
    begin, end = np.array(windows, np.int32).T
    x = inputs.normal((len(windows), N), dtype)
    inputs.blank_outside(x, begin, end)
    path.check(x, 100, begin=begin, end=end, idx_oob_fill_value=-1, value_oob_fill_value=-0.0)
    path.check(x, 100, begin=begin.astype(np.int64), end=end, sorted=True, largest=False)


def test_int64_windows_are_clamped_not_truncated(path):
    begin, end = np.array([[-(2**40), 2**32 + 5], [2**32, 2**33], [0, 5 - 2**32]]).T
    path.check(inputs.normal((3, N), "float32"), 9, begin=begin, end=end)


@every_dtype
@pytest.mark.parametrize(("skip", "pad"), [(1, 0), (3, 2), (0, 5), (7, 1)])
def test_unaligned_rows_that_end_with_their_memory(path, dtype, skip, pad):
    x = inputs.normal((4, N + 1), dtype)
    x[:2, [0, -1]] = 9  # the edges win
    path.check(inputs.placed(x, skip, pad), 33, indices_type="int32")


def test_odd_k_into_tight_buffers(path):
    x = inputs.normal((3, N), "bfloat16")
    values, indices = np.zeros((3, 7), x.dtype), np.zeros((3, 7), np.int32)
    path.topk(x, 7, output_val=values, output_idx=indices)
    np.testing.assert_array_equal((values, indices), reference.topk(x, 7))


@every_dtype
@pytest.mark.parametrize(
    "mode",
    [{"abort_when_nan_found": False}, {"nan_rank": "first"}, {"nan_rank": "last"}],
    ids=["mark", "first", "last"],
)
def test_nan_of_either_sign_anywhere(path, dtype, mode):
    x = inputs.normal((8, N + 3), dtype)
    ones = 2 ** (8 * x.itemsize) - 1
    signalling = reference.bits(np.array(np.inf, dtype)) + 1
    raw = reference.bits(x)
    raw[0, -1], raw[1, -1], raw[2, 0], raw[3, N // 2] = (
        ones,
        ones // 2,
        signalling,
        signalling | ones // 2 + 1,
    )
    x[4, 5:] = np.nan
    x[5, ::3], x[5, 1::3] = np.nan, -np.inf
    x[6, ::50] = np.inf
    for largest in (True, False):
        path.check(x, 50, largest=largest, sorted=True, **mode)


def test_nan_ranked_last_beats_what_precedes_the_window(path):
    x = np.full((1, N), np.nan, "bfloat16")
    path.check(x, 50, begin=np.array([3]), sorted=True, nan_rank="last")


@every_dtype
@pytest.mark.parametrize("how", [name for name in PATHS if name.startswith("streamed")])
@pytest.mark.parametrize("too", ["high", "low"])
@pytest.mark.parametrize("kind", ["normal", "ascending"])
def test_misleading_sample(kernels, dtype, how, too, kind):
    problem = _plan.SelectProblem(dtype, 1, 4 * N, 300)
    plan = _plan.build(problem, PATHS[how](problem))
    x = inputs.row(kind, problem.columns, dtype)[None]
    device = getattr(kernels, "device", None)
    read_before = device and device.bytes_read
    with kernels.planned(how):
        kernels.check(adversary.mislead(x, plan, too), problem.k)
    if device and kind == "normal":  # a threshold that is too high costs a second read
        reads = (device.bytes_read - read_before) / x.nbytes
        assert 2 < reads < 4 if too == "high" else 1 < reads < 3


@pytest.mark.parametrize("gpu", ["sm_80", "sm_86", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    ("dtype", "n", "k"),
    [
        ("bfloat16", 1000, 512),
        ("bfloat16", 16385, 1024),
        ("float32", 129280, 4096),
        ("bfloat16", 600_001, 4096),
        ("float32", 300_000, 32),
    ],
)
def test_each_gpus_own_plans(kernels, gpu, dtype, n, k):
    x = np.stack([inputs.row(kind, n, dtype) for kind in ("normal", "few values", "ascending")])
    with kernels.planned(gpu):
        kernels.check(x, k, sorted=True)
