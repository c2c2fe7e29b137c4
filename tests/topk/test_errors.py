"""Bad calls fail before anything is written, and name the cause."""

import subprocess
import sys
import tracemalloc

import inputs
import numpy as np
import pytest

import deepselect_cupy as ds

X = inputs.normal((6, 50), "float32")
ROWS, TABLE = np.zeros(6, np.int32), np.zeros((6, 4), np.int32)
SHARED = np.zeros((6, 4), np.int32)
READ_ONLY = np.broadcast_to(np.zeros((6, 4), np.int64), (6, 4))

BAD = [
    ({"input": [1.0]}, TypeError, "input is a list"),
    ({"input": X.astype(np.float64)}, TypeError, "input has dtype float64"),
    ({"input": X.astype(">f4")}, TypeError, "input has dtype >f4"),
    ({"input": X[0, 0, ...]}, ValueError, r"input has shape \(\)"),
    ({"input": np.broadcast_to(X[0, 0], 2**31)}, ValueError, r"n < 2\*\*31"),
    ({"topk": -1}, ValueError, "topk is -1"),
    ({"topk": 4.0}, TypeError, "topk is a float"),
    ({"topk": True}, TypeError, "topk is a bool"),
    ({"topk": [4]}, TypeError, "topk is a list"),
    ({"sorted": ROWS}, TypeError, "sorted is a ndarray"),
    ({"largest": "no"}, TypeError, "largest is a str"),
    ({"sorted": True, "sorted_index": True}, ValueError, "sorted and sorted_index"),
    ({"begin": 3}, TypeError, "begin is a int"),
    ({"end": ROWS[:5]}, ValueError, r"end has shape \(5,\).*\(6,\)"),
    ({"end": ROWS.astype(np.uint32)}, TypeError, "end has dtype uint32"),
    ({"output_idx_offset": TABLE}, ValueError, "output_idx_offset has shape"),
    ({"indices_type": np.float32}, TypeError, "indices_type is float32"),
    ({"indices_type": "long int"}, TypeError, "indices_type is long int"),
    ({"indices_type": "int64", "output_idx": SHARED}, TypeError, "output_idx has dtype int32"),
    ({"hint": ROWS}, ValueError, "hint"),
    ({"output_idx": np.zeros((6, 3), np.int64)}, ValueError, "output_idx has shape"),
    ({"output_idx": np.zeros((4, 6), np.int64).T}, ValueError, "output_idx.*contiguous"),
    ({"output_idx": READ_ONLY}, ValueError, "output_idx is read-only"),
    (
        {"output_idx": np.ndarray((6, 4), "i4", SHARED, 0, (8, 4))},
        ValueError,
        "rows must not overlap",
    ),
    (
        {"output_idx": SHARED, "output_val": SHARED.view("f4")},
        ValueError,
        "output_idx overlaps output_val",
    ),
    ({"output_idx": SHARED, "end": SHARED[:, 3]}, ValueError, "output_idx overlaps end"),
    ({"output_val": X[:, 46:]}, ValueError, "output_val overlaps input"),
    ({"output_val": np.zeros((6, 4), "f2")}, TypeError, "output_val has dtype float16"),
    ({"output_val": np.zeros((6, 4), "f4"), "return_value": False}, ValueError, "return_value"),
    ({"idx_oob_fill_value": 2**31, "indices_type": "int32"}, ValueError, "idx_oob_fill_value"),
    ({"value_oob_fill_value": "0"}, TypeError, "value_oob_fill_value is a str"),
    ({"nan_rank": "middle"}, ValueError, "nan_rank is 'middle'"),
    ({"page_table": TABLE}, TypeError, "page_size"),
    ({"page_table": TABLE, "page_size": 0}, ValueError, "page_size is 0"),
    ({"page_table": ROWS, "page_size": 8}, ValueError, "page_table has shape"),
    ({"page_table": TABLE.astype(np.int64), "page_size": 8}, TypeError, "page_table has dtype"),
    ({"page_size": 8}, ValueError, "page_size needs a page_table"),
    ({"page_rows": ROWS}, ValueError, "page_rows needs a page_table"),
    ({"stream": 0}, ValueError, "stream.*host"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_argument(arguments, error, message):
    ds.topk(X, 1), ds.topk(X, 4)  # a good call that is remembered must not let a bad one through
    with pytest.raises(error, match=message):
        ds.topk(**{"input": X, "topk": 4} | arguments)


def test_an_output_may_interleave_with_the_input():
    both = np.array([[1, 5, 3, 0], [9, 2, 4, 0]], np.float32)
    ds.topk(both[:, :3], 1, output_val=both[:, 3:])
    assert both[:, 3].tolist() == [5, 9]


def test_nan_on_the_host_names_its_row_and_writes_nothing():
    x, out = np.zeros((4, 300_000), np.float32), np.full((4, 2), -5)
    x[3, -1] = np.nan
    with pytest.raises(ValueError, match=r"row 3.*abort_when_nan_found"):
        ds.topk(x, 2, output_idx=out)
    assert (out == -5).all()


@pytest.mark.parametrize("shape", [(1, 20_000_000), (20_000, 1000)])
def test_the_host_works_in_bounded_memory(shape):
    x = inputs.normal(shape, "float32")
    tracemalloc.start()
    ds.topk(x, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_without_cupy_the_host_works_and_a_gpu_array_names_the_extra():
    program = """
import sys
sys.modules["cupy"] = None
import numpy, deepselect_cupy as ds
assert not {"torch", "jax"} & set(sys.modules)
print(ds.topk(numpy.float32([1, 3, 2]), 1).indices)
class OnGpu:
    def __dlpack__(self, **options): raise AssertionError
    def __dlpack_device__(self): return 2, 0
ds.topk(OnGpu(), 1)
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert run.stdout == "[1]\n"
    assert "ImportError" in run.stderr and "[cu13]" in run.stderr
