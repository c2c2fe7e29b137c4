"""A driver that records launches and runs none, for arrays that have an address but no memory.

The planners see it as any GPU, an H100 included, and its arrays may be of any size.
"""

import contextlib
import struct
from typing import NamedTuple
from unittest import mock

import numpy as np

from deepselect_cupy._catalog import KERNELS
from deepselect_cupy._core.layout import Layout, Tensor
from deepselect_cupy._runtime import driver, libraries, params
from deepselect_cupy._runtime.launch import Launch
from deepselect_cupy._runtime.libraries.base import Library

_KERNELS = frozenset(KERNELS)
_APART = 1 << 44  # bytes from one allocation to the next
_FIRST_OWN = 64  # the number of a call's first own allocation
_MAP = struct.Struct("=Q3Q2Q3Q?")


class Array:
    def __init__(self, address, layout):
        self.address, self.layout, self.shape = address, layout, layout.shape

    def __dlpack__(self):
        raise AssertionError("it has no memory")


def array(number, shape, dtype, skip=0):
    """It is contiguous, and starts `skip` elements into the allocation of that number."""
    layout = Layout.contiguous(tuple(shape), dtype, 0)
    return Array((1 + number) * _APART + skip * layout.item_size, layout)


class TensorMap(NamedTuple):
    address: int
    sizes: tuple
    strides: tuple
    box: tuple


class Record(NamedTuple):
    launch: Launch
    params: bytes

    @property
    def name(self):
        return self.launch.kernel.source.split("/")[1].removesuffix(".cu")

    @property
    def fields(self):
        """The parameters, as the kernel's struct declares them."""
        return _unpacked(params.of(self.launch.kernel.source), self.params)


def _unpacked(kind, data):
    if kind is params.declared("TensorMap"):
        words = _MAP.unpack_from(data)
        return TensorMap(words[0], words[1:4], words[4:6], words[6:9])
    if hasattr(kind, "fields"):
        return {name: _unpacked(own, data[at:]) for name, (at, own) in kind.fields.items()}
    if hasattr(kind, "item"):
        return [_unpacked(kind.item, data[at:]) for at in range(0, kind.size, kind.item.size)]
    return struct.unpack_from("=" + kind.code, data)[0]


class Recorder(Library):
    """It is both the GPU and the arrays' library."""

    has_streams = True

    def __init__(self, limits):
        self.limits, self.records, self.allocations, self._spans = limits, [], [], []

    def call(self, function, *arguments, **options):
        """Gives the launches. Each call's own allocations get the same addresses."""
        self.records, self.allocations = [], []
        given = (a for a in (*arguments, *options.values()) if isinstance(a, Array))
        self._spans = [Tensor(a.address, a.layout).span() for a in given]
        function(*arguments, **options)
        return self.records

    @contextlib.contextmanager
    def installed(self):
        with (
            mock.patch.dict(libraries._by_type, {Array: self}),
            mock.patch.object(driver, "place", lambda *_: (self, None)),
        ):
            yield self

    def current_stream(self, device):
        return 0

    def view(self, array, stream):
        return array.address, array.layout, array

    def allocator(self, dtype, device):
        def allocate(shape, _):
            made = array(_FIRST_OWN + len(self.allocations), shape, dtype)
            self.allocations.append(made.layout)
            self._spans.append(Tensor(made.address, made.layout).span())
            return made.address, made

        return allocate

    def is_capturing(self, stream):
        return False

    def compile(self, kernels):
        assert set(kernels) <= _KERNELS

    def launch(self, launch, packed, stream):
        """Refuses what CUDA would."""
        assert launch.kernel in _KERNELS and len(packed) == params.of(launch.kernel.source).size
        assert 0 < launch.blocks < 2**31 and 0 < launch.threads <= 1024, launch
        assert launch.shared_bytes <= self.limits.shared_bytes, launch
        assert launch.cluster <= self.limits.max_cluster and launch.blocks % launch.cluster == 0
        self.records.append(Record(launch, packed))

    def tensor_map(self, address, sizes, strides, box, ahead):
        """Refuses what cuTensorMapEncodeTiled would, and a map that leaves its allocation."""
        assert address % 16 == 0 and all(0 < size <= 2**32 for size in sizes), (address, sizes)
        assert all(stride % 16 == 0 and 0 < stride < 2**40 for stride in strides), strides
        assert box[0] == 128 and all(0 < size <= 256 for size in box), box
        stop = address + sizes[0] + int(np.dot(np.subtract(sizes[1:], 1), strides))
        assert any(start <= address and stop <= end for start, end in self._spans)
        return _MAP.pack(address, *sizes, *strides, *box, ahead).ljust(driver.MAP_BYTES, b"\0")
