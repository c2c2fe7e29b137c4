"""Arithmetic on sizes."""

INT32_MAX = 2**31 - 1


def divide_up(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, b: int) -> int:
    return divide_up(a, b) * b


def size_class(size: int) -> int:
    """Rounds up by less than a sixteenth, so that nearly equal sizes share a plan."""
    return size + -size % (1 << size.bit_length() >> 5 or 1)
