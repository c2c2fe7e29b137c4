"""The one way that a call is timed, for this library, its peers and the read floor.

A GPU figure is the median, over replays of a CUDA graph of back-to-back calls, of the time a call.
Every call reads its own copy of the input, and L2 is flushed before each replay.
"""

import functools
import importlib
import statistics
import time
import tracemalloc
from collections.abc import Callable, Sequence
from typing import Any

from .._runtime.driver import StreamHandle, require_cupy

Call = Callable[[], object]

_ROTATION_BYTES = 512 << 20
_MOST_CALLS = 32
_READ_ALL = """
extern "C" __global__ void read_all(const uint4* data, long long count, unsigned* sink) {
  unsigned mixed = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const long long at = blockIdx.x * 1024ll + 256 * i + threadIdx.x;
    const uint4 v = at < count ? __ldg(data + at) : uint4{};
    mixed ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (mixed == 0x1badd00d) *sink = mixed;
}"""


@functools.cache
def _tools() -> tuple[Any, Any, Any]:
    cupy = require_cupy()
    cache_bytes = cupy.cuda.Device().attributes["L2CacheSize"]
    flush = cupy.arange(cache_bytes, dtype="uint32")  # four times the cache
    return cupy.RawKernel(_READ_ALL, "read_all"), flush, cupy.empty(1, "uint32")


def read_all(array: Any) -> None:
    """The floor: reads a contiguous CuPy array once, and selects nothing."""
    kernel, _, sink = _tools()
    vectors = array.nbytes // 16
    kernel((max(1, -(-vectors // 1024)),), (256,), (array, vectors, sink))


def rotation(array: Any) -> list[Any]:
    """The inputs for one graph's calls, from a CuPy array. One far larger than L2 needs no copy."""
    if array.nbytes >= _ROTATION_BYTES:
        return [array, array]
    count = max(2, min(_MOST_CALLS, _ROTATION_BYTES // array.nbytes))
    return [array.copy() for _ in range(count)]


def graph_microseconds(calls: Sequence[Call], replays: int = 7) -> float:
    """Times calls that run on CuPy's current stream. What they allocate must stay in its pool."""
    cuda = require_cupy().cuda
    _tools()
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        calls[0]()
        stream.begin_capture()
        try:
            for call in calls:
                call()
        finally:
            graph = stream.end_capture()
        return _replay_microseconds(graph.launch, replays) / len(calls)


def torch_graph_microseconds(calls: Sequence[Call], replays: int = 7) -> float:
    """Times calls that run on torch's current stream."""
    cuda = importlib.import_module("torch").cuda
    _tools()
    cuda.synchronize()
    stream, graph = cuda.Stream(), cuda.CUDAGraph()
    with (
        cuda.stream(stream),
        require_cupy().cuda.Stream.from_external(StreamHandle(stream.cuda_stream)),
    ):
        calls[0]()
        stream.synchronize()
        graph.capture_begin()
        try:
            _outputs = [call() for call in calls]
        finally:
            graph.capture_end()
        return _replay_microseconds(graph.replay, replays) / len(calls)


def _replay_microseconds(replay: Call, replays: int) -> float:
    """Times a graph's replay on CuPy's current stream."""
    cuda = require_cupy().cuda
    _, flush, _ = _tools()
    spans = [(cuda.Event(), cuda.Event()) for _ in range(replays)]
    replay()
    for start, stop in spans:
        read_all(flush)  # also keeps the GPU busy while the host enqueues the replay
        start.record()
        replay()
        stop.record()
    spans[-1][1].synchronize()
    return statistics.median(float(cuda.get_elapsed_time(*span)) for span in spans) * 1e3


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


def microseconds(calls: Sequence[Call], on_gpu: bool) -> float:
    return graph_microseconds(calls) if on_gpu else clock_microseconds(calls)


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
