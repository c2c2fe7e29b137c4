"""A GPU, or a partition of one: its limits, its launches and the order of its streams.

Contexts are compared as integers, since CuPy gives them so.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

from . import compiler
from .cuda import checked, cupy, driver, require_cupy
from .holder import Holder
from .launch import Launch, Limits
from .sources import Kernel, copy_kernel

_MOST_PARAMS_BYTES = 4096
MAP_BYTES = 128
_QUIET_SECONDS = 2  # that a call may compile for before it says so
_LARGEST_CLUSTER = 16
_LAST_DEFAULT_STREAM = 2  # these handles mean a stream of whichever context is current
_PARTITION_CLUSTER = 8  # CUDA splits a GPU in groups that can run it, unless told not to


class StreamHandle(NamedTuple):
    """A raw stream, in the protocol through which CuPy adopts one."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _Thread(threading.local):
    """Room for one launch's parameters, which the driver copies before the launch call returns."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_MOST_PARAMS_BYTES)
        self._list = ctypes.c_void_p(ctypes.addressof(buffer))
        self.room: tuple[Any, int, Any] = buffer, ctypes.addressof(self._list), None


_thread = _Thread()


@contextlib.contextmanager
def rehearsal() -> Iterator[set[tuple["Gpu", Kernel]]]:
    """Notes the kernels that this thread would launch, and launches none."""
    noted: set[tuple[Gpu, Kernel]] = set()
    before = _thread.room
    _thread.room = *before[:2], noted
    try:
        yield noted
    finally:
        _thread.room = before


def config(launch: Launch, stream: int, limits: Limits) -> Any:
    names, attributes = driver.CUlaunchAttributeID, []
    if launch.cluster > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
        attributes.append(cluster)
    if limits.capability >= 90 and launch.overlaps:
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


@contextlib.contextmanager
def _pushed(context: int) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _set(function: Any, **attributes: int) -> None:
    for name, value in attributes.items():
        attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name.upper()}")
        checked(driver.cuFuncSetAttribute(function, attribute, value))


@contextlib.contextmanager
def allocating() -> Iterator[None]:
    """Lets this thread allocate during a capture whose mode forbids it, as torch's default does."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)


class Gpu:
    """Whatever takes a stream must be called in the scope that `place` gives."""

    def __init__(self, name: str, limits: Limits, primary: int, whole: "Gpu | None" = None) -> None:
        self.name, self.limits, self.primary = name, limits, primary
        self._functions: dict[Kernel, tuple[Any, Any]] = whole._functions if whole else {}
        self._holder: Holder = whole._holder if whole else Holder(primary)
        self._prepared: Any = functools.lru_cache(maxsize=4096)(self._prepare)
        self.tensor_map = functools.lru_cache(maxsize=4096)(self._encode_map)

    def function(self, kernel: Kernel) -> Any:
        """Compiles on first use. Racing threads may each compile; all then share one result."""
        if kernel not in self._functions:
            with _pushed(self.primary):
                compiled = compiler.function(kernel, self.limits.capability)
                # CuPy's own launch cannot set clusters or PDL, hence its private handle.
                function = driver.CUfunction(compiled.ptr)
                _set(function, max_dynamic_shared_size_bytes=self.limits.shared_bytes)
                if self.limits.capability >= 90:
                    _set(function, non_portable_cluster_size_allowed=1)
                if kernel.constants().get("shares_multiprocessor"):
                    _set(function, preferred_shared_memory_carveout=100)
            self._functions.setdefault(kernel, (function, compiled))
        return self._functions[kernel][0]

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """Compiles the new ones side by side. It leaves any error for `function` to raise."""
        missing = set(kernels) - self._functions.keys()
        if not missing or _thread.room[2] is not None:
            return
        # Python refuses new threads while it shuts down.
        with contextlib.suppress(RuntimeError), futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [pool.submit(self.function, kernel) for kernel in missing]
            if late := futures.wait(jobs, _QUIET_SECONDS).not_done:
                print(
                    f"deepselect_cupy: compiling {len(late)} of this call's kernels; "
                    "`deepselect warmup` can do that ahead of time",
                    file=sys.stderr,
                )

    def _prepare(self, launch: Launch, stream: int) -> tuple[Any, Any]:
        self.compile([launch.kernel])
        return config(launch, stream, self.limits), self.function(launch.kernel)

    def launch(self, launch: Launch, params: bytes, stream: int) -> None:
        buffer, address, noted = _thread.room
        if noted is not None:
            noted.add((self, launch.kernel))
            return
        config, function = self._prepared(launch, stream)
        buffer.raw = params
        if (result := driver.cuLaunchKernelEx(config, function, address, 0))[0]:
            checked(result)

    def _encode_map(
        self,
        address: int,
        sizes: tuple[int, ...],
        strides: tuple[int, ...],
        box: tuple[int, ...],
        ahead: bool,
    ) -> bytes:
        """Bytes as TMA is told of them: innermost axis first, and read in swizzled boxes.

        If it reads `ahead`, L2 fetches 256 bytes at a time.
        """
        promotion = driver.CUtensorMapL2promotion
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
                promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                if ahead
                else promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        return ctypes.string_at(made.getPtr(), MAP_BYTES)

    def is_capturing(self, stream: int) -> bool:
        return bool(stream and checked(driver.cuStreamIsCapturing(stream)))

    def capture_id(self, stream: int) -> int:
        return int(checked(driver.cuStreamGetCaptureInfo(stream)[:3]))

    @contextlib.contextmanager
    def graph_memory(self, size: int, stream: int) -> Iterator[int]:
        """Memory that belongs to the graph being captured, for the work enqueued in the block."""
        address = checked(driver.cuMemAllocAsync(size, stream))
        try:
            yield int(address)
        finally:
            checked(driver.cuMemFreeAsync(address, stream))

    def _recorded(self, stream: int) -> Any:
        flags = driver.CUevent_flags
        event = checked(
            driver.cuEventCreate(flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC)
        )
        checked(driver.cuEventRecord(event, stream))
        return event

    def order(self, earlier: int, later: int) -> None:
        """Has one stream wait for the work now on another."""
        event = self._recorded(earlier)
        checked(driver.cuStreamWaitEvent(later, event, 0))
        driver.cuEventDestroy(event)

    def hold(self, memory: object, stream: int) -> None:
        """Keeps `memory` alive until the work now on `stream` is done, without waiting for it."""
        self._holder.hold(memory, self._recorded(stream))


def _largest_cluster(device: Gpu) -> int:
    """A power of two, for blocks that fill a multiprocessor. Any kernel serves to ask with."""
    function = device.function(kernel := copy_kernel(element_bytes=4))
    launch = Launch(kernel, _LARGEST_CLUSTER, 32, device.limits.shared_bytes, overlaps=False)
    with _pushed(device.primary):
        most = driver.cuOccupancyMaxPotentialClusterSize(function, config(launch, 0, device.limits))
    return min(_LARGEST_CLUSTER, 1 << max(1, int(checked(most))).bit_length() - 1)


@functools.cache
def gpu(ordinal: int) -> Gpu:
    properties = require_cupy().cuda.runtime.getDeviceProperties(ordinal)
    name, major = properties["name"].decode(), properties["major"]
    if major < 8:
        raise ValueError(f"input is on GPU {ordinal}, a {name}; it must be sm_80 or later")
    sizes = properties["multiProcessorCount"], properties["sharedMemPerBlockOptin"]
    limits = Limits(10 * major + properties["minor"], *sizes, 1)
    made = Gpu(name, limits, int(checked(driver.cuDevicePrimaryCtxRetain(ordinal))))
    if major >= 9:
        made.limits = limits._replace(max_cluster=_largest_cluster(made))
    return made


def current_gpu() -> Gpu:
    return gpu(require_cupy().cuda.runtime.getDevice())


@functools.cache
def _partition(whole: Gpu, multiprocessors: int, group: int) -> Gpu:
    limits = whole.limits._replace(
        multiprocessors=multiprocessors,
        max_cluster=min(whole.limits.max_cluster, group, multiprocessors, _PARTITION_CLUSTER),
    )
    return Gpu(whole.name, limits, whole.primary, whole)


def device_of(stream: int) -> int:
    with _pushed(int(checked(driver.cuStreamGetCtx(stream)))):
        return int(checked(driver.cuCtxGetDevice()))


def place(ordinal: int, stream: int) -> tuple[Gpu, Any]:
    """What runs a stream's work, and a scope to launch in unless the current context will do."""
    whole, current = gpu(ordinal), cupy.cuda.driver.ctxGetCurrent()  # quicker than the bindings'
    is_default = stream <= _LAST_DEFAULT_STREAM
    context = current if is_default else int(checked(driver.cuStreamGetCtx(stream)))
    if context == whole.primary:
        return whole, None if current == context else _pushed(context)
    if not context or (device := device_of(stream)) != ordinal:
        if is_default:
            return whole, _pushed(whole.primary)
        raise ValueError(f"stream is on GPU {device}; it must be on the arrays' own, {ordinal}")
    if not int(green := checked(driver.cuStreamGetGreenCtx(stream))):
        raise ValueError(
            "stream belongs to a context from cuCtxCreate; it must be the GPU's primary context, "
            "which CuPy, torch and JAX use, or a green context"
        )
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    resource = checked(driver.cuGreenCtxGetDevResource(green, kind))
    group = getattr(resource.sm, "smCoscheduledAlignment", 0) or _PARTITION_CLUSTER  # from CUDA 13
    # A green context may be current in one thread only, so the primary one stands in for it.
    scope = None if current in (context, whole.primary) else _pushed(whole.primary)
    return _partition(whole, resource.sm.smCount, group), scope
