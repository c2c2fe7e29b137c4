"""`filter_logits` and `logprobs` against float64, and the kernels against the host."""

import re

import inputs
import numpy as np
import pytest
import reference
from sampling import ORDERS, mixed_batch, survivors

import deepselect_cupy as ds


@pytest.mark.parametrize(("order", "dtype"), list(zip(ORDERS, inputs.DTYPES, strict=True)))
def test_the_survivors_and_their_probabilities(backend, order, dtype):
    logits, settings = mixed_batch(7001 if backend.name == "emulator" else 50_257, dtype)
    options = settings | {"filter_order": order}
    filtered, probs = (backend.call(ds.filter_logits, logits, probs=p, **options) for p in (0, 1))
    np.testing.assert_array_equal(filtered, ds.filter_logits(logits, **options), strict=True)
    np.testing.assert_array_equal(probs, ds.filter_logits(logits, probs=True, **options))
    for at, row in enumerate(logits):
        own = {name: values[at].item() for name, values in settings.items()}
        if own["temperature"] == 0:
            own |= {"top_k": 1, "temperature": 1}
        kept, p = survivors(row, **own, filter_order=order)
        if own["top_p"] == 1 and own["min_p"] == 0:  # however unlikely
            assert np.isfinite(filtered[at]).sum() == (own["top_k"] or len(row))
        else:
            assert np.flatnonzero(filtered[at] > -np.inf).tolist() == sorted(kept)
        tempered = row[kept].astype(np.float32) / np.float32(own["temperature"])
        np.testing.assert_array_equal(filtered[at, kept], tempered)
        np.testing.assert_allclose(probs[at, kept], p, rtol=1e-5, atol=1e-11)
        assert not np.delete(probs[at], kept).any()


@pytest.mark.parametrize("n", [9, 5000])
@pytest.mark.parametrize("rule", [{}, {"top_k": 3}, {"top_k": 4500}, {"top_p": 0.9}], ids=str)
def test_filtering_infinities_and_nan(backend, n, rule):
    logits = np.full((4, n), -np.inf, np.float32)
    logits[1], logits[2], logits[3, [1, 5]] = 0, 1, -7
    logits[1, -1], logits[2, [2, 6]] = np.nan, np.inf
    probs = backend.call(ds.filter_logits, logits, probs=True, **rule)
    assert np.isnan(probs[:2]).all() and np.count_nonzero(probs[2:]) == 4
    assert probs[[2, 2, 3, 3], [2, 6, 1, 5]].tolist() == [0.5] * 4
    options = rule | {"temperature": np.float32([1, 1, 2, np.inf])}
    filtered = backend.call(ds.filter_logits, logits, **options)
    np.testing.assert_array_equal(filtered, ds.filter_logits(logits, **options))
    assert np.isnan(filtered[:2]).all() and not np.isnan(filtered[2:]).any()


def test_filtering_into_a_buffer(backend):
    logits = inputs.normal((2, 3, 2100), "float32")
    wanted = ds.filter_logits(logits, top_k=5, temperature=0.5)
    buffer = np.full((3, 2, 2103), 7, np.float32)
    out = buffer.swapaxes(0, 1)[..., 1:-2]
    backend.call(ds.filter_logits, logits, top_k=5, temperature=0.5, out=out)
    assert (out == wanted).all() and (buffer[..., [0, -2, -1]] == 7).all()
    backend.call(lambda out: ds.filter_logits(out, top_k=5, temperature=0.5, out=out), out=logits)
    assert (logits == wanted).all()
    for empty in (logits[:0], logits[..., :0]):
        assert backend.call(ds.filter_logits, empty).shape == empty.shape


@pytest.mark.parametrize(
    ("rows", "columns", "n", "dtype"),
    [
        (6, 33, 33, "float16"),
        (6, 3001, 0, "bfloat16"),
        (6, 17_001, 20, "float32"),
        (3, 9001, 4500, "bfloat16"),
    ],
)
def test_logprobs(backend, rows, columns, n, dtype):
    logits = inputs.placed(
        (np.round(8 * inputs.normal((rows, columns), "float32")) / 2).astype(dtype), 1, 2
    )
    tokens = np.int64([0, columns - 1, logits[2].argmax(), 7, 8, 9])[:rows]
    temperature = np.float32([1, 0.5, 3, 0, -1, np.nan])[:rows]
    got = backend.call(ds.logprobs, logits, tokens, n, temperature=temperature)
    assert [a.dtype for a in got] == ["float32", "int32"] * 2
    for at, row in enumerate(logits):
        order = reference.ranked(row, columns)
        scaled = row.astype(np.float64) / (temperature[at] if temperature[at] > 0 else 1)
        wanted = scaled - np.logaddexp.reduce(scaled)
        assert got.rank[at] == 1 + order.tolist().index(tokens[at])
        assert got.top_tokens[at].tolist() == order[:n].tolist()
        found = [got.logprob[at], *got.top_logprobs[at]]
        np.testing.assert_allclose(found, wanted[[tokens[at], *order[:n]]], rtol=2e-7, atol=3e-7)
    alone = backend.call(ds.logprobs, logits[1], tokens[1:2], temperature=0.5)
    assert alone.logprob == got.logprob[1]


def test_logprobs_of_what_is_no_token_or_no_number(backend):
    nan, inf = np.nan, np.inf
    logits = np.float32([[0, 0]] * 3 + [[0, nan], [-inf, -inf], [inf, 3], [-inf, 3]])
    got = backend.call(ds.logprobs, logits, np.int64([-1, 2, 2**32, 0, 0, 1, 0]), 2)
    np.testing.assert_array_equal(got.logprob, [nan] * 5 + [-inf] * 2)
    assert got.rank.tolist() == [0] * 5 + [2, 2]
    assert got.top_tokens[2:].tolist() == [[0, 1], [-1, -1], [-1, -1], [0, 1], [1, 0]]
    np.testing.assert_array_equal(got.top_logprobs[3:], [[nan, nan]] * 2 + [[0, -inf]] * 2)
    assert backend.call(ds.logprobs, logits[:2, :0], np.int32([0, 0])).rank.tolist() == [0, 0]
    assert backend.call(ds.logprobs, logits[:0], np.int32([]), 1).top_tokens.shape == (0, 1)


X = np.zeros((3, 5), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ds.filter_logits(X, out=X.astype("f2")), TypeError, "out has dtype float16"),
        (lambda: ds.filter_logits(X, out=X[:2].copy()), ValueError, "out has shape (2, 5)"),
        (lambda: ds.filter_logits(X[:2], out=X[1:]), ValueError, "out overlaps logits"),
        (lambda: ds.filter_logits(X, top_p=2), ValueError, "top_p is 2"),
        (lambda: ds.filter_logits(X, probs="yes"), TypeError, "probs is a str"),
        (lambda: ds.logprobs(X, np.arange(3), 6), ValueError, "n is 6; it must be from 0 to 5"),
        (lambda: ds.logprobs(X, np.arange(2)), ValueError, "tokens has shape (2,)"),
        (lambda: ds.logprobs(X, X[:, 0]), TypeError, "tokens has dtype float32"),
        (lambda: ds.logprobs(X, None), TypeError, "tokens is a NoneType"),
        (lambda: ds.logprobs(X, np.arange(3), temperature=-1), ValueError, "temperature is -1"),
    ],
)
def test_bad_argument(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
