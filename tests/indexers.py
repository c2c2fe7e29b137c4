"""Indexer operands in every format, with the scores that they must get."""

import numpy as np
from scoring import FLOAT8, TOLERANCE, stored

FORMATS = ("fp8", "unscaled", "bfloat16", "float16", "mxfp8", "mxfp4")
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Vectors:
    """Random `values`, stored as `items` and `scales`. If `exact`, every sum of products is."""

    def __init__(self, format, shape, seed, exact):
        random, self.scales = np.random.default_rng(seed), None
        if format == "mxfp4":
            codes = random.integers(0, 16, shape, np.uint8)
            self.values = np.where(codes & 8, -1, 1) * E2M1[codes & 7]
            self.items = codes[..., ::2] | codes[..., 1::2] << 4
        else:
            drawn = random.integers(-2, 3, shape) if exact else random.standard_normal(shape)
            typed = drawn.astype(format if "16" in format else FLOAT8)
            self.values, self.items = typed.astype(np.float64), stored(typed)
        if format == "fp8":
            drawn = (
                2.0 ** random.integers(-2, 2, shape[:-1]) if exact else random.random(shape[:-1])
            )
            self.scales = drawn.astype(np.float32)
            self.values *= self.scales[..., None]
        elif format.startswith("mx"):
            low, high = (127, 129) if exact else (100, 150)
            self.scales = random.integers(low, high, (*shape[:-1], shape[-1] // 32), np.uint8)
            self.values *= (2.0 ** (self.scales - 127.0)).repeat(32, -1)


class Case:
    """`batch` sequences, each with its own queries and keys."""

    def __init__(self, format, batch, queries, keys, heads, dimension, exact=True):
        of_q = "unscaled" if format == "fp8" else format
        self.q = Vectors(of_q, (batch, queries, heads, dimension), 0, exact)
        self.k = Vectors(format, (batch, keys, dimension), 1, exact)
        random, shape = np.random.default_rng(2), (batch, queries, heads)
        weights = random.integers(-2, 3, shape) if exact else random.standard_normal(shape)
        self.weights, self.exact = weights.astype(np.float32), exact
        mx = format.startswith("mx")
        self.options = {"format": format, "q_scale": self.q.scales} if mx else {}

    def _formula(self, f):
        dots = f(self.q.values) @ f(self.k.values)[:, None].swapaxes(-1, -2)
        return np.einsum("bqhs,bqh->bqs", np.maximum(dots, 0), f(self.weights))

    @property
    def scores(self):
        return self._formula(lambda x: x)

    def assert_scores(self, got, inside=True):
        """They are -inf except `inside`."""
        wanted = self.scores
        inside, got = np.broadcast_to(inside, wanted.shape), got.reshape(wanted.shape)
        assert got.dtype == np.float32 and (got[~inside] == -np.inf).all()
        margin = 0 if self.exact else TOLERANCE * self._formula(abs)
        assert (abs(got - wanted) <= margin)[inside].all()

    def contiguous(self):
        """The arguments and options, with a batch axis."""
        return (self.q.items, self.k.items, self.weights), self.options | {"k_scale": self.k.scales}

    def paged(self, page):
        """q, the cache, the weights and the block table. The pages are shuffled."""
        batch, keys, _ = self.k.items.shape
        count = batch * keys // page
        pages = self.k.items.reshape(count, -1)
        if self.k.scales is not None:
            pages = np.hstack([pages, self.k.scales.reshape(count, -1).view(np.uint8)])
        table = np.random.default_rng(3).permutation(count).astype(np.int32)
        cache = pages[np.argsort(table)].reshape(count, page, 1, -1)
        weights = self.weights.reshape(-1, self.weights.shape[-1])
        return self.q.items, cache, weights, table.reshape(batch, -1)


def within(columns, begin, end):
    columns = np.arange(columns)
    return (columns >= np.asarray(begin)[..., None]) & (columns < np.asarray(end)[..., None])
