"""Checks the logits and their settings, for the host path and the GPU path alike."""

import math
import numbers
from typing import Any, Literal, NamedTuple, get_args

from .._core import checks as check
from .._core.layout import Tensor
from .._core.sizes import INT32_MAX
from .._core.symbols import apply
from .._runtime.trace import Call

# In the order of `Name` in cuda_src/sample/settings.cuh.
SETTINGS = ("top_k", "top_p", "min_p", "temperature", "uniform", "seed", "position")
FilterOrder = Literal["top_k_first", "min_p_first", "joint"]
# The settings that are no integers: the most that a scalar may be, and its range in words.
REALS = {
    "top_p": (1, "from 0 to 1"),
    "min_p": (1, "from 0 to 1"),
    "temperature": (3.4e38, "finite, and 0 or more"),
    "uniform": (math.nextafter(1, 0), "at least 0 and under 1"),
}


class Draw(NamedTuple):
    """A setting is a number, or an array that has the logits' leading axes or none."""

    logits: Tensor
    order: str
    source: str  # of random numbers: a `Source` of settings.cuh
    top_k: Any
    top_p: Any
    min_p: Any
    temperature: Any
    uniform: Any = 0.0
    seed: Any = 0
    position: Any = 0


def logits_of(call: Call) -> Tensor:
    logits = call.arrays["logits"]
    check.rows("logits", logits.layout, check.FLOATS)
    return logits


def setting(call: Call, name: str, scalar: Any) -> Any:
    """The call's array of this name, or else the scalar."""
    if tensor := call.arrays.get(name):
        integers = (*check.INTEGERS, "uint64") if name == "seed" else check.INTEGERS
        dtypes = ("float32", "float64") if name in REALS else integers
        if not check.array(name, tensor.layout, dtypes).shape:
            return tensor
        return check.per_row(name, tensor, call.arrays["logits"].shape[:-1], dtypes)
    if scalar is None and name not in ("top_p", "min_p", "temperature"):
        return 0
    if name == "top_k":
        return min(max(check.integer(name, scalar, -(2**63), 2**63), 0), INT32_MAX)
    if name not in REALS:
        return check.integer(name, scalar, -(2**63), 2**64 - 1) % 2**64
    if isinstance(scalar, bool) or not isinstance(scalar, numbers.Real):
        raise TypeError(f"{name} is a {scalar.__class__.__name__}; it must be a number or an array")
    most, text = REALS[name]
    number = apply(float, scalar)
    if not 0 <= number <= most:
        raise ValueError(f"{name} is {scalar}; it must be {text}")
    return number


def checked(call: Call, source: str, filter_order: Any, scalars: dict[str, Any]) -> Draw:
    logits = logits_of(call)
    order = check.choice("filter_order", filter_order, get_args(FilterOrder))
    return Draw(logits, order, source, **{n: setting(call, n, x) for n, x in scalars.items()})


def is_greedy(draw: Draw) -> bool:
    """Whether the scalars alone say so."""
    pairs = (draw.top_k, 1), (draw.temperature, 0)
    return any(not isinstance(given, Tensor) and given == value for given, value in pairs)
