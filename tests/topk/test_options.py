"""Shapes, layouts and output options, on every backend."""

import backends
import emulator
import inputs
import numpy as np
import pytest
import reference
from conftest import NEEDS_COMPILER
from reference import FILL

import deepselect_cupy as ds


def test_a_worked_example(backend):
    x = np.array([[1, 3, -0.0, 3, 0.0], [5, -np.inf, 7, 2, 2]], np.float32)
    values, indices = backend.topk(x, 4, sorted=True, end=np.array([5, 2]))
    assert indices.tolist() == [[1, 3, 0, 2], [0, 1, FILL, FILL]]
    assert values.tolist() == [[3, 3, 1, 0], [5, -np.inf, -np.inf, -np.inf]]
    assert np.signbit(values[0, 3]) and indices.dtype == np.int64


@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((50,), 4),
        ((2, 3, 50), 4),
        ((0, 50), 4),
        ((2, 0, 5), 4),
        ((6, 50), 0),
        ((6, 0), 4),
        ((3, 1), 1),
        ((2, 7), 5000),
    ],
)
def test_shapes(backend, shape, k):
    x = inputs.normal(shape, "float32")
    backend.check(x, k, sorted=True)
    result = backend.topk(x, k)
    assert result.values.shape == result.indices.shape == (*shape[:-1], k)


LAYOUTS = {
    "inner slice": lambda x: x[:, 1:4],
    "every axis sliced": lambda x: x[::2, 1::2, :2, 3:90],
    "leading axes swapped": lambda x: x.transpose(2, 0, 1, 3),
    "rows reversed": lambda x: x[::-1, 0, 0],
    "rows broadcast": lambda x: np.ndarray((5, 101), x.dtype, x, 0, (0, x.itemsize)),
    "columns strided": lambda x: x[..., ::2],
    "columns reversed": lambda x: x[0, ..., ::-1],
    "transposed": lambda x: x[0, 0].T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_number_their_rows_in_c_order(backend, layout):
    x = LAYOUTS[layout](inputs.normal((4, 5, 3, 101), "bfloat16"))
    rows = x[..., 0].size
    table = np.arange(rows * 7, dtype=np.int32).reshape(rows, 7)
    ends = np.arange(rows, dtype=np.int32) * 7 % 120
    backend.check(x, 3, end=ends, page_table=table, page_size=16)
    backend.check(x, 3, end=ends.reshape(x.shape[:-1]))


@NEEDS_COMPILER
@pytest.mark.parametrize(("shape", "k"), [((3, 2, 4, 64), 2), ((2, 3, 2, 700), 40)])
def test_any_leading_strides_take_one_launch(shape, k):
    backend = backends.Emulator(device := emulator.Device(backends.H100))
    backend.check(inputs.normal(shape, "float32").transpose(2, 1, 0, 3)[:, ::-1], k)
    assert device.seed == 1


def test_many_permuted_axes_in_every_array(backend):
    x = inputs.normal((2,) * 7 + (30,), "float32").transpose(*range(6, -1, -1), 7)
    end = (np.arange(128) % 31).reshape((2,) * 7).T
    indices = np.empty((2,) * 7 + (3,), np.int64).swapaxes(0, 5)
    backend.topk(x, 3, end=end, output_idx=indices)
    np.testing.assert_array_equal(indices, reference.topk(x, 3, end=end)[1])


@pytest.mark.parametrize("indices_type", ["int32", "int64"])
def test_an_index_that_does_not_fit_is_the_fill(backend, indices_type):
    x = np.tile(np.arange(10, dtype=np.float32), (5, 1))
    offsets = np.array([5, -20, 2**31 - 9, -(2**31) - 8, 2**63 - 9])
    options = {"sorted": True, "output_idx_offset": offsets, "indices_type": indices_type}
    got = backend.topk(x, 3, idx_oob_fill_value=-1, **options).indices.tolist()
    assert got[:2] == [[14, 13, 12], [-11, -12, -13]]
    if indices_type == "int32":
        assert got[2:] == [[-1, 2**31 - 1, 2**31 - 2], [1 - 2**31, -(2**31), -1], [-1, -1, -1]]
    else:
        assert got[2] == [2**31, 2**31 - 1, 2**31 - 2] and got[4] == [-1, 2**63 - 1, 2**63 - 2]


@pytest.mark.parametrize("page_size", [1, 48, 64])
@pytest.mark.parametrize("indices_type", ["int32", "int64"])
def test_page_table(backend, page_size, indices_type):
    x = inputs.normal((6, 3000), "bfloat16")
    table = np.random.default_rng(0).integers(-1, 2**26, (4, 2500 // page_size), np.int32)
    options = {"page_size": page_size, "indices_type": indices_type, "idx_oob_fill_value": -7}
    backend.check(x, 200, page_table=table, **options)
    backend.check(x, 200, page_table=np.asfortranarray(table), **options)
    backend.check(x, 200, page_table=table[:, :0], **options)
    rows, offsets = np.array([3, 0, -1, 4, 2**32, 1]), np.array([0, -900, 0, 0, 0, 900], np.int32)
    backend.check(x, 200, page_table=table, page_rows=rows, output_idx_offset=offsets, **options)


@pytest.mark.parametrize(("n", "k"), [(200, 8), (3000, 512), (40_000, 2048), (9000, 4100)])
def test_unsorted_results_come_in_column_order_in_any_batch(backend, n, k):
    x = inputs.normal((140, n), "float32")
    alone = backend.topk(x[:1], k).indices[0]
    assert (np.diff(alone) > 0).all()
    for rows in (9, 140) if n < 5000 or backend.name != "emulator" else (9,):
        for options in ({}, {"end": np.int32([n] + [k // 2] * (rows - 1))}):
            np.testing.assert_array_equal(backend.topk(x[:rows], k, **options).indices[0], alone)


def test_without_values(backend):
    x = inputs.normal((3, 500), "float16")
    backend.check(x, 9, return_value=False, sorted=True)
    assert backend.topk(x, 9, return_value=False).values is None


def test_fills_that_compare_equal_stay_distinct(backend):
    x = np.ones((1, 1), np.float32)
    for fill in (0.0, -0.0, 0, np.nan, 1e30):
        backend.check(x, 2, value_oob_fill_value=fill)


def test_positional_order_is_deepselects():
    x, out = np.array([[4, 1, 9, 6]], np.float32), np.zeros((1, 4), np.int32)
    begin, end, offset = np.array([[1], [4], [10]])
    result = ds.topk(
        x, 4, False, begin, end, np.int32, True, None, out, offset, -1, 0.5, True, True
    )
    assert result.indices is out
    assert (result.values.tolist(), out.tolist()) == ([[1, 9, 6, 0.5]], [[11, 12, 13, -1]])
    assert all(stride % 16 == 0 for stride in ds.get_stride_requirement())


@pytest.mark.parametrize(("n", "k"), [(300, 9), (20_000, 40), (9000, 4100)])
def test_lengths_and_relative_indices(backend, n, k):
    x = inputs.normal((6, n), "float32")
    begin, lengths = (
        np.array([0, 7, -5, n - 3, n + 9, 50]),
        np.int32([n, 100, 20, 2**31 - 1, 4, -1]),
    )
    start, offset = begin.clip(0, n), np.arange(6) * 1000
    window = {"begin": start, "end": start + lengths}
    got = backend.topk(x, k, begin=begin, lengths=lengths)
    reference.assert_same(got, reference.topk(x, k, **window))
    got = backend.topk(x, k, begin=begin, lengths=lengths, relative=True, output_idx_offset=offset)
    reference.assert_same(got, reference.topk(x, k, **window, output_idx_offset=offset - start))
    got = backend.topk(x, k, **window, relative=True, block_size=4)
    reference.assert_same(got, reference.topk(x, k, **window, block_size=4))


def test_lengths_take_the_place_of_end():
    with pytest.raises(ValueError, match="end and lengths were both given"):
        ds.topk(np.zeros((1, 5), np.float32), 1, end=np.ones(1, int), lengths=np.ones(1, int))
