"""Checks of single arguments. Each error names the argument, what it was and what is needed."""

import functools
import math
import numbers
from typing import Any

import numpy as np

from .layout import HOST, Layout, Shape, Tensor, contiguous_strides
from .symbols import apply

FLOATS = ("bfloat16", "float16", "float32")
INTEGERS = ("int32", "int64")
REALS = (
    *FLOATS,
    "float64",
    *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
    "bool",
)
_MAX_BLOCK = 128


def _either(names: tuple[str, ...]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is a {value.__class__.__name__}; it must be an integer")
    number = value if isinstance(value, int) else apply(int, value)
    if not least <= number <= most:
        raise ValueError(f"{name} is {value}; it must be from {least} to {most}")
    return number


def block_size(name: str, value: Any) -> int:
    size = int(integer(name, value, 1, _MAX_BLOCK))
    if size.bit_count() != 1:
        raise ValueError(f"{name} is {size}; it must be a power of two, up to {_MAX_BLOCK}")
    return size


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.integer | np.bool_):
        raise TypeError(f"{name} is a {value.__class__.__name__}; it must be True or False")
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    if not (isinstance(value, str | None) and value in choices):
        shown = _either(tuple(f'"{each}"' if each else "None" for each in choices))
        raise ValueError(f"{name} is {value!r}; it must be {shown}")
    return value


def axis_with(k: Any, axis: Any, shape: Shape, names: tuple[str, str]) -> int:
    """An axis of at least k elements, counted from 0. `names` are the array's and the axis's."""
    if not shape:
        raise ValueError(f"{names[0]} has shape (); it must have an axis to select along")
    found = int(integer(names[1], axis, -len(shape), len(shape) - 1) % len(shape))
    integer("k", k, 0, shape[found])
    return found


def index_type(dtype: Any) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in INTEGERS and isinstance(dtype, type):
        name = str(np.dtype(dtype))
    if name not in INTEGERS:
        raise TypeError(f"indices_type is {name}; it must be {_either(INTEGERS)}")
    return name


def float_bits(name: str, value: Any, dtype: str) -> int:
    """The bits of the number `value`, rounded to `dtype`."""
    if not isinstance(value, numbers.Real | np.dtype("bfloat16").type):
        raise TypeError(f"{name} is a {value.__class__.__name__}; it must be a number")
    number = value if isinstance(value, float) else apply(float, value)
    return apply(_rounded, number, not number and apply(repr, number), dtype)


@functools.lru_cache(maxsize=256)
def _rounded(value: float, _zero: Any, dtype: str) -> int:
    """-0.0 equals 0.0, so a zero's text has to tell them apart in the cache."""
    with np.errstate(over="ignore"):
        rounded = np.array(value).astype(dtype)
    return int(rounded.view(f"u{rounded.itemsize}"))


def stream_handle(stream: Any) -> int:
    """The legacy default stream is 0, though CUDA also calls it 1."""
    if hasattr(stream, "__cuda_stream__"):
        stream = int(stream.__cuda_stream__()[1])
    elif hasattr(stream, "cuda_stream"):  # torch's, before it had the protocol
        stream = int(stream.cuda_stream)
    if type(stream) is int and stream >= 0:
        return 0 if stream == 1 else stream
    raise TypeError(f"stream is {stream!r}; it must be a CuPy or torch stream, or a CUDA handle")


def array(name: str, layout: Layout, dtypes: tuple[str, ...]) -> Layout:
    if layout.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {layout.dtype}; it must be {_either(dtypes)}")
    if layout.device != HOST and any(stride % layout.item_size for stride in layout.strides):
        raise ValueError(f"{name} has byte strides {layout.strides}; they must be whole elements")
    return layout


def shaped(name: str, tensor: Tensor, dtypes: tuple[str, ...], *shape: int | str) -> Tensor:
    """A size given as a name may be any."""
    found = array(name, tensor.layout, dtypes).shape
    if len(found) != len(shape) or any(
        a != b for a, b in zip(found, shape, strict=True) if isinstance(b, int)
    ):
        raise ValueError(f"{name} has shape {found}; it must be [{', '.join(map(str, shape))}]")
    return tensor


def rows(name: str, layout: Layout, dtypes: tuple[str, ...]) -> None:
    if not array(name, layout, dtypes).shape or layout.shape[-1] >= 2**31:
        raise ValueError(f"{name} has shape {layout.shape}; it must be [..., n] with n < 2**31")


def per_row(
    name: str, tensor: Tensor, leading: Shape, dtypes: tuple[str, ...] = INTEGERS
) -> Tensor:
    """Shaped like the input's leading axes, or flat."""
    shape = array(name, tensor.layout, dtypes).shape
    if len(shape) == len(leading) and shape == leading:
        return tensor
    if shape == (math.prod(leading),):
        return tensor.viewed(leading, contiguous_strides(leading, tensor.strides[0]))
    raise ValueError(f"{name} has shape {shape}; it must have one entry a row, {leading}")


def output(name: str, layout: Layout, dtypes: tuple[str, ...], shape: Shape) -> Layout:
    if not array(name, layout, dtypes).writable:
        raise ValueError(
            f"{name} is read-only, as every JAX array is, or was exported as a copy; "
            "it must be writable"
        )
    if layout.shape != shape:
        raise ValueError(f"{name} has shape {layout.shape}; it must be {shape}")
    if not layout.has_contiguous_rows():
        raise ValueError(
            f"{name} has byte strides {layout.strides}; its last axis must be contiguous"
        )
    if layout.overlaps_itself():
        raise ValueError(f"{name} has byte strides {layout.strides}; its rows must not overlap")
    return layout
