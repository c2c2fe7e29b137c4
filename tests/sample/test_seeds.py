"""A seed and a position for each request."""

import inputs
import numpy as np
import pytest
from sampling import ORDERS, mixed_batch, survivors

import deepselect_cupy as ds


@pytest.mark.parametrize(
    ("how", "dtype", "order"),
    [
        ("registers", "float32", "top_k_first"),
        ("binned-cluster-3", "float16", "joint"),
        ("binned-cluster-16", "bfloat16", "top_k_first"),
        ("streamed", "bfloat16", "joint"),
        ("streamed-cluster", "float32", "min_p_first"),
        ("sm_90", "float32", "joint"),
    ],
)
def test_every_path_draws_what_the_host_does(kernels, how, dtype, order):
    logits, settings = mixed_batch(9001, dtype)
    for position in range(1 if kernels.name == "emulator" else 50):
        options = {"seed": np.arange(len(logits)) - 3, "position": position, "filter_order": order}
        with kernels.planned(how):
            tokens = kernels.call(ds.sample, logits, **settings, **options)
        assert tokens.tolist() == ds.sample(logits, **settings, **options).tolist()


def test_a_request_draws_the_same_alone(backend):
    n = 4500 if backend.name == "emulator" else 129_280
    logits, settings = mixed_batch(n, "float32")
    seeds, positions = np.random.default_rng(0).integers(-(2**63), 2**63, (2, len(logits)))
    together = ds.sample(logits, seed=seeds, position=positions, **settings)
    for row, token in enumerate(together):
        own = {name: values[row].item() for name, values in settings.items()}
        own |= {"seed": int(seeds[row]), "position": int(positions[row])}
        assert backend.call(ds.sample, logits[row], **own) == token


def test_the_forms_of_a_seed(backend):
    logits, seeds = np.zeros((3, 1000), np.float32), np.int64([-5, 0, 7])
    wanted = ds.sample(logits, seed=seeds, position=0).tolist()
    for same in (seeds, seeds.astype(np.int32), seeds.view(np.uint64)):
        assert backend.call(ds.sample, logits, seed=same).tolist() == wanted
    assert backend.call(ds.sample, logits[0], seed=np.array(7)) == wanted[2]
    assert backend.call(ds.sample, logits, seed=7, position=0).tolist() == wanted[2:] * 3
    lone = backend.call(ds.sample, logits, seed=np.array(7)).tolist()
    assert lone == ds.sample(logits, seed=7).tolist() and len(set(lone)) == 3


def test_the_last_token_of_a_nucleus_has_its_whole_share(backend):
    """Its excess over top_p is drawn apart. Here that is a quarter of the mass."""
    row = np.full(4100, -np.inf, np.float32)
    row[[7, 2000, 4099]] = np.log([0.35, 0.4, 0.25])
    logits = np.broadcast_to(row, (24 if backend.name == "emulator" else 3000, len(row)))
    for top_k in (None, 3):
        options = {"top_k": top_k, "top_p": 0.55, "seed": np.arange(len(logits))}
        tokens = backend.call(ds.sample, logits, **options)
        assert tokens.tolist() == ds.sample(logits, **options).tolist()
        assert set(tokens) == {7, 2000}
        assert abs((tokens == 7).mean() - 35 / 75) < 2 / len(logits) ** 0.5


def chi_squared_fits(counts, expected):
    """Within about four deviations."""
    return ((counts - expected) ** 2 / expected).sum() < counts.size + 6 * counts.size**0.5 + 5


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    "rule",
    [
        {"temperature": 1.5},
        {"min_p": 0.01},
        {"top_p": 0.8},
        {"top_k": 4099, "top_p": 0.9, "temperature": 2.0},
        *({"top_k": 9, "top_p": 0.7, "min_p": 0.3, "filter_order": order} for order in ORDERS),
    ],
    ids=str,
)
def test_distribution(native, rule, varied):
    row, draws = np.full(4100, -np.inf, np.float32), 3000
    row[::205] = inputs.normal(20, "float32")
    order, p = survivors(row, **rule)
    options = {"seed": 5, "position": 9, varied: np.arange(draws)}
    tokens = native.call(ds.sample, np.broadcast_to(row, (draws, len(row))), **options, **rule)
    counts = np.bincount(tokens, minlength=len(row))[order]
    assert counts.sum() == draws and len(order) > 2
    assert chi_squared_fits(counts, draws * p)


@pytest.mark.parametrize(("seeds", "positions"), [(1, 0), (0, 1), (1, -1), (1 << 32, 0)])
def test_neighbouring_seeds_and_positions_are_independent(native, seeds, positions):
    logits, each = np.zeros((40_000, 8), np.float32), np.arange(40_000)
    first, second = (
        native.call(ds.sample, logits, seed=each // 200 * 2 + s, position=each % 200 * 2 + p)
        for s, p in ((0, 0), (seeds, positions))
    )
    assert chi_squared_fits(np.bincount(8 * first + second, minlength=64), len(each) / 64)


@pytest.mark.parametrize("rule", [{"temperature": 1e-30}, {"top_p": 1e-30}, {"min_p": 1}], ids=str)
def test_extreme_settings_take_the_best(backend, rule):
    logits = inputs.normal((2, 5000), "float32")
    tokens = backend.call(ds.sample, logits, seed=np.arange(2), **rule)
    assert tokens.tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("how", ["streamed", "binned-cluster-3"])
@pytest.mark.parametrize("rule", [{}, {"top_p": 0.4}, {"min_p": 0.5}], ids=str)
def test_races_of_every_kind(kernels, how, rule):
    """Where few tokens compete, or they tie, a thread's runner-up is often the winner."""
    logits = np.full((40, 4200), -np.inf, np.float32)
    logits[:, 8:12], logits[30:, 3000] = 0, 0
    logits[0], logits[1, -1], logits[2, [5, 6, 4000]], logits[3] = -np.inf, np.nan, np.inf, 7
    options = rule | {
        "seed": np.arange(40),
        "temperature": np.resize([1, 1, 1, 1e-20, 3, np.inf], 40),
    }
    with kernels.planned(how):
        tokens = kernels.call(ds.sample, logits, **options)
    assert tokens.tolist() == ds.sample(logits, **options).tolist()
    assert tokens[0] == tokens[1] == -1 and tokens[2] in (5, 6, 4000)
    assert set(tokens[4:30]) == ({8, 9} if "top_p" in rule else {8, 9, 10, 11})


def test_unfiltered_draws_favour_no_column(native):
    logits, draws = np.zeros(4352, np.float32), 6400
    tokens = native.call(ds.sample, np.broadcast_to(logits, (draws, 4352)), seed=np.arange(draws))
    for bins in (tokens % 64, tokens // 68, tokens[1:] % 8 * 8 + tokens[:-1] % 8):
        assert chi_squared_fits(np.bincount(bins, minlength=64), draws / 64)


@pytest.mark.parametrize("how", ["streamed", "binned-cluster-3"])
def test_a_narrow_nucleus_among_many_that_outrun_it(kernels, how):
    logits = inputs.normal((16, 4200), "float32") / 10
    logits[8:] = logits[8:].round(1)
    options = {"seed": np.arange(16), "top_p": np.resize([1e-3, 0.01, 0.05, 0.3], 16)}
    with kernels.planned(how):
        tokens = kernels.call(ds.sample, logits, **options)
    assert tokens.tolist() == ds.sample(logits, **options).tolist()
    assert ds.filter_logits(logits, top_p=options["top_p"], probs=True)[np.arange(16), tokens].all()


def test_settings_by_request(backend):
    logits, settings = mixed_batch(600, "float32")
    seeds, rows = np.arange(len(logits)) + 5, np.array([[3, 3, 0], [-1, 99, 2]])
    logits, position, own = logits[:6].reshape(2, 3, -1), rows + 7, rows.clip(0, len(logits) - 1)
    gathered = {name: array[own] for name, array in settings.items()}
    got = backend.call(ds.sample, logits, **settings, seed=seeds, position=position, requests=rows)
    assert (got == ds.sample(logits, **gathered, seed=seeds[own], position=position)).all()
    got = backend.call(ds.filter_logits, logits, **settings, requests=rows)
    np.testing.assert_array_equal(got, backend.call(ds.filter_logits, logits, **gathered))
    with pytest.raises(ValueError, match=r"seed has shape \(0,\); with requests"):
        ds.sample(logits, seed=seeds[:0], requests=rows)
