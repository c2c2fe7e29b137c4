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
BY_REQUEST = ("top_k", "top_p", "min_p", "temperature", "seed")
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
    requests: Tensor | None = None  # with it, an array of BY_REQUEST has one axis, of any length

    def requests_for(self, name: str) -> Tensor | None:
        given = getattr(self, name)
        is_table = name in BY_REQUEST and isinstance(given, Tensor) and given.shape
        return self.requests if is_table else None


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
        if "requests" in call.arrays and name in BY_REQUEST:
            if len(tensor.shape) > 1 or not 0 < tensor.shape[0] <= INT32_MAX:
                raise ValueError(
                    f"{name} has shape {tensor.shape}; with requests, it must have one axis, "
                    "and an entry for each request"
                )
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
    settings = {name: setting(call, name, scalar) for name, scalar in scalars.items()}
    if requests := call.arrays.get("requests"):
        settings["requests"] = check.per_row("requests", requests, logits.shape[:-1])
    return Draw(logits, order, source, **settings)


def is_greedy(top_k: Any, temperature: Any) -> bool:
    """Whether the scalars alone say so."""
    pairs = (top_k, 1), (temperature, 0)
    return any(not isinstance(given, Tensor) and given == value for given, value in pairs)
