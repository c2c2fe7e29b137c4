"""Inputs of the kinds that have broken top-k kernels."""

import ml_dtypes  # noqa: F401
import numpy as np

DTYPES = ("bfloat16", "float16", "float32")


def from_bits(raw, dtype):
    return np.asarray(raw).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def _one(dtype):
    return int(np.ones((), dtype).view(f"u{np.dtype(dtype).itemsize}"))


def _among(random, n, count, rest):
    row = np.full(n, rest)
    row[random.integers(0, n, count)] = 1 + random.random(count)
    return row


def _any_bits(random, n, dtype):
    row = from_bits(random.integers(0, 1 << 8 * np.dtype(dtype).itemsize, n), dtype)
    with np.errstate(invalid="ignore"):
        row[np.isnan(row)] = 0
    return row


def _signed(random, magnitudes, dtype):
    return from_bits(
        magnitudes + (random.integers(0, 2, len(magnitudes)) << 8 * np.dtype(dtype).itemsize - 1),
        dtype,
    )


# Each makes one row of n from a generator and a dtype.
KINDS = {
    "normal": lambda g, n, d: g.standard_normal(n),
    "negative": lambda g, n, d: -3 - g.exponential(1, n),
    "heavy tail": lambda g, n, d: g.standard_cauchy(n).clip(-6e4, 6e4),
    "one coarse bin": lambda g, n, d: from_bits(_one(d) + g.permutation(n) % 5000, d),
    "few values": lambda g, n, d: g.integers(0, 4, n),
    "all equal": lambda g, n, d: np.full(n, 2.5),
    "plateau at the cut": lambda g, n, d: _among(g, n, 40, 0.0),
    "ascending": lambda g, n, d: np.sort(g.standard_normal(n)),
    "descending": lambda g, n, d: -np.sort(g.standard_normal(n)),
    "random walk": lambda g, n, d: g.standard_normal(n).cumsum() / 100,
    "periodic": lambda g, n, d: np.arange(n) % 64,
    "a few +inf": lambda g, n, d: np.where(g.random(n) < 0.001, np.inf, g.standard_normal(n)),
    "many +inf": lambda g, n, d: np.where(g.random(n) < 0.3, np.inf, g.standard_normal(n)),
    "fewer than k finite": lambda g, n, d: _among(g, n, 40, -np.inf),
    "all -inf": lambda g, n, d: np.full(n, -np.inf),
    "both zeros": lambda g, n, d: _signed(g, np.zeros(n, int), d),
    "denormals": lambda g, n, d: _signed(g, g.integers(0, 100, n), d),
    "any bits": _any_bits,
}


def row(kind, n, dtype, seed=0):
    return KINDS[kind](np.random.default_rng(seed), n, dtype).astype(dtype)


def every_kind(n, dtype, seed=0):
    """A row of each kind, in the order of KINDS."""
    return np.stack([row(kind, n, dtype, seed) for kind in KINDS])


def placed(x, skip, pad):
    """A copy of `x` that starts `skip` elements past a vector boundary, with `pad` elements between
    rows and none after the last. All around it is NaN."""
    rows, n = x.shape
    memory = np.full(skip + max(0, rows * (n + pad) - pad), np.nan, x.dtype)
    assert memory.ctypes.data % 16 == 0
    view = np.ndarray(
        x.shape, x.dtype, memory, skip * x.itemsize, ((n + pad) * x.itemsize, x.itemsize)
    )
    view[...] = x
    return view


def blank_outside(x, begin, end):
    columns = np.arange(x.shape[-1])
    x[(columns < begin[..., None]) | (columns >= end[..., None])] = np.nan
