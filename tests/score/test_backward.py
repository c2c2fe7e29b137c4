"""The indexer's backward, against the formulas in float64."""

import re

import backends
import numpy as np
import pytest
from gradients import Problem

import deepselect_cupy as ds


def assert_same_bits(got, wanted):
    assert [a.tobytes() for a in got] == [a.tobytes() for a in wanted]


@pytest.fixture
def backend(scorer):
    """The host, and each generation's tensor cores on each backend that runs them."""
    return scorer


both_ways = pytest.mark.parametrize("listed", [0, 70], ids=["dense", "indexed"])


@both_ways
@pytest.mark.parametrize(
    ("heads", "dimension", "queries", "dtype"),
    [
        (64, 128, 3, "bfloat16"),
        (5, 96, 27, "float16"),
        (1, 64, 40, "bfloat16"),
        (3, 7, 9, "float16"),
        (130, 40, 2, "bfloat16"),
        (20, 256, 4, "bfloat16"),
    ],
)
def test_shapes(backend, listed, heads, dimension, queries, dtype):
    Problem(heads, dimension, queries, listed=listed, dtype=dtype).check(backend)


@both_ways
@pytest.mark.parametrize("weights", [None, "bfloat16", "float16"])
def test_weights(backend, listed, weights):
    problem = Problem(listed=listed)
    problem.weights = weights and problem.weights.astype(weights)
    problem.check(backend)


@both_ways
def test_keys_that_no_query_sees_may_hold_anything(backend, listed):
    problem = Problem(listed=listed)
    problem.options["key_mask"] = mask = np.random.default_rng(2).random((2, 150)) < 0.7
    problem.options["begin"][:], problem.options["end"][:] = (
        [0, 0, 70, 70, 99],
        [30, 31, 99, 140, 0],
    )
    problem.k[~mask] = problem.k[:, 31:70] = problem.k[:, 140:] = np.nan
    assert not problem.check(backend).k[np.isnan(problem.k)].any()


@both_ways
@pytest.mark.parametrize("room", [9000, 45_000, 90_000])
def test_any_workspace_gives_the_same_bits(backend, listed, room):
    """It holds some of a sequence's keys, all of them, or on a GPU those of both sequences."""
    problem = Problem(listed=listed)
    assert_same_bits(problem.run(backend, workspace_bytes=room), problem.check(backend))


@both_ways
@pytest.mark.parametrize(
    ("dtype", "grad", "q", "weights"),
    [
        ("bfloat16", 1e-30, 1, 1),
        ("bfloat16", 1e30, 1, 1e-3),
        ("bfloat16", 1, 1e-15, 1e15),
        ("float16", 1e-9, 1, 1e9),
        ("float16", 1e9, 100, 1e-11),
    ],
)
def test_any_scale(backend, listed, dtype, grad, q, weights):
    problem = Problem(listed=listed, dtype=dtype)
    problem.q = (problem.q.astype(float) * q).astype(dtype)
    problem.grad *= grad
    problem.weights *= weights
    problem.check(backend)


def test_a_key_with_a_tiny_gradient_keeps_its_precision(backend):
    problem = Problem()
    problem.grad[..., 1::2] *= 1e-9
    got, right = problem.check(backend).k[:, 1::2].astype(float), problem.wanted()[1][:, 1::2]
    assert np.linalg.norm(got - right) < 2**-7 * np.linalg.norm(right)


def test_sums_that_reach_their_bound(backend):
    """Every term is the same, and each query lists one key throughout."""
    problem = Problem(listed=300)
    problem.q[:], problem.k[:], problem.weights[:], problem.grad[:] = 1.99, 1, -1.99, 1.99
    problem.options["indices"][:], problem.options["begin"][:], problem.options["end"][:] = 7, 0, 9
    problem.check(backend)


@both_ways
@pytest.mark.parametrize("name", ["grad", "q", "k", "weights"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_what_is_not_finite_shows_in_its_own_sequence(backend, listed, name, value):
    problem = Problem(listed=listed)
    clean, (columns, live) = problem.run(backend), problem.elements()
    query, slot = np.argwhere(live[1])[0]
    place = {"grad": (query, slot), "k": (columns[1, query, slot], 0)}.get(name, (query, 0))
    getattr(problem, name)[1][place] = value
    got = problem.run(backend)
    assert not all(np.isfinite(a[1].astype(float)).all() for a in got)
    assert_same_bits([a[0] for a in got], [a[0] for a in clean])


@both_ways
def test_any_strides_and_no_batch_axis(backend, listed):
    problem = Problem(listed=listed)
    problem.grad[:] = problem.grad[:, :, :1]
    wanted = [a[1] for a in problem.run(backend)]
    grad = np.broadcast_to(problem.grad[1, :, :1], problem.grad.shape[1:])
    q, k, weights = (np.asfortranarray(a[1]) for a in (problem.q, problem.k, problem.weights))
    options = {name: a[1].astype(np.int64) for name, a in problem.options.items()}
    assert_same_bits(
        backend.call(ds.indexer_scores_backward, grad, q, k, weights, **options), wanted
    )


@pytest.mark.parametrize("axis", range(5))
def test_empty_axes_give_zeros(backend, axis):
    batch, queries, heads, dimension, keys = (0 if i == axis else 3 for i in range(5))
    q, k = (
        np.ones((batch, queries, heads, dimension), "f2"),
        np.ones((batch, keys, dimension), "f2"),
    )
    grad, weights = np.ones((batch, queries, keys), "f4"), np.ones(q.shape[:3], "f4")
    got = backend.call(ds.indexer_scores_backward, grad, q, k, weights)
    assert [a.shape for a in got] == [q.shape, k.shape, weights.shape]
    assert not any(a.any() for a in got)


def test_float32_on_the_host():
    Problem(dtype="float32").check(backends.Host())


@pytest.mark.gpu
@pytest.mark.parametrize("listed", [0, 2048])
def test_32k_queries_on_128k_keys_repeat_within_the_workspace(listed):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    queries, keys, normal = 1 << 15, 1 << 17, lambda *s: torch.randn(s, device="cuda")
    q, k, weights = (
        normal(queries, 8, 128).bfloat16(),
        normal(keys, 128).bfloat16(),
        normal(queries, 8),
    )
    grad = normal(queries, listed) if listed else normal(keys).expand(queries, keys)
    indices = torch.randint(keys, grad.shape, device="cuda", dtype=torch.int32) if listed else None
    torch.cuda.reset_peak_memory_stats()
    first = ds.indexer_scores_backward(grad, q, k, weights, indices=indices)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 480 << 20
    again = ds.indexer_scores_backward(
        grad, q, k, weights, indices=indices, workspace_bytes=1 << 25
    )
    assert all(map(torch.equal, first, again))
    for key in (0, 77_777):
        upstream = (grad * (indices == key)).sum(1) if listed else grad[:, key]
        through = (q.double() @ k[key].double() > 0) * weights * upstream[:, None]
        right = through.flatten().double() @ q.flatten(0, 1).double()
        assert (first.k[key] - right).norm() < 2**-7 * right.norm()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"grad": np.ones((3, 9))}, TypeError, "grad has dtype float64; it must be float32"),
        ({"grad": np.ones((3, 8), "f4")}, ValueError, "grad has shape (3, 8); it must be [3, 9]"),
        ({"indices": np.ones((3, 4), int)}, ValueError, "grad has shape (3, 9); it must be [3, 4]"),
        ({"indices": np.ones((2, 9), int)}, ValueError, "indices has shape (2, 9); it must be [3,"),
        ({"q": np.ones((3, 2, 8), "u1")}, TypeError, "q has dtype uint8; it must be bfloat16"),
        ({"key_mask": np.ones(8, bool)}, ValueError, "key_mask has shape (8,); it must be [9]"),
        (
            {"workspace_bytes": 99},
            ValueError,
            "workspace_bytes is 99; for 9 keys it must be at least",
        ),
    ],
)
def test_bad_argument(backend, arguments, error, message):
    right = {
        "grad": np.ones((3, 9), "f4"),
        "q": np.ones((3, 2, 8), "f2"),
        "k": np.ones((9, 8), "f2"),
    }
    with pytest.raises(error, match=re.escape(message)):
        backend.call(ds.indexer_scores_backward, **right | arguments, weights=None)


def test_too_many_dimensions_for_the_kernels(kernels):
    with pytest.raises(
        ValueError, match="q has 264 dimensions; on a GPU, the backward takes up to 256"
    ):
        Problem(dimension=264).run(kernels)
