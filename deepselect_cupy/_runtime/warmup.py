"""Compiles ahead of time what some calls would launch."""

import bisect
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import driver
from .sources import Kernel

Needed = frozenset[tuple[Any, Kernel]]  # each on its GPU
_GROWTH = 1.125  # from one size that is always tried to the next


def _marks(sizes: Sequence[int]) -> list[int]:
    """Places in `sizes`, in pairs of neighbours: an odd size may leave the rows unaligned."""
    marks, place = {len(sizes) - 1}, 0
    while place < len(sizes) - 1:
        marks |= {place, place + 1}
        place = max(place + 2, bisect.bisect(sizes, sizes[place] * _GROWTH))
    return sorted(marks)


def _needed(call: Callable[..., Any], sizes: dict[str, Sequence[int]]) -> Needed:
    """Wherever two sizes need other kernels, it also tries the one between them."""
    if not sizes:
        with driver.rehearsal() as noted:
            call()
        return frozenset(noted)
    (name, values), *rest = sizes.items()
    found: dict[int, Needed] = {}
    spans = list(itertools.pairwise([0, *_marks(values)]))
    for low, high in spans:
        for at in {low, high} - found.keys():
            found[at] = _needed(functools.partial(call, **{name: values[at]}), dict(rest))
        if high - low > 1 and found[low] != found[high]:
            spans += (low, (low + high) // 2), ((low + high) // 2, high)
    return frozenset().union(*found.values())


def warmup(call: Callable[..., Any], /, **sizes: Iterable[int]) -> int:
    """Compiles every kernel that `call` needs, for any combination of `sizes`.

    No kernel runs meanwhile, so results are uninitialised: `call` must not use their values.

    Args:
        call: Takes the sizes as keywords, and calls this package as the server will, on arrays of
            the same library, dtypes and strides.
        sizes: The values that each may have, such as `rows=range(1, 257)`.

    Returns:
        How many kernels are ready. On the host, 0.

    Example:
        >>> scores = np.empty((64, 1000), np.float32)  # on a GPU, its kernels would be compiled
        >>> ds.warmup(lambda rows: ds.topk(scores[:rows], 8, nan_rank="last"), rows=range(1, 65))
        0
    """
    if not callable(call):
        raise TypeError(f"call is a {type(call).__name__}; it must be a function of the sizes")
    ordered: dict[str, Sequence[int]] = {}
    for name, values in sizes.items():
        if not isinstance(values, Iterable):
            raise TypeError(f"{name} is {values!r}; it must be a range or a list of sizes")
        ordered[name] = values if isinstance(values, range) and values.step > 0 else sorted(values)
        if not ordered[name]:
            raise ValueError(f"{name} is empty; it must have a size")
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC releases the GIL
        return len(list(pool.map(lambda pair: pair[0].function(pair[1]), _needed(call, ordered))))
