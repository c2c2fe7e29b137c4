"""A GPU, or a partition of one: its limits, its launches and the order of its streams."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from . import compiler
from .cuda import checked, driver, require_cupy
from .launch import Launch, Limits
from .sources import Kernel

_MOST_PARAMS_BYTES = 4096
MAP_BYTES = 128


class StreamHandle(NamedTuple):
    """A raw stream, in the protocol through which CuPy adopts one."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _Argument(threading.local):
    """Room for one launch's parameters. The driver copies them before the launch call returns."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_MOST_PARAMS_BYTES)
        self._list = ctypes.c_void_p(ctypes.addressof(buffer))
        self.room = buffer, ctypes.addressof(self._list)


_argument = _Argument()


def config(launch: Launch, stream: int, limits: Limits) -> Any:
    names, attributes = driver.CUlaunchAttributeID, []
    if launch.cluster > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
        attributes.append(cluster)
    if limits.capability >= 90:
        pdl = driver.CUlaunchAttribute()
        pdl.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        attributes.append(pdl)
    made = driver.CUlaunchConfig()
    made.gridDimX, made.gridDimY, made.gridDimZ = launch.blocks, 1, 1
    made.blockDimX, made.blockDimY, made.blockDimZ = launch.threads, 1, 1
    made.sharedMemBytes, made.hStream = launch.shared_bytes, driver.CUstream(stream)
    made.attrs, made.numAttrs = attributes, len(attributes)
    return made


class Gpu:
    def __init__(self, ordinal: int) -> None:
        properties = require_cupy().cuda.runtime.getDeviceProperties(ordinal)
        self.name = properties["name"].decode()
        major, multiprocessors = properties["major"], properties["multiProcessorCount"]
        if major < 8:
            raise ValueError(f"input is on GPU {ordinal}, a {self.name}; it must be sm_80 or later")
        # Clusters of 16 need 16 multiprocessors in one group, which only the full-size parts have.
        max_cluster = 1 if major < 9 else 16 if major in (9, 10) and multiprocessors >= 128 else 8
        capability = 10 * major + properties["minor"]
        self.limits = Limits(
            capability, multiprocessors, properties["sharedMemPerBlockOptin"], max_cluster
        )
        self._context = checked(driver.cuDevicePrimaryCtxRetain(ordinal))
        self._functions: dict[Kernel, tuple[Any, Any]] = {}
        self._prepared: Any = functools.lru_cache(maxsize=4096)(self._prepare)
        self.tensor_map = functools.lru_cache(maxsize=4096)(self._encode_map)
        self._holder = ThreadPoolExecutor(1, "deepselect_cupy", self._start_holder)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def function(self, kernel: Kernel) -> Any:
        """Compiles on first use. Racing threads may each compile; all then share one result."""
        if kernel not in self._functions:
            with self._current():
                compiled = compiler.function(kernel)
                # CuPy's own launch cannot set clusters or PDL, hence its private handle.
                function = driver.CUfunction(compiled.kernel.ptr)
                attribute = driver.CUfunction_attribute
                most_shared = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked(driver.cuFuncSetAttribute(function, most_shared, self.limits.shared_bytes))
                if kernel.constants().get("clustered"):
                    above_8 = attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                    checked(driver.cuFuncSetAttribute(function, above_8, 1))
            self._functions.setdefault(kernel, (function, compiled))
        return self._functions[kernel][0]

    def _prepare(self, launch: Launch, stream: int) -> tuple[Any, Any]:
        return config(launch, stream, self.limits), self.function(launch.kernel)

    def launch(self, launch: Launch, params: bytes, stream: int) -> None:
        if driver.cuCtxGetCurrent()[1] != self._context:
            with self._current():
                return self.launch(launch, params, stream)
        config, function = self._prepared(launch, stream)
        buffer, address = _argument.room
        buffer.raw = params
        if (result := driver.cuLaunchKernelEx(config, function, address, 0))[0]:
            checked(result)

    def _encode_map(
        self, address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
    ) -> bytes:
        """Bytes as TMA is told of them: innermost axis first, and read in swizzled boxes."""
        with self._current():
            made = checked(
                driver.cuTensorMapEncodeTiled(
                    driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
                    len(sizes),
                    address,
                    [driver.cuuint64_t(size) for size in sizes],
                    [driver.cuuint64_t(stride) for stride in strides],
                    [driver.cuuint32_t(size) for size in box],
                    [driver.cuuint32_t(1) for _ in box],
                    driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                    driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                    driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                    driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                )
            )
        return ctypes.string_at(made.getPtr(), MAP_BYTES)

    def is_capturing(self, stream: int) -> bool:
        with self._current():
            return bool(checked(driver.cuStreamIsCapturing(stream)))

    @contextlib.contextmanager
    def graph_memory(self, size: int, stream: int) -> Iterator[int]:
        """Memory that belongs to the graph being captured, for the work enqueued in the block."""
        with self._current():
            address = checked(driver.cuMemAllocAsync(size, stream))
            try:
                yield int(address)
            finally:
                checked(driver.cuMemFreeAsync(address, stream))

    def hold(self, memory: object, stream: int) -> None:
        """Keeps `memory` alive until the work now on `stream` is done, without waiting for it."""
        if self.is_capturing(stream):
            return  # a graph's arrays must outlive it in any case
        with self._current():
            flags = driver.CUevent_flags
            done = checked(
                driver.cuEventCreate(flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC)
            )
            checked(driver.cuEventRecord(done, stream))
        self._holder.submit(self._release, done, memory)

    def _start_holder(self) -> None:
        driver.cuCtxSetCurrent(self._context)
        # Otherwise this thread's waits would break a graph capture in any other.
        driver.cuThreadExchangeStreamCaptureMode(
            driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )

    @staticmethod
    def _release(done: Any, memory: object) -> None:
        driver.cuEventSynchronize(done)
        driver.cuEventDestroy(done)


gpu = functools.cache(Gpu)


def current_gpu() -> Gpu:
    return gpu(require_cupy().cuda.runtime.getDevice())
