"""Scores to benchmark on, made or read on the host."""

import tokenize
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .._core.checks import FLOATS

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
    try:
        x = np.load(path)
    except (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, or not an array saved by numpy.save") from error
    if not isinstance(x, np.ndarray):
        x.close()
        raise ValueError(f"{path} is an .npz archive; save one array of it with numpy.save")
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


def repeated(xp: Any, first_rows: np.ndarray, rows: int) -> Any:
    """A batch of NumPy's or CuPy's that repeats its first rows."""
    x, pattern = xp.empty((rows, first_rows.shape[1]), first_rows.dtype), xp.asarray(first_rows)
    for at in range(0, rows, len(pattern)):
        x[at : at + len(pattern)] = pattern[: rows - at]
    return x


def ranked(row: np.ndarray, k: int) -> np.ndarray:
    """The k best columns, by a stable sort."""
    cost = -row.astype(np.float64)
    reaching = np.flatnonzero(cost <= np.partition(cost, k - 1)[k - 1])
    return reaching[np.argsort(cost[reaching], kind="stable")][:k]


def is_top(first_rows: np.ndarray, values: np.ndarray | None, indices: np.ndarray) -> bool:
    """Checks every row of a batch that repeats its first. With values, the order counts too."""
    for i, row in enumerate(first_rows):
        want, copies = ranked(row, indices.shape[1]), slice(i, None, len(first_rows))
        if values is None:
            right = (np.sort(indices[copies]) == np.sort(want)).all()
        else:
            right = (indices[copies] == want).all() and (values[copies] == row[want]).all()
        if not right:
            return False
    return True
