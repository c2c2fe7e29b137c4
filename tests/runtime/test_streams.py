"""Ordering, graphs and threads, on a GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import inputs
import numpy as np
import pytest
from producers import Modern, assert_right, to_jax, to_torch

import deepselect_cupy as ds

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

_LATE_WRITE = cupy.RawKernel(
    """extern "C" __global__ void late_write(unsigned* word, unsigned value) {
      const long long start = clock64();
      while (clock64() - start < 200000000) {}
      *word = value;
    }""",
    "late_write",
)


def write_late(array, value):
    """Sets the first element after about 0.1 s, on CuPy's current stream."""
    _LATE_WRITE((1,), (1,), (array, np.array(value, array.dtype).view(np.uint32)[()]))


def zeros():
    x = cupy.zeros((1, 5000), np.float32)
    ds.topk(x, 1)  # compiles, which would otherwise hide a missing wait
    write_late(x[:, 1:], 0)
    cupy.cuda.Device().synchronize()
    return x


def run_python(program, **environment):
    return subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | environment,
    )


@pytest.mark.parametrize("given", ["current", "stream", "handle"])
@pytest.mark.parametrize("kind", ["cupy", "torch", "unknown"])
def test_runs_behind_a_side_streams_work_without_waiting_for_it(kind, given):
    x, side = zeros(), cupy.cuda.Stream(non_blocking=True)
    torch = pytest.importorskip("torch") if kind == "torch" else None
    array = torch.from_dlpack(x) if torch else Modern(x) if kind == "unknown" else x
    with side:
        write_late(x[:, 77:], 1)
    if given == "current":
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)) if torch else side:
            result = ds.topk(array, 1)
    else:
        result = ds.topk(array, 1, stream=side if given == "stream" else side.ptr)
    assert not side.done
    side.synchronize()
    assert result.indices.tolist() == [[77]]


def test_a_producer_on_another_stream_is_waited_for():
    x, end = zeros(), cupy.zeros(1, np.int32)
    tensor = to_torch(np.arange(5000, dtype=np.float32)[None], True)
    ours = cupy.cuda.Stream(non_blocking=True)
    with cupy.cuda.Stream(non_blocking=True):
        write_late(x[:, 77:], 1)
        first = ds.topk(Modern(x), 1, stream=ours)
        write_late(end, 9)
        second = ds.topk(tensor, 1, end=end, stream=ours)
    ours.synchronize()
    assert (first.indices.tolist(), second.indices.tolist()) == ([[77]], [[8]])


def test_jax_temporaries_outlive_the_kernel_and_jax_waits_for_it():
    x = inputs.normal((64, 20_000), "float32")
    base, delay = to_jax(x, True), zeros()
    ds.topk(base * 2, 8, sorted=True).indices + 0, base * 0
    with cupy.cuda.Stream(non_blocking=True):
        write_late(delay, 1)
        result = ds.topk(base * 2, 8, sorted=True)
    for _ in range(8):  # would reuse the temporary's memory
        (base * 0).block_until_ready()
    assert_right(ds.TopK(result.values, result.indices + 0), 2 * x, 8)


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize(("rows", "n"), [(5, 9000), (5, 131072), (5, 700_000), (140, 60_000)])
def test_graph_captured_with_short_lengths_replays_long_ones(library, rows, n):
    host = inputs.normal((rows, n), "bfloat16")
    x, end = cupy.zeros((rows, n), np.uint16).view(host.dtype), cupy.full(rows, 3, np.int32)
    if library == "torch":
        torch = pytest.importorskip("torch")
        tensors, graph = [torch.from_dlpack(a) for a in (x, end)], torch.cuda.CUDAGraph()
        ds.topk(tensors[0], 64, sorted=True, end=tensors[1])
        with torch.cuda.graph(graph):
            result = ds.topk(tensors[0], 64, sorted=True, end=tensors[1])
        replay = graph.replay
    else:
        result = ds.topk(x, 64, sorted=True, end=end)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            ds.topk(
                x, 64, sorted=True, end=end, output_val=result.values, output_idx=result.indices
            )
            replay = stream.end_capture().launch
    x.set(host)
    for lengths in (np.full(rows, n), np.linspace(0, n, rows)):
        end.set(lengths.astype(np.int32))
        replay()
        assert_right(result, host, 64, end=lengths)


@pytest.mark.parametrize("n", [3000, 131072, 700_000])
def test_thousands_of_calls_each_feeding_the_next(n):
    """Launches overlap, so each must see the window that the one before has just written."""
    x = cupy.tile(cupy.arange(n, dtype=np.float32), (3, 1))
    ends = cupy.zeros((2501, 3), np.int32)
    ends[0] = n
    with cupy.cuda.Stream(non_blocking=True) as stream:
        ds.topk(x, 1)
        cupy.cuda.Device().synchronize()
        write_late(cupy.empty(1, np.int32), 0)  # lets the launches queue up
        for i in range(2500):
            ds.topk(x, 1, end=ends[i], output_idx=ends[i + 1, :, None], return_value=False)
        stream.synchronize()
    assert (ends.get() == n - np.arange(2501)[:, None]).all()


def test_threads_on_their_own_streams():
    def work(seed):
        x = inputs.normal((1 + seed * 5, (2000, 50_000, 300_000)[seed % 3]), "bfloat16", seed)
        with cupy.cuda.Stream(non_blocking=True):
            array = cupy.asarray(x)
            results = [ds.topk(array, 100, sorted=True) for _ in range(200)]
            assert all((r.indices == results[0].indices).all() for r in results)
            assert_right(results[0], x, 100)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_import_makes_no_context_and_threads_race_on_the_first_compile(tmp_path):
    program = """
import threading, numpy, deepselect_cupy as ds
from concurrent.futures import ThreadPoolExecutor
from cuda.bindings import driver
driver.cuInit(0)
assert driver.cuDevicePrimaryCtxGetState(0)[2] == 0
import cupy
x, start = cupy.asarray(numpy.arange(50_000, dtype="float32")), threading.Barrier(8)
def work(_):
    start.wait()
    return ds.topk(x, 2).indices.tolist()
print(*ThreadPoolExecutor(8).map(work, range(8)))
"""
    run = run_python(program, CUPY_CACHE_DIR=str(tmp_path))
    assert run.stdout.split() == ["[49998,", "49999]"] * 8, run.stderr
    assert list(tmp_path.glob("*.cubin"))


def test_nan_aborts_with_its_row():
    run = run_python("""
import cupy, deepselect_cupy as ds
x = cupy.zeros((4, 131072), "float32")
x[3, -1] = cupy.nan
print("returned", ds.topk(x, 8).indices.tolist())
""")
    assert run.returncode and "returned" not in run.stdout
    assert "NaN in row 3 of input. Pass abort_when_nan_found=False" in run.stdout
