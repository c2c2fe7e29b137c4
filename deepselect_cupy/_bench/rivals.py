"""Times other libraries' top-k on the same scores, where they are installed."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import timing

# Elements. CuPy and JAX may sort whole rows, in several times their size of scratch memory.
_MOST_TO_SORT = 1 << 27


def _argpartition(inputs: Sequence[Any], k: int, by_rank: bool) -> float | None:
    """Indices only and never sorted, so less work than the others do. bfloat16 is widened first."""
    x = inputs[0]
    if x.size > _MOST_TO_SORT:
        return None
    if x.dtype.name == "bfloat16":
        x = (x.view("uint16").astype("uint32") << 16).view("float32")
    call = functools.partial(x.argpartition, x.shape[1] - k, axis=1)
    if isinstance(x, np.ndarray):
        return timing.clock_microseconds([call])
    return timing.clock_microseconds([call], lambda result: result.device.synchronize())


def in_torch(function: Callable[..., object], operands: Sequence[tuple[Any, ...]]) -> float | None:
    """Times a function of tensors, with a call for each tuple of NumPy's or CuPy's arrays."""
    torch = importlib.import_module("torch")
    on_host = isinstance(operands[0][0], np.ndarray)
    if not on_host and not torch.cuda.is_available():
        return None

    def tensor(x: Any) -> Any:
        return torch.from_dlpack(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))

    calls = [functools.partial(function, *map(tensor, arrays)) for arrays in operands]
    try:
        return (
            timing.clock_microseconds(calls) if on_host else timing.torch_graph_microseconds(calls)
        )
    except torch.OutOfMemoryError:
        return None
    finally:
        torch.cuda.empty_cache()


def _torch(inputs: Sequence[Any], k: int, by_rank: bool) -> float | None:
    return in_torch(lambda x: x.topk(k, sorted=by_rank), [(x,) for x in inputs])


def _jax(inputs: Sequence[Any], k: int, by_rank: bool) -> float | None:
    """Always sorted, and by the clock, so a small shape shows mostly its dispatch."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = importlib.import_module("jax")
    if isinstance(inputs[0], np.ndarray):
        arrays = [jax.device_put(x, jax.devices("cpu")[0]) for x in inputs]
    elif jax.default_backend() == "gpu" and inputs[0].size <= _MOST_TO_SORT:
        arrays = [jax.dlpack.from_dlpack(x) for x in inputs[:8]]
    else:
        return None
    top_k = jax.jit(functools.partial(jax.lax.top_k, k=k))
    return timing.clock_microseconds(
        [functools.partial(top_k, x) for x in arrays], jax.block_until_ready
    )


def installed() -> dict[str, Callable[[Sequence[Any], int, bool], float | None]]:
    """Each gives microseconds, or None where it cannot run."""
    optional = (("torch", "torch.topk", _torch), ("jax", "jax.top_k", _jax))
    return {"argpartition": _argpartition} | {
        name: rival for module, name, rival in optional if importlib.util.find_spec(module)
    }
