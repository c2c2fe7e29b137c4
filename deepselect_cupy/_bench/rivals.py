"""Times other libraries' top-k on the same scores, where they are installed."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._topk.api import topk
from . import timing

# Elements. CuPy and JAX may sort whole rows, in several times their size of scratch memory.
_MOST_TO_SORT = 1 << 27
_CLOCKED_CALLS = 8


class Times(NamedTuple):
    """Microseconds."""

    theirs: float
    ours: float | None = None  # by the wall clock, beside a GPU rival that no graph can hold


def _argpartition(x: Any, k: int, by_rank: bool) -> Times | None:
    """Indices only and never sorted, so less work than the others do. bfloat16 is widened first."""
    if x.size > _MOST_TO_SORT:
        return None
    ours = functools.partial(topk, x, k, by_rank, return_value=by_rank)
    if x.dtype.name == "bfloat16":
        x = (x.view("uint16").astype("uint32") << 16).view("float32")
    theirs = functools.partial(x.argpartition, x.shape[1] - k, axis=1)
    if isinstance(x, np.ndarray):
        return Times(timing.clock_microseconds([theirs]))
    spans = (
        timing.clock_microseconds([call], lambda _: x.device.synchronize())
        for call in (theirs, ours)
    )
    return Times(*spans)


def _in_torch(
    function: Callable[..., object], arrays: tuple[Any, ...], steps: int, write: timing.Call | None
) -> Times | None:
    """Times a function of tensors on NumPy's or CuPy's arrays."""
    torch = importlib.import_module("torch")
    on_host = isinstance(arrays[0], np.ndarray)
    if not on_host and not torch.cuda.is_available():
        return None

    def tensor(x: Any) -> Any:
        return torch.from_dlpack(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))

    call = functools.partial(function, *map(tensor, arrays))
    try:
        if on_host:
            return Times(timing.clock_microseconds([call]))
        return Times(timing.step_microseconds([call] * steps, write, torch=True))
    except torch.OutOfMemoryError:
        return None
    finally:
        torch.cuda.empty_cache()


def plain_torch(function: Any, arrays: tuple[Any, ...], fits: bool) -> dict[str, Times | None]:
    """A whole workload in plain torch, where torch is installed and its intermediates fit."""
    if "torch.topk" not in installed():
        return {}
    return {"torch.topk": _in_torch(function, arrays, 2, None) if fits else None}


def _torch(x: Any, k: int, by_rank: bool) -> Times | None:
    write = None if isinstance(x, np.ndarray) else timing.writer(x)
    return _in_torch(lambda x: x.topk(k, sorted=by_rank), (x,), timing.steps_for(x.nbytes), write)


def _jax(x: Any, k: int, by_rank: bool) -> Times | None:
    """Always sorted. On a GPU, it is set against this library's `jax.top_k`, both under `jit`."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = importlib.import_module("jax")

    def clocked(top_k: Callable[..., Any], array: Any, count: int) -> float:
        call = functools.partial(jax.jit(functools.partial(top_k, k=k)), array)
        return timing.clock_microseconds([call] * count, jax.block_until_ready)

    if isinstance(x, np.ndarray):
        return Times(clocked(jax.lax.top_k, jax.device_put(x, jax.devices("cpu")[0]), 1))
    if jax.default_backend() != "gpu" or x.size > _MOST_TO_SORT:
        return None
    both = jax.lax.top_k, importlib.import_module("deepselect_cupy.jax").top_k
    return Times(*(clocked(top_k, jax.dlpack.from_dlpack(x), _CLOCKED_CALLS) for top_k in both))


def installed() -> dict[str, Callable[[Any, int, bool], Times | None]]:
    """Each gives None where it cannot run."""
    optional = (("torch", "torch.topk", _torch), ("jax", "jax.top_k", _jax))
    return {"argpartition": _argpartition} | {
        name: rival for module, name, rival in optional if importlib.util.find_spec(module)
    }
