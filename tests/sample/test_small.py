"""Vocabularies of up to 4096 tokens, which the kernel bisects and the host sorts."""

import backends
import inputs
import numpy as np
import pytest
from sampling import ORDERS

import deepselect_cupy as ds
from deepselect_cupy._sample import plan as _plan


@pytest.fixture(autouse=True)
def _rough_weights_first():
    with backends.replaced(_plan, tries_roughly=lambda *_: True):
        yield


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
            (ds.sample, {"seed": seeds, "temperature": rule["temperature"]}),
            (ds.filter_logits, rule | {"probs": order == "joint"}),
        ):
            got = kernels.call(function, logits, filter_order=order, **options)
            np.testing.assert_array_equal(got, function(logits, filter_order=order, **options))


@pytest.mark.parametrize("n", [100, 4096])
@pytest.mark.parametrize("deviation", [0.01, 1, 5])
def test_places_next_to_a_tokens_end(kernels, n, deviation):
    """There, float32 weights would name the neighbour."""
    rows, random = 48 if kernels.name == "emulator" else 4096, np.random.default_rng(n)
    logits = deviation * random.standard_normal((rows, n), np.float32)
    ends = np.exp(-np.sort(-logits.astype(np.float64)) / np.float32(0.7)).cumsum(1)
    ends /= ends[:, -1:]
    chosen = (ends < random.random((rows, 1))).sum(1)
    nudges = random.choice([-1, 1], rows) * 2.0 ** -random.uniform(15, 25, rows)
    options = {"uniform": np.float32(ends[np.arange(rows), chosen] + nudges), "temperature": 0.7}
    got = kernels.call(ds.sample, logits, **options)
    np.testing.assert_array_equal(got, ds.sample(logits, **options))


def test_tempered_logits_keep_their_denormals(kernels):
    logits = inputs.row("denormals", 100, "float32")[None]
    got = kernels.call(ds.filter_logits, logits, temperature=0.1)
    np.testing.assert_array_equal(got, logits / np.float32(0.1))
