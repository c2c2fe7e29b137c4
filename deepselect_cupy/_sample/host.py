"""The sampler's functions in NumPy, in the steps of cuda_src/sample, some rows at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core.layout import Tensor
from .._topk.host_keys import ranked
from .._topk.plan import MAX_K
from .request import REALS, SETTINGS, Draw
from .weights import Scale, bounded, tempered

_AT_ONCE = 1 << 17  # logits
_LEAST_NORMAL = 2.0**-126


class _Rows(NamedTuple):
    at: tuple[np.ndarray, ...]  # indexes an array with an axis before the logits' leading ones
    numbers: np.ndarray  # this and the following are `[rows, 1]`, but for the logits
    logits: np.ndarray  # zeros in a row without a token
    best: np.ndarray
    valid: np.ndarray

    def setting(self, name: str, given: Any, requests: Tensor | None = None) -> np.ndarray:
        values = given.numpy() if isinstance(given, Tensor) else np.asarray(given)
        if requests:
            values = values.take(self.setting("requests", requests), mode="clip")
        else:
            values = (values[None][self.at] if values.ndim else values.repeat(len(self.numbers)))[
                :, None
            ]
        if name not in REALS:
            return values.astype(np.int64)
        values = values.astype(np.float32)
        return np.where(abs(values) < _LEAST_NORMAL, 0, values)  # as the kernels flush them

    def put(self, out: Tensor, values: np.ndarray, invalid: float) -> None:
        target, values = out.numpy()[None], np.where(self.valid, values, invalid)
        target[self.at] = values if target.ndim > len(self.at) else values[:, 0]


def _parts(source: Tensor) -> Iterator[_Rows]:
    every = source.numpy()[None]
    count, step = math.prod(every.shape[:-1]), 1 + _AT_ONCE // (1 + every.shape[-1])
    for first in range(0, count, step):
        numbers = np.arange(first, min(first + step, count))
        at = np.unravel_index(numbers, every.shape[:-1])
        logits = every[at].astype(np.float32, copy=False)
        logits = logits if logits.size else np.full((len(numbers), 1), np.nan, np.float32)
        best = logits.max(1, keepdims=True)
        valid = best > -np.inf
        logits[~valid[:, 0]] = best[~valid] = 0
        yield _Rows(at, numbers[:, None], logits, best, valid)


def _splitmix(seed: np.ndarray, n: Any) -> np.ndarray:
    x = seed.astype(np.uint64) + (np.asarray(n).astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return np.asarray(x ^ x >> 31)


def _share(value: np.ndarray) -> np.ndarray:
    """Clamped to [0, 1], with NaN as 0."""
    return np.asarray(np.fmax(value, 0).clip(0, 1), np.float64)


def _spanning(through: np.ndarray, place: np.ndarray) -> np.ndarray:
    return np.count_nonzero(through <= place, axis=1, keepdims=True).clip(0, through.shape[1] - 1)


def _race(logits: np.ndarray, temperature: np.ndarray, stream: np.ndarray) -> np.ndarray:
    """See `Race` in cuda_src/sample/race.cuh."""
    x = np.arange(logits.shape[1], dtype=np.uint32) * 0x9E3779B1 + stream.astype(np.uint32)
    x = (x ^ x >> 17 ^ (stream >> 32).astype(np.uint32)) * 0xED5AD4BB
    x = (x ^ x >> 11) * 0xAC4C1B51
    hashes = (x ^ x >> 15) * 0x31848BAB
    noise = -np.log(-np.log(1 - (hashes | 1) * 2.0**-32))
    scores = logits + bounded(temperature) * noise.astype(np.float32)
    return np.asarray(np.where(scores == scores.max(1, keepdims=True), hashes, np.inf).argmin(1))


class _Filtered:
    """Some rows' best tokens in rank order, and where the filters cut them."""

    def __init__(self, draw: Draw, rows: _Rows) -> None:
        settings = {n: rows.setting(n, getattr(draw, n), draw.requests_for(n)) for n in SETTINGS}
        self._draw, self._rows, self._settings = draw, rows, settings
        self.temperature, top_k, columns = (
            settings["temperature"],
            settings["top_k"],
            rows.logits.shape[1],
        )
        k = np.where((top_k > 0) & (top_k < columns), top_k, columns)
        k, has_top_p = np.where(self.temperature > 0, k, 1), settings["top_p"] < 1
        self._is_keyed = draw.source in ("position", "entropy")
        self._races = (k == columns) & (self._is_keyed and columns > MAX_K)
        self._unranked = self._races & ~has_top_p & ~(settings["min_p"] > 0)
        self.order = ranked(rows.logits, np.where(self._unranked, 1, k).max())
        scale = Scale(rows.best, self.temperature, columns)
        least = np.ceil(_share(settings["min_p"]) * scale.of_best).astype(np.int64)

        places = np.arange(self.order.shape[1])
        self.weights = scale(np.take_along_axis(rows.logits, self.order, 1)) * (places < k)
        self._through = self.weights.cumsum(1)
        likely = self.weights >= least
        self.mass = (self.weights * likely).sum(1, keepdims=True)  # what top_k and min_p keep
        base = self.mass if draw.order == "min_p_first" else self._through[:, -1:]
        if draw.order == "joint" and has_top_p.any():
            base = scale(rows.logits).sum(1, keepdims=True)
        target = np.ceil(_share(settings["top_p"]) * (1 - 2.0**-22) * base).astype(np.int64).clip(1)
        cuts = has_top_p & (target < self.mass)
        self._target = np.where(cuts, target, self.mass)
        last = np.where(cuts, _spanning(self._through, target - 1), k - 1)
        self.kept = likely & (places <= last)
        self.mass = (self.weights * self.kept).sum(1, keepdims=True)

    def placed(self, values: np.ndarray, rest: Any) -> np.ndarray:
        """Moves the kept tokens' values from rank order to their columns."""
        result = np.full(self._rows.logits.shape, rest, values.dtype)
        np.put_along_axis(result, self.order, np.where(self.kept, values, rest), 1)
        return result

    def _stream(self) -> np.ndarray:
        position = (
            self._rows.numbers if self._draw.source == "entropy" else self._settings["position"]
        )
        return _splitmix(_splitmix(self._settings["seed"], 0), position)

    def _place(self, mass: np.ndarray, which: int = 0) -> np.ndarray:
        if self._is_keyed:
            uniform = (_splitmix(self._stream(), which) >> 11) * 2.0**-53
        elif self._draw.source == "uniform":
            uniform = _share(self._settings["uniform"])
        else:
            uniform = (_splitmix(self._settings["seed"], self._rows.numbers) >> 40) * 2.0**-24
        return np.asarray(np.minimum((uniform * mass).astype(np.int64), mass - 1))

    def tokens(self) -> np.ndarray:
        place = self._place(self._target if self._is_keyed else self.mass)
        if self._is_keyed:  # see `conclude` in cuda_src/sample/outcome.cuh
            place = np.where(self._place(self.mass, 1) < self._target, place, self._target - 1)
        tokens = np.take_along_axis(self.order, _spanning(self._through, place), 1)
        if (races := self._races[:, 0]).any():
            kept = self.placed(self.kept, False) | self._unranked
            operands = np.where(kept, self._rows.logits, -np.inf), self.temperature, self._stream()
            tokens[races, 0] = _race(*(each[races] for each in operands))
        return tokens


@np.errstate(all="ignore")
def sample(draw: Draw, tokens: Tensor) -> None:
    for rows in _parts(draw.logits):
        rows.put(tokens, _Filtered(draw, rows).tokens(), -1)


@np.errstate(all="ignore")
def filter_logits(draw: Draw, probs: bool, out: Tensor) -> None:
    for rows in _parts(draw.logits):
        filtered = _Filtered(draw, rows)
        if probs:
            values = filtered.weights.astype(np.float32) / filtered.mass.astype(np.float32)
        else:
            values = np.take_along_axis(rows.logits, filtered.order, 1)
            values = tempered(values, np.where(filtered.temperature > 0, filtered.temperature, 1))
        rows.put(out, filtered.placed(values, 0 if probs else -np.inf), np.nan)


@np.errstate(all="ignore")
def logprobs(
    logits: Tensor, tokens: Tensor, temperature: Any, logprob: Tensor, rank: Tensor,
    top_logprobs: Tensor, top_tokens: Tensor,
) -> None:  # fmt: skip
    for rows in _parts(logits):
        given, token = rows.setting("temperature", temperature), rows.setting("tokens", tokens)
        given, columns = np.where(given > 0, given, 1), rows.logits.shape[1]
        scale, exists = Scale(rows.best, given, columns), (token >= 0) & (token < columns)
        log_sum = np.log(scale(rows.logits).sum(1, keepdims=True) / scale.of_best)
        top = ranked(rows.logits, top_tokens.shape[-1])
        wanted = np.take_along_axis(rows.logits, np.hstack([token * exists, top]), 1)
        below = np.where(wanted == rows.best, 0, wanted.astype(np.float64) - rows.best)
        found, chosen = tempered(below, given) - log_sum, wanted[:, :1]
        ahead = (rows.logits > chosen) | ((rows.logits == chosen) & (np.arange(columns) < token))
        rows.put(logprob, np.where(exists, found[:, :1], np.nan), np.nan)
        rows.put(rank, exists * (1 + np.count_nonzero(ahead, axis=1, keepdims=True)), 0)
        rows.put(top_logprobs, found[:, 1:], np.nan)
        rows.put(top_tokens, top, -1)
