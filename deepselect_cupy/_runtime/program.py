"""Launches that are planned once for a call's layouts, and then run on any arrays that have them.

While planning, an address is a symbol: the number of one of the call's arrays in its high bits, and
an offset in its low ones. Symbols add and align as real addresses do. Array 0 is scratch memory.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from .._core.layout import Layout, Shape
from .._topk.plan import VECTOR_BYTES, Launch, Limits
from .libraries import Library

_SPAN = 1 << 52
_ADDRESS = struct.Struct("=Q")
MAP_BYTES = 128


def symbol(number: int, misalignment: int = 0) -> int:
    return (number + 1) * _SPAN + misalignment


SCRATCH = symbol(0)


def _split(address: int) -> tuple[int, int]:
    number = (address + _SPAN // 2) // _SPAN - 1
    return number, address - symbol(number)


def resolve(address: int, bases: Sequence[int]) -> int:
    number, offset = _split(address)
    return address and bases[number] + offset


def bases_of(addresses: Iterable[int]) -> list[int]:
    """For arrays whose symbols keep their misalignment."""
    return [address - address % VECTOR_BYTES for address in addresses]


class Tensor(NamedTuple):
    address: int
    layout: Layout

    def rows(self, first: int, count: int, axis: int, step: int = 1) -> "Tensor":
        shape, strides = list(self.layout.shape), list(self.layout.strides)
        address = self.address + first * strides[axis]
        shape[axis], strides[axis] = count, strides[axis] * step
        return Tensor(address, self.layout._replace(shape=tuple(shape), strides=tuple(strides)))

    def split(self, leading: Shape, axis: int = 0) -> "Tensor":
        """With one axis as two."""
        shape, strides = list(self.layout.shape), list(self.layout.strides)
        shape[axis : axis + 1] = leading
        strides.insert(axis, leading[1] * strides[axis])
        return Tensor(
            self.address, self.layout._replace(shape=tuple(shape), strides=tuple(strides))
        )

    def column(self, index: int) -> "Tensor":
        """Without its last axis."""
        shape, strides = self.layout.shape[:-1], self.layout.strides[:-1]
        address = self.address + index * self.layout.strides[-1]
        return Tensor(address, self.layout._replace(shape=shape, strides=strides))

    def numpy(self, bases: Sequence[int]) -> Any:
        return self.layout.numpy(resolve(self.address, bases))


class TensorMap(NamedTuple):
    """Bytes as TMA is told of them: innermost axis first, and read in boxes."""

    address: int
    sizes: Shape
    strides: Shape
    box: Shape


# A piece of a kernel's `Params`. An integer is a symbol, or 0 for no address.
Part = bytes | int | TensorMap
Step = tuple[Launch, Sequence[Part]]


def strided(tensor: Tensor | None) -> tuple[Part, Part]:
    """`Strided` in cuda_src/common/array.cuh."""
    sizes = (tensor.layout.item_size, *tensor.layout.strides) if tensor else ()
    return tensor.address if tensor else 0, struct.pack("=5q", *sizes, *[0] * (5 - len(sizes)))


class Device(Protocol):
    limits: Limits

    def launch(self, plan: Launch, params: bytes, stream: int) -> None: ...

    def tensor_map(self, address: int, sizes: Shape, strides: Shape, box: Shape) -> bytes: ...


class _Template:
    """A launch's parameters, and where the addresses go in them."""

    def __init__(self, launch: Launch, parts: Sequence[Part]) -> None:
        self.launch, self._fixed = launch, bytearray()
        self._addresses: list[tuple[int, int, int]] = []
        self._maps: list[tuple[int, TensorMap]] = []
        for part in parts:
            if isinstance(part, TensorMap):
                self._maps.append((len(self._fixed), part))
                part = bytes(MAP_BYTES)
            elif isinstance(part, int):
                if part:
                    self._addresses.append((len(self._fixed), *_split(part)))
                part = bytes(_ADDRESS.size)
            self._fixed += part

    def params(self, bases: Sequence[int], device: Device) -> bytes:
        params = self._fixed.copy()
        for at, number, offset in self._addresses:
            _ADDRESS.pack_into(params, at, bases[number] + offset)
        for at, (address, *shapes) in self._maps:
            params[at : at + MAP_BYTES] = device.tensor_map(resolve(address, bases), *shapes)
        return bytes(params)


class Program:
    def __init__(self, steps: Iterable[Step], scratch_bytes: int = 0, ordinal: int = 0) -> None:
        self._templates = [_Template(*step) for step in steps]
        self._scratch_bytes, self._ordinal = scratch_bytes, ordinal

    def run(self, bases: Sequence[int], library: Library, device: Device, stream: int) -> None:
        """`bases` are those of the arrays from number 1 on."""
        if not self._scratch_bytes:
            return self._launch((0, *bases), device, stream)
        with library.scratch(self._scratch_bytes, self._ordinal, stream) as scratch:
            self._launch((scratch, *bases), device, stream)

    def _launch(self, bases: Sequence[int], device: Device, stream: int) -> None:
        for template in self._templates:
            device.launch(template.launch, template.params(bases, device), stream)
