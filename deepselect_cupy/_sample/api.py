"""The public `sample`, `filter_logits` and `logprobs`."""

import secrets
from typing import Any, NamedTuple

from .._core import checks as check
from .._core.layout import Layout, Shape
from .._runtime.dispatch import dynamo_compiles, run
from .._runtime.function import Function, Results
from .._runtime.trace import Call
from . import for_torch, gpu, host
from .request import SETTINGS, FilterOrder, checked, is_greedy, logits_of, setting


class Logprobs(NamedTuple):
    """Of each row's given token, `[...]`, and of its best ones, `[..., n]`."""

    logprob: Any
    rank: Any
    top_logprobs: Any
    top_tokens: Any


def _split(logits: Any, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays, and the scalars. A setting that is an array is None among those."""
    arrays, compiles = {"logits": logits}, dynamo_compiles() and for_torch.is_tensor(logits)
    for name, value in settings.items():
        if compiles and isinstance(value, float):
            value = for_torch.unspecialised(logits, name, value)
        if not isinstance(value, (int, float)) and hasattr(value, "__dlpack__"):
            arrays[name], settings[name] = value, None
    return arrays, settings


def sample(
    logits: Any,
    *,
    top_k: Any = None,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    temperature: Any = 1.0,
    uniform: Any = None,
    seed: Any = None,
    position: Any = None,
    filter_order: FilterOrder = "top_k_first",
    requests: Any = None,
    stream: Any = None,
) -> Any:
    """Draws a token from each row of `logits`, among those that pass all three filters.

    Each argument from `top_k` to `position` is a number, or an array on the logits' device with one
    entry for each row. The arrays of `top_k`, `seed` and `position` are int32 or int64. The others
    are float32, or float64 that counts as float32. A number out of range is an error. An entry out
    of range counts as the nearest value in range, and affects no other row.

    Args:
        logits: `[..., n]` float32, bfloat16 or float16.
        top_k: Keeps exactly so many tokens, equal ones by lowest index. None or <= 0 keeps all.
        top_p: From 0 to 1. Keeps the fewest best tokens whose probability reaches this, and at
            least one. A NaN entry counts as 1.
        min_p: From 0 to 1. Drops tokens less than this times as likely as the best. A NaN entry
            counts as 0.
        temperature: Finite, and 0 or more. It divides the logits, before the filters, and 0 takes
            the best token. A NaN entry counts as 0. An infinite one makes all finite tokens
            equally likely.
        uniform: In [0, 1). The token is the first, best first, whose cumulative probability
            exceeds it. A NaN entry counts as 0.
        seed, position: 64 bits, signed or not. With a seed for each row, or with a position, a
            token depends on its own row's arguments alone. A lone seed gives each row other
            numbers. With neither `seed` nor `uniform`, they come from torch's generator for a
            tensor, and else from fresh entropy.
        filter_order: Whose mass `top_p` is a share of: what `top_k` keeps (transformers), what
            `top_k` and `min_p` keep ("min_p_first", vLLM), or the whole row ("joint", SGLang).
        requests: One integer a row: its entry in the arrays from `top_k` to `temperature` and in
            `seed`, which then have one for each request. An integer out of range names the nearest.
        stream: As for `topk`.

    Returns:
        int32 `[...]`: each row's token, or -1 if it has a NaN or nothing above -inf.

    Example:
        >>> logits = np.log(np.float32([[0.1, 0.6, 0.3], [0.1, 0.6, 0.3]]))
        >>> ds.sample(logits, top_k=2, uniform=np.float32([0.5, 0.9])).tolist()
        [1, 2]
    """
    settings = {
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "temperature": temperature,
        "uniform": uniform,
        "seed": seed - 2**64 if type(seed) is int and 2**63 <= seed < 2**64 else seed,
        "position": position,
    }
    arrays, scalars = _split(logits, settings)
    arrays["requests"], scalars["filter_order"] = requests, filter_order
    if seed is None and for_torch.is_tensor(logits) and _draws_entropy(arrays, scalars):
        arrays["position"], scalars["seed"] = for_torch.random_positions(logits, stream), 0
    return run(_SAMPLE, arrays, scalars, stream)


def _source(arrays: dict[str, Any], scalars: dict[str, Any]) -> str:
    """Where the random numbers come from."""
    uniform, seed, position = (
        name in arrays or scalars[name] is not None for name in ("uniform", "seed", "position")
    )
    if seed and uniform:
        raise ValueError("uniform and seed were both given; choose one source of randomness")
    if position and not seed:
        raise ValueError("position was given, but seed is None; it needs a seed")
    if not seed:
        return "uniform" if uniform else "entropy"
    each = "seed" in arrays and (len(arrays["seed"].shape) or len(arrays["logits"].shape) == 1)
    return "position" if position or each else "lone_seed"


def _sample(call: Call, filter_order: Any, **scalars: Any) -> Any:
    draw = checked(call, _source(call.arrays, scalars), filter_order, scalars)
    if draw.source == "entropy" and not is_greedy(draw.top_k, draw.temperature):
        draw = draw._replace(seed=call.do(_fresh_seed, call.gpu, call.stream, stand_in=0))
    tokens = call.output("out", Layout.contiguous(draw.logits.shape[:-1], "int32", call.device))
    if call.gpu:
        gpu.sample(call, draw, tokens)
    else:
        call.do(host.sample, draw, tokens)
    return call.result("out")


def _fresh_seed(device: Any, stream: int | None) -> int:
    if device and device.is_capturing(stream):
        raise ValueError(
            "seed and uniform are None, so every replay of this CUDA graph would draw the same "
            "numbers; pass a seed and an array of positions, and advance those between replays"
        )
    return secrets.randbits(64)


def _draws_entropy(arrays: dict[str, Any], scalars: dict[str, Any]) -> bool:
    greedy = is_greedy(scalars["top_k"], scalars["temperature"])
    return _source(arrays, scalars) == "entropy" and not greedy


def filter_logits(
    logits: Any,
    *,
    top_k: Any = None,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    temperature: Any = 1.0,
    filter_order: FilterOrder = "top_k_first",
    probs: bool = False,
    out: Any = None,
    requests: Any = None,
    stream: Any = None,
) -> Any:
    """Applies the temperature and the filters of `sample`, which documents them, and draws nothing.

    Args:
        probs: Return the distribution that `sample` draws from, in place of logits.
        out: A float32 buffer with a contiguous last axis, to write and return. It may be `logits`.

    Returns:
        float32 `[..., n]`: `logits / temperature`, or the logits at 0, with -inf for the tokens
        that the filters drop. A row that `sample` answers with -1 is all NaN.

    Example:
        >>> ds.filter_logits(np.float32([1, 4, 2]), top_k=2, temperature=0.5).tolist()
        [-inf, 8.0, 4.0]
    """
    settings = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "temperature": temperature}
    arrays, scalars = _split(logits, settings)
    arrays["out"], scalars["filter_order"], scalars["probs"] = out, filter_order, probs
    arrays["requests"] = requests
    return run(_FILTER_LOGITS, arrays, scalars, stream)


def _filter_logits(call: Call, filter_order: Any, probs: Any, **scalars: Any) -> Any:
    draw, probs = checked(call, "none", filter_order, scalars), check.flag("probs", probs)
    if given := call.arrays.get("out"):
        check.output("out", given.layout, ("float32",), draw.logits.shape)
    call.will_write(("out",), in_place="logits")
    out = call.output("out", Layout.contiguous(draw.logits.shape, "float32", call.device))
    if call.gpu:
        gpu.filter_logits(call, draw, probs, out)
    else:
        call.do(host.filter_logits, draw, probs, out)
    return call.result("out")


def logprobs(
    logits: Any, tokens: Any, n: int = 0, *, temperature: Any = 1.0, stream: Any = None
) -> Logprobs:
    """Reads the log-softmax of each whole row of `logits`, without storing it.

    Args:
        logits: `[..., vocabulary]` float32, bfloat16 or float16.
        tokens: One int32 or int64 for each row.
        n: How many of each row's best tokens to return, best first; at most the vocabulary.
        temperature: Divides the logits: a number, or an array with one for each row. 0 counts as 1.
        stream: As for `topk`.

    Returns:
        Log-probabilities in float32, and ranks and tokens in int32. The best token has rank 1, and
        equal logits rank by lowest index. A token outside the row, such as -1, has NaN and rank 0.
        A row with a NaN, or with nothing above -inf, has NaN, rank 0 and the tokens -1.

    Example:
        >>> found = ds.logprobs(np.log(np.float32([[0.25, 0.5, 0.25]])), np.int32([2]), 1)
        >>> f"{np.exp(found.logprob[0]):.2f}", found.rank.tolist(), found.top_tokens.tolist()
        ('0.25', [3], [[1]])
    """
    arrays, scalars = _split(logits, {"temperature": temperature})
    arrays["tokens"], scalars["n"] = tokens, n
    result: Logprobs = run(_LOGPROBS, arrays, scalars, stream)
    return result


def _logprob_results(leading: Shape, n: int) -> Results:
    return {
        "logprob": (leading, "float32"),
        "rank": (leading, "int32"),
        "top_logprobs": ((*leading, n), "float32"),
        "top_tokens": ((*leading, n), "int32"),
    }


def _logprobs(call: Call, n: Any, temperature: Any) -> Logprobs:
    logits = logits_of(call)
    leading, n = logits.shape[:-1], check.integer("n", n, 0, logits.shape[-1])
    tokens = check.per_row("tokens", call.arrays["tokens"], leading)
    temperature = setting(call, "temperature", temperature)
    results = [
        call.output(name, Layout.contiguous(shape, str(dtype), call.device))
        for name, (shape, dtype) in _logprob_results(leading, n).items()
    ]
    if call.gpu:
        gpu.logprobs(call, logits, tokens, temperature, *results)
    else:
        call.do(host.logprobs, logits, tokens, temperature, *results)
    return Logprobs(*map(call.result, Logprobs._fields))


_SAMPLE = Function(
    name="sample",
    operation=_sample,
    results=lambda arrays, _: {"out": (tuple(arrays["logits"].shape[:-1]), "int32")},
    by_row=("logits", *SETTINGS),
    by_row_number=("requests",),
    numbers=SETTINGS,
    strings=("filter_order",),
    can_batch=lambda *call: _source(*call) != "lone_seed",  # its numbers depend on the row number
    draws_entropy=_draws_entropy,
)
_FILTER_LOGITS = Function(
    name="filter_logits",
    operation=_filter_logits,
    results=lambda arrays, _: {"out": (tuple(arrays["logits"].shape), "float32")},
    by_row=("logits", *SETTINGS[:4]),
    by_row_number=("requests",),
    numbers=(*SETTINGS[:4], "probs"),
    is_smooth=True,
    strings=("filter_order",),
)
_LOGPROBS = Function(
    name="logprobs",
    operation=_logprobs,
    results=lambda arrays, scalars: _logprob_results(
        tuple(arrays["logits"].shape[:-1]), scalars["n"]
    ),
    by_row=("logits", "tokens", "temperature"),
    outputs=Logprobs._fields,
    returns=Logprobs,
    numbers=("n", "temperature"),
    is_smooth=True,
)
