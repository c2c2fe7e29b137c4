"""The general path's sampled threshold, which must change nothing but how much is read."""

import backends
import emulator
import inputs
import numpy as np
import pytest
import reference
from conftest import NEEDS_COMPILER
from reference import assert_same

import deepselect_cupy as ds
from deepselect_cupy._topk import general as _general
from deepselect_cupy._topk import general_filter as _filter
from deepselect_cupy._topk import request as _request
from deepselect_cupy.array_api import top_k

N = 41_003


@pytest.fixture(params=["as planned", "overflowing"])
def filtered(request, kernels):
    """Every top k takes the general path, and its filter if the rows are long enough."""
    choose = _filter.choose

    def overflowing(rows, columns, k):
        return (how := choose(rows, columns, k)) and how._replace(capacity=(k + 31) // 32 * 32)

    own = {"choose": overflowing} if request.param == "overflowing" else {}
    with (
        backends.replaced(_filter, _LEAST_ELEMENTS=0, **own),
        backends.replaced(_general, _LEAST_SHARE=700),
        backends.replaced(_request, MAX_K=0),
    ):
        yield kernels


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_any_data(filtered, dtype):
    x = inputs.every_kind(N, dtype)[:: 3 if filtered.name == "emulator" else 1]
    filtered.check(x, 300, sorted=True, abort_when_nan_found=False)
    filtered.check(inputs.placed(x, 1, 2), 4500, largest=False, nan_rank="last")


def test_windows_and_nan(filtered):
    x = inputs.normal((5, N), "float16")
    x[0, 77], x[1, 5000:] = np.nan, np.nan
    begin, end = np.array([0, 3, 9000, 40_000, 7]), np.array([N, N - 1, 30_001, N, 7])
    for nan_rank in (None, "first", "last"):
        options = {"nan_rank": nan_rank, "abort_when_nan_found": False}
        filtered.check(x, 100, begin=begin, end=end, output_idx_offset=-begin, **options)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float64"])
def test_any_dtype(filtered, dtype):
    x = np.random.default_rng(0).integers(0, [[2], [250], [1 << 40]], (3, N)).astype(dtype)
    wanted = np.argsort(-x.astype(float), kind="stable")[:, :200]
    assert_same(filtered.call(top_k, x, 200), (np.take_along_axis(x, wanted, 1), wanted))


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_candidates_rank_by_their_indices_and_fills_do_not_count(filtered, index_type):
    x = np.stack([inputs.row(kind, N, "bfloat16") for kind in ("normal", "few values", "normal")])
    indices = np.tile(np.arange(N, dtype=index_type)[::-1], (3, 1))
    indices[2, x[2] > 2] = reference.FILL
    got = filtered.call(ds.merge_topk, x, indices, 500, sorted=True)
    assert_same(got, ds.merge_topk(x, indices, 500, sorted=True))


@NEEDS_COMPILER
@pytest.mark.parametrize("kind", ["normal", "ascending", "all equal"])
def test_a_row_is_read_once(kind):
    x, device = inputs.row(kind, 4 * N, "float32").astype(float), emulator.Device(backends.H100)
    with backends.replaced(_filter, _LEAST_ELEMENTS=0):
        backends.Emulator(device).call(top_k, x, 50)
    assert 1 < device.bytes_read / x.nbytes < 1.3


def test_one_huge_row_gets_the_whole_gpu(kernels, monkeypatch, capsys):
    x = inputs.normal((1, 9_000_001 if kernels.name == "gpu" else N), "float32")
    monkeypatch.setenv("DEEPSELECT_PRINT_PLAN", "1")
    with backends.replaced(_general, _LEAST_SPREAD_BYTES=x.nbytes // 32):
        assert_same(kernels.call(top_k, x, 100), reference.topk(x, 100, sorted=True))
    assert "general_filter" in capsys.readouterr().err
