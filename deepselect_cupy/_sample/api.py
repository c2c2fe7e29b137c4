"""The public `sample`: checks a call, and hands it to the host or the GPU."""

import functools
import math
import numbers
import secrets
from typing import Any

from .._core import checks as check
from .._core.layout import HOST, Layout
from .._runtime import driver as _cuda
from .._runtime.call import Context, Signature, tensors_of
from .._runtime.libraries import Allocator, Library
from .._runtime.program import Program
from .._topk.checks import INT32_MAX
from .._topk.plan import Limits
from . import gpu as _gpu_sample
from . import host as _host_sample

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
    settings = {
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "temperature": temperature,
        "uniform": uniform,
    }
    arrays = {name: value for name, value in settings.items() if hasattr(value, "__dlpack__")}
    scalars = tuple(
        [0 if name in arrays else _scalar(name, value) for name, value in settings.items()]
    )
    if seed is not None and uniform is not None:
        raise ValueError("uniform and seed were both given; choose one source of randomness")
    context = Context({"logits": logits} | arrays, stream)
    make_tokens, copied = _checked(context.signature, context.library)
    if seed is not None:
        seed = check.integer("seed", seed, 0, 2**64 - 1)
    elif uniform is None:
        greedy = scalars[0] == 1 or ("temperature" not in arrays and temperature == 0)
        seed = 0 if greedy else _fresh_seed(context)

    with context.running():
        address, tokens = make_tokens()
        if context.stream is None:
            given: dict[str, Any] = dict(zip(settings, scalars, strict=True))
            given |= {name: layout.numpy(at) for name, (at, layout, _) in context.views.items()}
            out = Layout.contiguous(given["logits"].shape[:-1], "int32", HOST).numpy(address)
            _host_sample.draw(out, seed=seed, **given)
        else:
            context.make_contiguous(copied)
            gpu = _cuda.gpu(context.device)
            program = _program(context.signature, scalars, gpu.limits)
            program.run([*context.bases, address, seed or 0], context.library, gpu, context.stream)
        return context.result(tokens)


def _fresh_seed(context: Context) -> int:
    if context.stream is not None and _cuda.gpu(context.device).is_capturing(context.stream):
        raise ValueError(
            "uniform is None, so every replay of this CUDA graph would draw the same numbers; "
            "pass an array, and refill it between replays"
        )
    return secrets.randbits(64)


def _scalar(name: str, value: Any) -> float:
    """No `top_k` is 0, and no `uniform` is -1."""
    if value is None and name in ("top_k", "uniform"):
        return 0 if name == "top_k" else -1
    if name == "top_k":
        return min(max(check.integer(name, value, -(2**63), 2**63), 0), INT32_MAX)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a number or an array")
    most, text = _RANGES[name]
    if not 0 <= float(value) <= most:
        raise ValueError(f"{name} is {value}; it must be {text}")
    return float(value)


@functools.lru_cache(maxsize=4096)
def _checked(signature: Signature, library: Library) -> tuple[Allocator, list[str]]:
    """What makes the output, and the arrays whose rows a kernel cannot step through."""
    (_, logits, _), *settings = signature
    check.rows("logits", logits, check.FLOATS)
    leading = logits.shape[:-1]
    copied = [] if logits.has_contiguous_rows() and logits.merged(len(leading)) else ["logits"]
    for name, layout, _ in settings:
        dtypes = check.INTEGERS if name == "top_k" else ("float32", "float64")
        if check.array(name, layout, dtypes).shape:
            check.per_row(name, layout, leading, dtypes)
        copied += [] if layout.merged(len(layout.shape)) else [name]
    return library.allocator(Layout.contiguous(leading, "int32", logits.device)), copied


@functools.lru_cache(maxsize=4096)
def _program(signature: Signature, scalars: tuple[float, ...], limits: Limits) -> Program:
    return Program(_gpu_sample.steps(tensors_of(signature), scalars, limits))
