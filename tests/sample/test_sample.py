"""The sampler against its definition in float64, and the kernels against the host exactly."""

import re

import inputs
import numpy as np
import pytest
from producers import on_both, to_jax, to_torch
from sampling import survivors

import deepselect_cupy as ds

RULES = [
    {"top_k": 50, "top_p": 0.95},
    {"top_k": 1000, "min_p": 0.05, "temperature": 0.7},
    {"top_p": 0.9, "temperature": 1.5},
    {"top_k": 4500, "top_p": 0.99, "min_p": 1e-5},
    {"top_k": -1},
]


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_the_token_spans_the_uniform_number(backend, rule, dtype):
    rows, n = (3, 5003) if backend.name == "emulator" else (40, 50_257)
    logits = inputs.placed((2 * inputs.normal((rows, n), "float32")).astype(dtype), 1, 2)
    uniform = np.random.default_rng(1).random(rows, np.float32)
    tokens = backend.call(ds.sample, logits, uniform=uniform, **rule)
    assert tokens.dtype == np.int32
    assert tokens.tolist() == ds.sample(logits, uniform=uniform, **rule).tolist()
    for row, u, token in zip(logits, uniform, tokens, strict=True):
        order, p = survivors(row, **rule)
        low, high = np.searchsorted(p.cumsum(), [u - 1e-6, u + 1e-6])
        assert token in order[low : high + 1]


@pytest.mark.parametrize("how", ["registers", "binned-cluster-16", "streamed-cluster", "sm_90"])
def test_settings_for_each_row_on_every_kind_of_row(kernels, how):
    logits = inputs.every_kind(9001, "bfloat16")
    rows, nan, inf = len(logits), np.nan, np.inf
    settings = {
        "top_k": np.resize([40, 0, 1, 4096, 5000, -7, 2**40], rows),
        "top_p": np.resize(np.float32([0.9, 1, 0.5, nan, -1, 7, 0, 0.99]), rows),
        "min_p": np.resize([0, 0.01, nan, -1, 2], rows),
        "temperature": np.resize(np.float32([1, 0.1, 3, inf, 1e-30, 0, -1, nan, 1]), rows),
        "uniform": np.resize(np.float32([0.3, 0.999, 0.6, 0, 1, 0.77, nan, -3, 0.5, 9]), rows),
    }
    for turn in range(1 if kernels.name == "emulator" else rows):
        turned = np.roll(logits, turn, 0)
        with kernels.planned(how):
            tokens = kernels.call(ds.sample, turned, **settings)
        assert tokens.tolist() == ds.sample(turned, **settings).tolist()


def test_values_out_of_range_count_as_the_nearest():
    logits = np.log(np.float32([[0.2, 0.5, 0.3]]))

    def token(uniform=0.9, **settings):
        arrays = {name: np.float32([x]) for name, x in (settings | {"uniform": uniform}).items()}
        return ds.sample(logits, **arrays).item()

    assert token() == token(7) == token(top_p=2) == token(top_p=np.nan) == token(min_p=-1) == 0
    assert token(-1) == token(np.nan) == token(top_p=-1) == token(min_p=5) == 1
    assert token(temperature=-1) == token(temperature=np.nan) == 1
    assert token(0.6, temperature=np.inf) == 2


def test_a_tie_at_the_kth_token_keeps_exactly_k(backend):
    logits = np.log(np.float32([[0.3, 0.4, 0.3]])).repeat(70, 0)
    uniform = (np.arange(70) + 0.5) / 70
    assert backend.call(ds.sample, logits, top_k=2, uniform=uniform).tolist() == [1] * 40 + [0] * 30


@pytest.mark.parametrize("n", [5, 10, 10_000])
@pytest.mark.parametrize("top_p", [0.2, 0.6, 0.8])
def test_a_prefix_that_reaches_top_p_exactly_is_enough(backend, n, top_p):
    last = backend.call(ds.sample, np.zeros(n, np.float32), top_p=top_p, uniform=1 - 2**-24)
    assert last == round(n * top_p) - 1


def test_flat_rows_are_drawn_by_column(backend):
    logits, uniform = np.zeros((4, 10_000), np.float16), np.float32([0, 0.25, 0.5, 1 - 2**-24])
    for rule, kept in (({}, 10_000), ({"top_k": 6000}, 6000), ({"top_p": 0.5}, 5000)):
        tokens = backend.call(ds.sample, logits, uniform=uniform, **rule)
        assert tokens.tolist() == [0, kept // 4, kept // 2, kept - 1]


@pytest.mark.parametrize("top_k", [None, 5])
@pytest.mark.parametrize("n", [9, 5000])
def test_infinities_and_nan(backend, n, top_k):
    logits = np.full((5, n), -np.inf, np.float32)
    logits[1, 4], logits[2], logits[3], logits[4, -1] = -1e30, 0, 0, 0
    logits[2, -1], logits[3, [2, 6]], logits[4, 0] = np.nan, np.inf, -1e4
    tokens = backend.call(ds.sample, logits, top_k=top_k, uniform=1 - 2**-24)
    assert tokens.tolist() == [-1, 4, -1, 6, n - 1]
    greedy = backend.call(ds.sample, logits, top_k=top_k, temperature=0)
    assert greedy.tolist() == [-1, 4, -1, 2, n - 1]


def test_shapes(backend):
    logits = inputs.normal((3, 4, 60), "float32")
    top_p = np.linspace(0.1, 1, 12).reshape(4, 3).T
    wanted = ds.sample(logits.reshape(12, 60), top_p=top_p.ravel(), seed=3)
    for view in (logits, np.asfortranarray(logits), logits.swapaxes(0, 1).copy().swapaxes(0, 1)):
        assert (
            backend.call(ds.sample, view, top_p=top_p, seed=3).ravel().tolist() == wanted.tolist()
        )
    assert backend.call(ds.sample, logits[0, 0], top_k=np.array(1)) == logits[0, 0].argmax()
    assert backend.call(ds.sample, logits[:0]).shape == (0, 4)
    assert backend.call(ds.sample, logits[0, :, :0]).tolist() == [-1] * 4


@pytest.mark.parametrize("rule", [{"top_k": 8, "top_p": 0.9}, {"temperature": 2.0, "min_p": 0.1}])
def test_distribution(native, rule):
    row, draws = np.full(5000, -40, np.float32), 6000
    row[::250] = 2 * inputs.normal(20, "float32")
    order, p = survivors(row, **rule)
    tokens = native.call(ds.sample, np.tile(row, (draws, 1)), seed=11, **rule)
    counts = np.bincount(tokens, minlength=len(row))[order]
    assert counts.sum() == draws and 5 <= len(order) <= 18
    assert ((counts - draws * p) ** 2 / (draws * p)).sum() < 2 * len(order) + 15  # chi-squared


def test_seeds_repeat_and_fresh_entropy_does_not(backend):
    logits = np.zeros((8, 1000), np.float32)
    seeded = [backend.call(ds.sample, logits, seed=s).tolist() for s in (0, 0, 2**64 - 1)]
    assert seeded[0] == seeded[1] != seeded[2] == ds.sample(logits, seed=2**64 - 1).tolist()
    assert seeded[0][0] == 0xE220A8397B1DCDAF * 1000 >> 64  # SplitMix64's first output
    assert backend.call(ds.sample, logits).tolist() != backend.call(ds.sample, logits).tolist()


@on_both
@pytest.mark.parametrize("convert", [to_torch, to_jax])
def test_other_libraries(convert, on_gpu):
    logits, uniform = inputs.normal((4, 3000), "bfloat16"), np.float32([0.1, 0.4, 0.6, 0.9])
    tokens = ds.sample(convert(logits, on_gpu), top_k=20, uniform=convert(uniform, on_gpu))
    assert type(tokens) is type(convert(uniform, on_gpu))
    assert tokens.tolist() == ds.sample(logits, top_k=20, uniform=uniform).tolist()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"top_p": 1.5}, ValueError, "top_p is 1.5; it must be from 0 to 1"),
        ({"min_p": np.nan}, ValueError, "min_p is nan"),
        ({"temperature": -1}, ValueError, "temperature is -1; it must be finite, and 0 or more"),
        ({"uniform": 1.0}, ValueError, "uniform is 1.0; it must be at least 0 and under 1"),
        ({"top_k": 2.0}, TypeError, "top_k is a float; it must be an integer"),
        ({"top_k": np.ones(2)}, TypeError, "top_k has dtype float64"),
        ({"top_p": [0.5, 0.5]}, TypeError, "top_p is a list"),
        ({"uniform": np.zeros(3)}, ValueError, "uniform has shape (3,)"),
        ({"uniform": 0.5, "seed": 1}, ValueError, "uniform and seed were both given"),
        ({"position": 3}, ValueError, "position was given, but seed is None"),
        ({"seed": np.zeros(2, np.float32)}, TypeError, "seed has dtype float32"),
        ({"seed": 1, "position": np.arange(3)}, ValueError, "position has shape (3,)"),
        ({"seed": 1, "position": 0.5}, TypeError, "position is a float"),
        ({"filter_order": "vllm"}, ValueError, "filter_order is 'vllm'; it must be"),
        ({"seed": 2**64}, ValueError, "seed is 18446744073709551616"),
        ({"logits": np.zeros((2, 5))}, TypeError, "logits has dtype float64"),
    ],
)
def test_bad_argument(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ds.sample(**{"logits": np.zeros((2, 5), np.float32)} | arguments)


@pytest.mark.gpu
def test_a_graph_replays_with_new_settings():
    cupy = pytest.importorskip("cupy")
    logits = inputs.normal((4, 129_280), "float32")
    settings = {"top_k": np.array([50, 0, 1, 9000]), "seed": np.arange(4), "position": np.arange(4)}
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = {name: cupy.zeros(4, a.dtype) for name, a in settings.items()}
        on_gpu = cupy.asarray(logits)
        ds.sample(on_gpu, **arrays)
        stream.begin_capture()
        tokens = ds.sample(on_gpu, **arrays)
        graph = stream.end_capture()
        for name, array in arrays.items():
            array.set(settings[name])
        graph.launch()
        assert tokens.tolist() == ds.sample(logits, **settings).tolist()
        stream.begin_capture()
        try:
            with pytest.raises(ValueError, match="uniform"):
                ds.sample(on_gpu)
        finally:
            stream.end_capture()
