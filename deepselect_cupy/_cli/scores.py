"""Scores to benchmark on, made or read on the host."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from .._arguments import FLOATS

_DISTINCT_ELEMENTS = 1 << 23


def _masked(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    kept = random.random((len(x), -(-x.shape[1] // 8))) < 0.06
    return np.where(kept.repeat(8, 1)[:, : x.shape[1]], x, -np.inf)


# Each reshapes standard normal scores.
DISTRIBUTIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "normal": lambda x, _: x,
    "ascending": lambda x, _: np.sort(x),
    "equal": lambda x, _: np.zeros_like(x),
    "narrow": lambda x, _: 100 + x / 100,
    "walk": lambda x, random: x.cumsum(1) / 100 + random.standard_normal(x.shape, np.float32) / 4,
    "masked": _masked,
}


def make(distribution: str, rows: int, columns: int, dtype: str) -> np.ndarray:
    """The first of `rows` rows. A larger batch repeats them, which is as fast to select from."""
    random = np.random.default_rng(0)
    shape = min(rows, max(1, _DISTINCT_ELEMENTS // columns)), columns
    return DISTRIBUTIONS[distribution](random.standard_normal(shape, np.float32), random).astype(
        dtype
    )


def read(path: Path, dtype: str | None) -> np.ndarray:
    with path.open("rb") as file:
        try:
            x = np.lib.format.read_array(file)
        except ValueError as error:
            raise ValueError(f"{path} is not an array saved by numpy.save: {error}") from error
    if x.dtype == "V2":  # how numpy.save records bfloat16
        x = x.view("bfloat16")
    elif x.dtype.kind not in "fiu":
        raise ValueError(f"{path} holds {x.dtype}; it must hold real numbers")
    if x.ndim == 0 or x.size == 0:
        raise ValueError(f"{path} has shape {x.shape}; it must be [..., n] and not empty")
    if not dtype and x.dtype.name not in FLOATS:
        raise ValueError(f"{path} holds {x.dtype.name}; choose what to round it to with --dtype")
    x = np.ascontiguousarray(x.reshape(-1, x.shape[-1]), dtype or x.dtype.name)
    if (rows := np.isnan(x).any(1).nonzero()[0]).size:
        raise ValueError(
            f"{path} has NaN in row {rows[0]}; the libraries would rank it differently"
        )
    return x
