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
    run = run_python(program, CUPY_CACHE_DIR=str(tmp_path), DEEPSELECT_KERNELS="")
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


def test_the_legacy_stream_by_either_number():
    x = to_torch(np.float32([[1, 3, 2]]), True)
    assert [ds.topk(x, 1, stream=handle).indices.item() for handle in (0, 1)] == [1, 1]


def test_jax_donates_what_a_queued_kernel_still_reads():
    x, delay = inputs.normal((64, 20_000), "float32"), zeros()
    cache = to_jax(x, True) + 0
    step = pytest.importorskip("jax").jit(lambda a: -a, donate_argnums=0)
    ds.topk(cache, 8, sorted=True)
    cache = step(step(cache))
    with cupy.cuda.Stream(non_blocking=True):
        write_late(delay, 1)
        result = ds.topk(cache, 8, sorted=True)
    step(cache).block_until_ready()
    assert_right(result, x, 8)


def test_a_thread_calls_after_the_main_one_returns():
    run = run_python("""
import threading, cupy, deepselect_cupy as ds
x = cupy.arange(5000, dtype="float32")
class Foreign:
    __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__
def late():
    threading.main_thread().join()
    print(ds.topk(Foreign(), 1).indices.tolist())
threading.Thread(target=late).start()
""")
    assert run.stdout.strip() == "[4999]", run.stderr


@pytest.mark.parametrize("multiprocessors", [8, 64])
def test_a_green_context_sets_the_limits_and_the_order(multiprocessors):
    pytest.importorskip("torch.cuda.green_contexts")
    run = run_python(f"""
import torch, deepselect_cupy as ds
from torch.cuda.green_contexts import GreenContext
x, y = torch.randn(1, 1 << 20, device="cuda"), torch.zeros(200, 3000, device="cuda")
wanted, part = x.topk(512).values, GreenContext.create(num_sms={multiprocessors}, device_id=0)
end = torch.tensor([1 << 20], device="cuda")
ds.topk(y, 1), torch.cuda._sleep(9), y[:, 7].fill_(0), torch.cuda.synchronize()
with torch.cuda.stream(part.Stream()):
    print(*(torch.equal(ds.topk(x, 512, sorted=True, end=e).values, wanted) for e in (None, end)))
part.set_context()
torch.cuda._sleep(200_000_000), y[:, 7].fill_(1)
print(ds.topk(y, 1).indices[0].item())
""")
    assert run.stdout.split() == ["True", "True", "7"], run.stderr


@pytest.mark.parametrize("capturing", ["cupy", "torch"])
@pytest.mark.parametrize("main", ["cupy", "torch"])
def test_either_librarys_graph_keeps_its_scratch_memory(capturing, main):
    """The input is transposed, so it is copied, and `end` is of the other library."""
    torch, stream = pytest.importorskip("torch"), cupy.cuda.Stream(non_blocking=True)
    host = inputs.normal((9000, 6), "float32")
    own, other = (lambda a: a), torch.from_dlpack
    own, other = (own, other) if main == "cupy" else (other, own)
    x, end = own(cupy.asarray(host)).T, other(cupy.full(6, 8000))
    result = ds.topk(x, 5, sorted=True, end=end)
    options = {"output_val": result.values, "output_idx": result.indices, "stream": stream}
    theirs = torch.cuda.ExternalStream(stream.ptr)
    torch.cuda.synchronize()
    if capturing == "torch":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=theirs):
            ds.topk(x, 5, sorted=True, end=end, **options)
        replay = graph.replay
    else:
        stream.begin_capture()
        ds.topk(x, 5, sorted=True, end=end, **options)
        replay = stream.end_capture().launch
    with stream, torch.cuda.stream(theirs):
        bystanders = [cupy.ones(host.size, "float32"), torch.ones(host.size, device="cuda")]
        result.indices[:] = 0
        replay()
        assert all((each == 1).all() for each in bystanders)
        assert_right(result, host.T, 5, end=np.full(6, 8000))


def test_growing_calls_reserve_twice_the_workspace_at_most():
    torch = pytest.importorskip("torch")
    queries, corpus = (torch.ones(rows, 8, device="cuda") for rows in (64, 100_000))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for count in range(40_000, 100_001, 2000):
        ds.knn(queries, corpus[:count], 5000, workspace_bytes=40 << 20)
    assert torch.cuda.memory_reserved() - before <= (2 * 40 + 24) << 20  # and a block for results
