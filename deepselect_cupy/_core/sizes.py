"""Arithmetic on sizes."""

import math
from collections.abc import Iterator

INT32_MAX = 2**31 - 1


def divide_up(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, b: int) -> int:
    return divide_up(a, b) * b


def size_class(size: int) -> int:
    """Rounds up by less than a sixteenth, so that nearly equal sizes share a plan."""
    return size + -size % (1 << size.bit_length() >> 5 or 1)


def above_mean(mean: float, deviations: float) -> float:
    """A Poisson count so many standard deviations above its mean, such as a rank in a sample."""
    return mean + deviations * math.sqrt(mean)


def runs(total: int, most: int, whole: int = 1) -> Iterator[tuple[int, int]]:
    """The first and the count of each. They are nearly equal, in multiples of `whole`."""
    if total <= most:
        yield 0, total
        return
    count = divide_up(total, most // whole * whole or most)
    size = min(round_up(divide_up(total, count), whole), most)
    yield from ((first, min(size, total - first)) for first in range(0, total, size))
