"""Probabilities as integer weights, in the steps of cuda_src/sample/weights.cuh."""

import math

import numpy as np

_FRACTION_BITS = 26
_COEFFICIENTS = (235067, 2740586, 20574879, 119167556, 515878398, 1488522025, 1 << 31)


def bounded(temperature: np.ndarray) -> np.ndarray:
    return np.asarray(np.fmin(np.fmax(temperature, 2.0**-60), 2.0**100))


class Scale:
    """Weighs tokens against their row's best. Its arrays are float32 `[rows, 1]`."""

    def __init__(self, best: np.ndarray, temperature: np.ndarray, columns: int) -> None:
        self.best, self._shift = best, min(8, 32 - columns.bit_length())
        self.of_best = 1 << 31 + self._shift
        divisor = bounded(temperature).astype(np.float64)
        self._factor = (math.log2(math.e) * 2**_FRACTION_BITS / divisor).astype(np.float32)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        exponents = np.fmax(self.best - logits, 0) * self._factor
        fixed = np.fmin(exponents, 2.0**32 - 256).astype(np.uint64)
        fraction, power = fixed % 2**_FRACTION_BITS << 32 - _FRACTION_BITS, np.zeros_like(fixed)
        for coefficient in _COEFFICIENTS:
            power = coefficient - (power * fraction >> 32)
        return np.asarray(power << self._shift >> (fixed >> _FRACTION_BITS), np.int64)


def tempered(logits: np.ndarray, temperature: np.ndarray) -> np.ndarray:
    """An infinite logit stays so at any temperature."""
    return np.where(np.isinf(logits), logits, logits / temperature)
