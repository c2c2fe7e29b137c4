"""The one way that a call is timed, for this library, its peers and the read floor.

A GPU figure is the time that a call adds to a step: that of a CUDA graph of steps, less that of
the same graph without the calls. A step writes the scores, makes the call, and ends with an
ordinary kernel, so that no call overlaps the next. L2 is flushed before each replay.
"""

import contextlib
import functools
import importlib
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._core.sizes import divide_up
from .._runtime.cuda import require_cupy
from .._runtime.driver import StreamHandle

Call = Callable[[], object]

_ROTATION_BYTES = 512 << 20
_MOST_STEPS = 32
_REPLAYS = 9
_KERNELS = """
extern "C" __global__ void read_all(const uint4* data, long long count, unsigned* sink) {
  unsigned mixed = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const long long at = blockIdx.x * 1024ll + 256 * i + threadIdx.x;
    const uint4 v = at < count ? __ldg(data + at) : uint4{};
    mixed ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (mixed == 0x1badd00d) *sink = mixed;
}

// Writes back each row's first counts[row] vectors, or all. `keep` is all ones, so none changes.
extern "C" __global__ void write_again(uint4* data, long long width, const int* counts,
                                       unsigned keep) {
  uint4* row = data + blockIdx.y * width;
  const long long count = counts ? counts[blockIdx.y] : width;
  for (long long at = blockIdx.x * 256 + threadIdx.x; at < count; at += gridDim.x * 256) {
    const uint4 v = row[at];
    row[at] = {v.x & keep, v.y & keep, v.z & keep, v.w & keep};
  }
}

extern "C" __global__ void follow(unsigned* sink) { ++*sink; }
"""


@functools.cache
def _tools() -> tuple[Any, Any, Any]:
    cupy = require_cupy()
    cache_bytes = cupy.cuda.Device().attributes["L2CacheSize"]
    flush = cupy.arange(cache_bytes, dtype="uint32")  # four times the cache
    return cupy.RawModule(code=_KERNELS).get_function, flush, cupy.zeros(1, "uint32")


def read_all(array: Any) -> None:
    """The floor: reads a contiguous CuPy array once, and selects nothing."""
    kernel, _, sink = _tools()
    vectors = array.nbytes // 16
    kernel("read_all")((max(1, divide_up(vectors, 1024)),), (256,), (array, vectors, sink))


def writer(scores: Any, live_bytes: Any = None) -> Call:
    """Stands for the kernel that writes a contiguous CuPy array, or so many bytes of each row."""
    cupy, rows = require_cupy(), 1 if live_bytes is None else len(scores)
    counts = 0 if live_bytes is None else ((live_bytes + 15) // 16).astype("int32")
    width = scores.nbytes // rows // 16
    grid = max(1, min(divide_up(width, 256), 4096 // rows)), rows
    arguments = scores, width, counts, cupy.uint32(2**32 - 1)
    return functools.partial(_tools()[0]("write_again"), grid, (256,), arguments)


def steps_for(size: int) -> int:
    """How many steps a graph should have, if each reads so many bytes."""
    return max(2, min(_MOST_STEPS, _ROTATION_BYTES // max(1, size)))


def rotation(array: Any) -> list[Any]:
    """A cold input for each step, from a CuPy array. One far larger than L2 needs no copy."""
    if array.nbytes >= _ROTATION_BYTES:
        return [array, array]
    return [array.copy() for _ in range(steps_for(array.nbytes))]


@contextlib.contextmanager
def _cupy_graphs() -> Iterator[Callable[[Call], Call]]:
    """Yields what captures some work and gives its replay. CuPy's pool must keep what it frees."""

    def capture(work: Call) -> Call:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
        return functools.partial(graph.launch)

    with require_cupy().cuda.Stream(non_blocking=True) as stream:
        yield capture


@contextlib.contextmanager
def _torch_graphs() -> Iterator[Callable[[Call], Call]]:
    cuda = importlib.import_module("torch").cuda

    def capture(work: Call) -> Call:
        graph = cuda.CUDAGraph()
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
        return functools.partial(graph.replay)

    stream = cuda.Stream()
    same = require_cupy().cuda.Stream.from_external(StreamHandle(stream.cuda_stream))
    with cuda.stream(stream), same:
        yield capture


def step_microseconds(
    calls: Sequence[Call], write: Call | None = None, torch: bool = False
) -> float:
    """What one of `calls` adds to a step. They run on torch's current stream, or else CuPy's."""
    cuda, (kernel, flush, sink) = require_cupy().cuda, _tools()

    def steps(works: Sequence[Call | None]) -> None:
        for work in works:
            for part in filter(None, (write, work)):
                part()
            kernel("follow")((1,), (1,), (sink,))

    def replay(graph: Call) -> tuple[Any, Any]:
        start, stop = cuda.Event(), cuda.Event()
        read_all(flush)  # also keeps the GPU busy while the host enqueues the replay
        start.record()
        graph()
        stop.record()
        return start, stop

    cuda.Device().synchronize()
    with (_torch_graphs if torch else _cupy_graphs)() as capture:
        steps(calls[:1])  # compiles
        cuda.Device().synchronize()
        graphs = [capture(functools.partial(steps, each)) for each in (calls, [None] * len(calls))]
        spans = [[replay(graph) for graph in graphs] for _ in range(1 + _REPLAYS)][1:]
        cuda.Device().synchronize()
    added = (cuda.get_elapsed_time(*full) - cuda.get_elapsed_time(*bare) for full, bare in spans)
    return float(statistics.median(added)) * 1e3 / len(calls)


def clock_microseconds(
    calls: Sequence[Call], wait: Callable[[Any], object] = id, repeats: int = 3
) -> float:
    """Wall time, for what a graph cannot hold. `wait` blocks until a call's result is ready."""
    wait(calls[0]())
    spans = []
    for _ in range(repeats):
        start = time.perf_counter()
        results = [call() for call in calls]
        wait(results[-1])
        spans.append(time.perf_counter() - start)
    return statistics.median(spans) * 1e6 / len(calls)


def microseconds(calls: Sequence[Call], on_gpu: bool, write: Call | None = None) -> float:
    return step_microseconds(calls, write) if on_gpu else clock_microseconds(calls)


def peak_bytes(call: Call, on_gpu: bool) -> int:
    """The most memory that a call holds at once, from CuPy's allocator or NumPy's."""
    if on_gpu:
        cuda = require_cupy().cuda
        pool = cuda.MemoryPool()
        with cuda.using_allocator(pool.malloc):
            call()
        cuda.Device().synchronize()
        return int(pool.total_bytes())
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
