"""The general path: any k, any real dtype and axis, and the merge of candidates."""

import re

import backends
import inputs
import numpy as np
import pytest
import reference
from reference import assert_same

import deepselect_cupy as ds
from deepselect_cupy._core.checks import REALS
from deepselect_cupy._runtime import trace
from deepselect_cupy._topk import general as _general
from deepselect_cupy._topk import request as _request
from deepselect_cupy._topk.plan import MAX_LIST
from deepselect_cupy.array_api import top_k


@pytest.fixture(params=["whole rows", "shared rows", "merges in registers"])
def general(request, backend):
    """With rows of a few thousand either left to one block each, or shared among several."""
    with (
        backends.replaced(_general, _LEAST_SHARE=700 if "shared" in request.param else 1 << 30),
        backends.replaced(_request, MAX_LIST=MAX_LIST if "registers" in request.param else 0),
    ):
        yield backend


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("by_rank", [False, True])
def test_k_above_4096(general, dtype, by_rank):
    n, k = (70_001, 30_000) if general.name == "gpu" else (9_001, 8_300)
    kinds = inputs.KINDS if general.name != "emulator" else ("few values", "any bits")
    x = np.stack([inputs.row(kind, n, dtype) for kind in (*kinds, "normal", "normal")])
    x[-1, n // 2] = np.nan
    begin, end = np.full(len(x), 3), np.full(len(x), n)
    end[-2] = 4500
    options = {"begin": begin, "end": end, "output_idx_offset": -begin, "sorted": by_rank}
    general.check(inputs.placed(x, 1, 2), k, **options, abort_when_nan_found=False)
    general.check(x[-1:], 4097, sorted=by_rank, largest=False, nan_rank="last")


def test_rows_beyond_the_scratch_limit_take_turns(kernels):
    taken, memory = [], trace.memory
    with (
        backends.replaced(_general, _MOST_SCRATCH=150_000),
        backends.replaced(
            trace, memory=lambda size, *rest: taken.append(size) or memory(size, *rest)
        ),
    ):
        kernels.check(inputs.normal((3, 4200), "float16"), 4100, sorted=True)
    assert 2 * 4100 * 16 <= max(taken) <= 150_000  # room for two rows, and not for three


def every_magnitude(dtype, n):
    """Any bits, many repeats, both extremes, and values that differ only in their last byte."""
    random, size = np.random.default_rng(5), np.dtype(dtype).itemsize
    raw = random.integers(0, 256, (2, n, size), np.uint8)
    raw[0, ::3], raw[1, :, 1:] = raw[0, 7], raw[1, 0, 1:]
    raw[0, 10:14], raw[0, 20:24] = 0, 255
    raw[0, 10:12, -1], raw[0, 20:22, -1] = 128, 127
    return raw[..., 0] > 127 if dtype == "bool" else raw.view(dtype)[..., 0]


@pytest.mark.parametrize("dtype", REALS)
def test_any_dtype(general, dtype):
    x = every_magnitude(dtype, 3001)
    with np.errstate(invalid="ignore"):
        rows = (x.astype(np.float64) if "float" in dtype else x).tolist()
    for mode, sign, k in (("largest", -1, 1500), ("smallest", 1, 3001), ("smallest", 1, 2)):
        values, indices = general.call(top_k, x, k, mode=mode)
        wanted = [
            sorted(range(3001), key=lambda i, r=r: (1, 0) if r[i] != r[i] else (0, sign * r[i]))[:k]
            for r in rows
        ]
        assert indices.tolist() == wanted and values.dtype == x.dtype
        assert values.tobytes() == np.take_along_axis(x, indices, 1).tobytes()


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", ["bfloat16", "int16"])
def test_any_axis(native, axis, dtype):
    x = np.random.default_rng(0).integers(0, 9, (5, 40, 6)).astype(dtype)
    values, indices = native.call(top_k, x, 4, axis=axis)
    wanted = np.argsort(-x.astype(int), axis, kind="stable").take(range(4), axis)
    assert indices.flags.c_contiguous and values.flags.c_contiguous
    assert_same(ds.TopK(values, indices), (np.take_along_axis(x, wanted, axis), wanted))
    unsorted = native.call(top_k, x, 4, axis=axis, sorted=False).indices
    np.testing.assert_array_equal(np.sort(unsorted, axis), np.sort(wanted, axis))


def shards_of(x, k, cuts, index_type, **options):
    """Every shard's top k, side by side, in the order of `cuts`."""
    parts = [
        reference.topk(x[..., low:high], k, output_idx_offset=np.full(x.shape[:-1], low), **options)
        for low, high in cuts
    ]
    values, indices = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
    return values, indices.astype(index_type)


@pytest.mark.parametrize(("dtype", "index_type"), [("bfloat16", "int64"), ("float32", "int32")])
@pytest.mark.parametrize("by_rank", [False, True])
def test_merging_shards_gives_the_whole_rows_top(general, dtype, index_type, by_rank):
    x = inputs.every_kind(4000, dtype)[:: 4 if general.name == "emulator" else 1]
    cuts = [(2500, 4000), (0, 100), (100, 100), (100, 2500)]
    options = {"largest": by_rank, "idx_oob_fill_value": -1}
    values, indices = shards_of(x, 900, cuts, index_type, sorted=True, **options)
    got = general.call(ds.merge_topk, values, indices, 900, sorted=by_rank, **options)
    assert_same(got, reference.topk(x, 900, sorted=by_rank, **options))


@pytest.mark.parametrize("index_type", ["int32", "int64"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_ties_among_any_indices(general, dtype, index_type):
    """Negative and repeated ones, that differ in any byte. Both zeros tell the repeats apart."""
    random, bits = np.random.default_rng(0), 8 * np.dtype(index_type).itemsize
    values = inputs.placed(random.choice([-1, -0.0, 0.0, 2], (4, 3001)).astype(dtype), 1, 2)
    shifts = np.array([[0], [8], [bits - 16], [bits - 9]])
    indices = (random.integers(-200, 200, values.shape) << shifts).astype(index_type)
    for k in (5, 1200):
        best = np.lexsort((indices, -values))[:, :k]
        wanted = [np.take_along_axis(a, best, 1) for a in (values, indices.astype(np.int64))]
        assert_same(general.call(ds.merge_topk, values, indices, k, sorted=True), wanted)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_merges_just_narrow_enough_for_registers_in_any_order(kernels, dtype):
    most = 65536 // np.dtype(dtype).itemsize
    for n in (most - 384, 101, most - 384, most - 383, *range(most - 8, most + 2)):
        x = inputs.normal((2, n), dtype)
        got = kernels.call(ds.merge_topk, x, np.tile(np.arange(n), (2, 1)), 9)
        assert_same(got, reference.topk(x, 9))


def test_merge_of_more_than_4096(general):
    x = inputs.row("few values", 9000, "float16")[None]
    values, indices = shards_of(x, 4200, [(4500, 9000), (0, 4500)], "int32")
    for by_rank in (False, True):
        got = general.call(ds.merge_topk, values, indices, 4200, sorted=by_rank)
        assert_same(got, reference.topk(x, 4200, sorted=by_rank))


def test_merge_skips_fills_and_reports_nan(backend):
    nan, fill, mark = np.nan, reference.FILL, reference.NAN_MARK
    values = np.float32([[1, nan, 1, -np.inf], [9, 9, 9, 9], [1, nan, 3, 2]])
    indices = np.array([[2**40, fill, -5, 0], [fill] * 4, [4, 5, 6, 7]])
    merged = backend.call(
        ds.merge_topk, values, indices, 5, sorted=True, abort_when_nan_found=False
    )
    assert merged.indices.tolist() == [[-5, 2**40, 0, fill, fill], [fill] * 5, [mark] + [fill] * 4]
    options = {"nan_rank": "last", "output_idx_offset": np.array([5, 0, -4]), "sorted": True}
    merged = backend.call(ds.merge_topk, values, indices, 3, indices_type="int32", **options)
    assert merged.indices.tolist() == [[0, fill, 5], [fill] * 3, [2, 3, 0]]


def test_merge_of_strided_and_empty_candidates(backend):
    x = inputs.normal((2, 3, 50), "float32")
    indices = np.broadcast_to(np.arange(50), x.shape)
    assert_same(backend.call(ds.merge_topk, x, indices, 7), reference.topk(x, 7))
    nothing = backend.call(ds.merge_topk, x[..., :0], indices[..., :0], 2)
    assert (nothing.indices == reference.FILL).all()
    if backend.name != "emulator":
        got = backend.call(ds.merge_topk, x[..., ::-1], indices[..., ::-1], 7)
        assert_same(got, reference.topk(x, 7))


X = np.zeros((2, 5), np.float32)
IDS = np.zeros((2, 5), np.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: top_k(X, 6), ValueError, "k is 6; it must be from 0 to 5"),
        (lambda: top_k(X, 1, axis=2), ValueError, "axis is 2; it must be from -2 to 1"),
        (lambda: top_k(X, 1, mode="max"), ValueError, """mode is 'max'; it must be "largest" or"""),
        (lambda: top_k(X.astype(complex), 1), TypeError, "a has dtype complex128"),
        (lambda: top_k(X[0, 0, ...], 1), ValueError, "a has shape ()"),
        (lambda: ds.merge_topk(X, IDS[:, 1:], 1), ValueError, "indices has shape (2, 4)"),
        (lambda: ds.merge_topk(X, X, 1), TypeError, "indices has dtype float32"),
        (lambda: ds.merge_topk(X, None, 1), TypeError, "indices is a NoneType"),
        (lambda: ds.merge_topk(IDS, IDS, 1), TypeError, "values has dtype int32"),
        (lambda: ds.merge_topk(X, IDS, 1, end=IDS[:, 0]), TypeError, "end is no option"),
        (lambda: ds.merge_topk(X, IDS, 5, output_idx=IDS), ValueError, "overlaps indices"),
        (lambda: ds.merge_topk(X + np.nan, IDS, 1), ValueError, "NaN in row 0"),
    ],
)
def test_bad_argument(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
