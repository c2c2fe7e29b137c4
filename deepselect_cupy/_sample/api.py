"""The public `sample`."""

import math
import numbers
import secrets
from typing import Any

from .._core import checks as check
from .._core.layout import Layout
from .._core.sizes import INT32_MAX
from .._core.symbols import apply
from .._runtime.function import Function, run
from .._runtime.trace import Call
from . import gpu, host

# The most that each scalar may be, and its range in words.
_RANGES = {
    "top_p": (1, "from 0 to 1"),
    "min_p": (1, "from 0 to 1"),
    "temperature": (3.4e38, "finite, and 0 or more"),
    "uniform": (math.nextafter(1, 0), "at least 0 and under 1"),
}


def sample(
    logits: Any,
    *,
    top_k: Any = None,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    temperature: Any = 1.0,
    uniform: Any = None,
    seed: int | None = None,
    stream: Any = None,
) -> Any:
    """Draws a token from each row of `logits`. The steps run in the order of the arguments below.

    Each of them up to `uniform` is a number, or an array with one for each row.

    Args:
        logits: `[..., n]` float32, bfloat16 or float16.
        temperature: Divides the logits. 0 takes the best token.
        top_k: Keeps exactly so many tokens, equal ones by lowest index. None or <= 0 keeps all.
        top_p: Keeps the fewest best tokens whose probability reaches this.
        min_p: Drops tokens less than this times as likely as the best.
        uniform: In [0, 1). The token is the first, best first, whose cumulative probability
            exceeds it. A CUDA graph needs it as an array, to refill between replays.
        seed: Makes the uniform numbers. With neither, they come from fresh entropy.
        stream: As for `topk`.

    Returns:
        int32 `[...]`: each row's token, or -1 if it has a NaN or nothing above -inf.
    """
    arrays = {"logits": logits}
    scalars = {
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "temperature": temperature,
        "uniform": uniform,
    }
    for name, value in scalars.items():
        if not isinstance(value, (int, float)) and hasattr(value, "__dlpack__"):
            arrays[name], scalars[name] = value, None
    scalars["seed"] = seed - 2**64 if type(seed) is int and 2**63 <= seed < 2**64 else seed
    return run(_SAMPLE, arrays, scalars, stream)


def _sample(call: Call, seed: Any, **given: Any) -> Any:
    settings = {
        name: None if name in call.arrays else _scalar(name, x) for name, x in given.items()
    }
    has_uniform = "uniform" in call.arrays or given["uniform"] is not None
    if seed is not None and has_uniform:
        raise ValueError("uniform and seed were both given; choose one source of randomness")
    logits = call.arrays["logits"]
    check.rows("logits", logits.layout, check.FLOATS)
    leading, arrays = logits.shape[:-1], {n: call.arrays[n] for n in given if n in call.arrays}
    for name, tensor in arrays.items():
        dtypes = check.INTEGERS if name == "top_k" else ("float32", "float64")
        if check.array(name, tensor.layout, dtypes).shape:
            check.per_row(name, tensor, leading, dtypes)
    if seed is not None:
        seed = check.integer("seed", seed, -(2**63), 2**64 - 1) % 2**64
    elif not has_uniform:
        greedy = settings["top_k"] == 1 or settings["temperature"] == 0
        seed = 0 if greedy else call.do(_fresh_seed, call.gpu, call.stream, stand_in=0)

    tokens = call.output("out", Layout.contiguous(leading, "int32", call.device))
    if call.gpu:
        gpu.draw(call, tokens, seed, settings)
    else:
        call.do(host.draw, tokens, logits, seed, tuple((settings | arrays).items()))
    return call.result("out")


def _fresh_seed(device: Any, stream: int | None) -> int:
    if device and device.is_capturing(stream):
        raise ValueError(
            "uniform is None, so every replay of this CUDA graph would draw the same numbers; "
            "pass an array, and refill it between replays"
        )
    return secrets.randbits(64)


def _scalar(name: str, value: Any) -> float:
    if value is None and name in ("top_k", "uniform"):
        return 0
    if name == "top_k":
        return min(max(check.integer(name, value, -(2**63), 2**63), 0), INT32_MAX)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a {value.__class__.__name__}; it must be a number or an array")
    most, text = _RANGES[name]
    number = apply(float, value)
    if not 0 <= number <= most:
        raise ValueError(f"{name} is {value}; it must be {text}")
    return number


def _joins(arrays: dict[str, Any], scalars: dict[str, Any]) -> bool:
    return scalars["seed"] is None  # a seed's numbers depend on the row's own


def _draws_entropy(arrays: dict[str, Any], scalars: dict[str, Any]) -> bool:
    given = "uniform" in arrays or any(scalars[name] is not None for name in ("uniform", "seed"))
    return not (given or scalars["top_k"] == 1 or scalars["temperature"] == 0)


_SETTINGS = ("top_k", "top_p", "min_p", "temperature", "uniform")
_SAMPLE = Function(
    name="sample",
    operation=_sample,
    results=lambda arrays, _: {"out": (tuple(arrays["logits"].shape[:-1]), "int32")},
    by_row=("logits", *_SETTINGS),
    numbers=(*_SETTINGS, "seed"),
    joins=_joins,
    draws_entropy=_draws_entropy,
)
