"""Vocabularies of up to 4096 tokens, which the kernel bisects and the host sorts."""

import inputs
import numpy as np
import pytest
from sampling import ORDERS

import deepselect_cupy as ds


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize("n", [1, 17, 256, 257, 1025, 4096])
def test_every_kind_of_row_and_setting(kernels, dtype, n):
    logits, nan, inf = inputs.placed(inputs.every_kind(n, dtype), 1, 2), np.nan, np.inf
    logits[1, -1], random = nan, np.random.default_rng(n)
    choices = {
        "top_k": [0, 0, 0, 1, 40, n // 2, n - 1, n, 2**40],
        "top_p": np.float32([1, 1, 0.9, 0.5, 0, nan]),
        "min_p": np.float32([0, 0, 0, 0.01, 0.6, 2]),
        "temperature": np.float32([1, 1, 1, 0.1, 3, 1e30, inf, 1e-30, 0, nan]),
    }
    for order in ORDERS * (1 if kernels.name == "emulator" else 8):
        rule = {name: random.choice(own, len(logits)) for name, own in choices.items()}
        uniform = random.choice(np.float32([0, 0.03, 0.3, 0.77, 0.9999, 1]), len(logits))
        seeds = random.integers(0, 2**62, len(logits))
        for function, options in (
            (ds.sample, rule | {"uniform": uniform}),
            (ds.sample, rule | {"seed": seeds}),
            (ds.sample, {"seed": int(seeds[0])}),
            (ds.filter_logits, rule | {"probs": True}),
        ):
            got = kernels.call(function, logits, filter_order=order, **options)
            np.testing.assert_array_equal(got, function(logits, filter_order=order, **options))
