"""`sample` in NumPy, a row at a time, in the integer steps of cuda_src/sample/mass.cuh."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._core.layout import Tensor

_FRACTION_BITS = 26
_COEFFICIENTS = (235067, 2740586, 20574879, 119167556, 515878398, 1488522025, 1 << 31)
_LEAST_NORMAL = 2.0**-126


def draw(
    tokens: Tensor, source: Tensor, seed: int | None, given: Iterable[tuple[str, Any]]
) -> None:
    """Each of the named settings is a scalar, or has one entry a row."""
    out, logits = tokens.numpy(), source.numpy()
    reals = {name: x.numpy() if isinstance(x, Tensor) else x for name, x in given}
    top_k = reals.pop("top_k")
    with np.errstate(all="ignore"):
        settings = {name: np.asarray(value).astype(np.float32) for name, value in reals.items()}
        settings["top_k"] = np.asarray(top_k)
        flat = {name: np.broadcast_to(a.ravel(), out.size) for name, a in settings.items()}
        for number, at in enumerate(np.ndindex(out.shape)):
            own = {name: values[number].item() for name, values in flat.items()}
            if seed is not None:
                own["uniform"] = _seeded_uniform(seed, number)
            out[at] = _token(logits[at].astype(np.float32), **own)


def _seeded_uniform(seed: int, row: int) -> float:
    x = (seed + (row + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x >> 40) / 2**24


def _weights(ranked: np.ndarray, temperature: float, columns: int) -> np.ndarray:
    factor = np.float32(math.log2(math.e) * 2**_FRACTION_BITS / max(2.0**-60, temperature))
    exponents = np.where(ranked == ranked[0], 0, (ranked[0] - ranked) * factor)
    fixed = exponents[exponents < 2.0**32].astype(np.uint64)
    fraction, power = fixed % 2**_FRACTION_BITS << 32 - _FRACTION_BITS, np.zeros_like(fixed)
    for coefficient in _COEFFICIENTS:
        power = coefficient - (power * fraction >> 32)
    return power << min(8, 32 - columns.bit_length()) >> (fixed >> _FRACTION_BITS)


def _share(value: float) -> float:
    """Clamped to [0, 1], with NaN as 0."""
    return min(value, 1) if value > 0 else 0


def _token(
    row: np.ndarray, top_k: int, top_p: float, min_p: float, temperature: float, uniform: float
) -> int:
    if not row.max(initial=-np.inf) > -np.inf:
        return -1
    if not temperature >= _LEAST_NORMAL:
        return int(row.argmax())
    k = top_k if 0 < top_k < len(row) else len(row)
    reaching = np.flatnonzero(row >= np.partition(row, -k)[-k])
    order = reaching[np.argsort(-row[reaching], kind="stable")[:k]]
    weights = _weights(row[order], temperature, len(row))
    through = weights.cumsum()

    def spanning(place: int) -> int:
        return int(through.searchsorted(np.uint64(place), side="right"))

    mass = int(through[-1])
    if top_p < 1:
        mass = int(through[spanning(max(math.ceil(_share(top_p) * mass), 1) - 1)])
    mass = min(mass, int(weights[weights >= math.ceil(_share(min_p) * int(weights[0]))].sum()))
    return int(order[spanning(min(int(_share(uniform) * mass), mass - 1))])
