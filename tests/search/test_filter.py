"""The filter may discard only what cannot win, and direct scores are as accurate as documented."""

import shutil

import backends
import emulator
import numpy as np
import pytest
import reference
from conftest import NEEDS_COMPILER
from reference import assert_same
from scoring import exact_scores

import deepselect_cupy as ds
from deepselect_cupy._runtime import sources as _sources
from deepselect_cupy._search import plan as _plan

METRICS = pytest.mark.parametrize("metric", ["ip", "cosine", "l2"])
SMALL_GPU = backends.H100._replace(multiprocessors=2)  # each block reads the queries


def scales(random, x, most):
    return x * 10 ** random.uniform(-most, most, (len(x), 1))


def with_outliers(random, x):
    x[::97] *= 1e6
    x[5::97] *= 1e-12
    x[9::97] = 0
    return x


# From standard normal vectors.
KINDS = {
    "normal": lambda random, x: x,
    "positive": lambda random, x: abs(x),
    "offset": lambda random, x: 1000 + x,
    "one city": lambda random, x: 48.85 + 0.01 * x[:, :2],
    "clustered": lambda random, x: 100 * x[random.integers(0, 5, len(x))] + x,
    "near-duplicates": lambda random, x: x[random.integers(0, 9, len(x))] * (1 + 1e-4 * x),
    "duplicates": lambda random, x: x[random.integers(0, len(x) // 20, len(x))],
    "scaled vectors": lambda random, x: scales(random, x, 6),
    "scaled dimensions": lambda random, x: scales(random, x.T, 5).T.copy(),
    "outliers": with_outliers,
    "tiny": lambda random, x: 1e-12 * x,
    "huge": lambda random, x: 1e15 * x,
}


def vectors(backend, kind, dimension=50):
    random = np.random.default_rng(0)
    count, keys = (70, 20_003) if backend.name == "gpu" else (4, 903)
    x = np.float32(KINDS[kind](random, random.standard_normal((keys + count // 2, dimension))))
    return x[-count:], x[:keys]  # half of the queries are in the corpus


def direct_scores(backend, queries, corpus, metric):
    """Held to the accuracy that docs/knn.md states."""
    options = {"metric": metric, "sorted": False}
    with backends.fused("dense"):
        scores = backend.call(ds.knn, queries, corpus, len(corpus), **options).values
    exact = exact_scores(queries, corpus, metric)
    size = {"ip": exact_scores(abs(queries), abs(corpus), "ip"), "cosine": 2, "l2": exact}[metric]
    assert (abs(scores - exact) <= (corpus.shape[1] + 3) * 2.0**-24 * size).all()
    assert metric != "cosine" or abs(scores).max() <= 1
    return scores


def assert_filtered_rightly(backend, queries, corpus, k, metric):
    scores = direct_scores(backend, queries, corpus, metric)
    wanted = reference.topk(scores, k, sorted=True, largest=metric != "l2")
    with backends.replaced(_plan, _LEAST_CANDIDATES=0):  # so that a small corpus overflows too
        assert_same(backend.call(ds.knn, queries, corpus, k, metric=metric), wanted)
    assert_same(backend.call(ds.knn, queries, corpus, k, metric=metric), wanted)
    assert_same(backend.search(corpus, metric, queries, k), wanted)


@METRICS
@pytest.mark.parametrize("kind", KINDS)
def test_any_data(filtering, kind, metric):
    assert_filtered_rightly(filtering, *vectors(filtering, kind), 10, metric)


@pytest.mark.parametrize("dimension", [1, 33, 300, 1030])
def test_any_dimension(filtering, dimension):
    queries, corpus = vectors(filtering, "positive", dimension)
    for metric in ("cosine", "l2") if filtering.name == "gpu" else ("l2",):
        assert_filtered_rightly(filtering, queries[:9], corpus[: 300_000 // dimension], 3, metric)


@pytest.mark.parametrize("count", [3, 17])
def test_vectors_too_long_for_sixteen_queries_in_a_block(kernels, count):
    """More than sixteen queries go to wgmma on Hopper."""
    assert _plan._mma_sizes(8200, backends.H100) == [8]
    x = np.float32(
        np.random.default_rng(0).standard_normal((900 if kernels.name == "gpu" else 300, 8200))
    )
    with backends.fused("sized"):
        assert_filtered_rightly(kernels, x[:count], x, 3, "l2")


@METRICS
@pytest.mark.parametrize("kind", ["normal", "duplicates", "outliers"])
def test_one_warp_rescores_a_short_list(kernels, kind, metric):
    with backends.fused("sized"), backends.replaced(_plan, _WARP_QUERIES=0):
        assert_filtered_rightly(kernels, *vectors(kernels, kind, 70), 10, metric)


@pytest.mark.gpu
@METRICS
def test_many_queries_on_few_vectors_as_in_k_means(metric):
    x = np.float16(np.random.default_rng(0).standard_normal((3000, 72)))
    assert_filtered_rightly(backends.Gpu(), x, np.resize(x[::2], (4500, 72)), 1, metric)


def test_cosine_at_any_finite_scale(filtering):
    random, (queries, corpus) = np.random.default_rng(1), vectors(filtering, "normal")
    scaled = (np.float32(scales(random, x, 30)) for x in (queries, corpus))
    assert_filtered_rightly(filtering, *scaled, 10, "cosine")


@METRICS
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8"])
def test_float32_queries_on_any_corpus(filtering, dtype, metric):
    queries, corpus = vectors(filtering, "normal", 52)
    offset = 128 * (dtype == "uint8")
    corpus = (offset + (30 * corpus).clip(-128, 127)).astype(dtype)
    assert_filtered_rightly(filtering, offset + 30 * queries, corpus, 10, metric)


def at_the_edge():
    """A query, and a corpus whose last vector wins, though float16 ranks it far behind others.

    The winner has the first half of the dimensions, where it and the query lose almost half a unit
    in the last place. The others have the second half, where both gain as much.
    """
    down, up = 1 + 2.0**-11 - 2.0**-20, 1 + 2.0**-11 + 2.0**-20
    query, corpus = np.float32([[down] * 32 + [up] * 32]), np.zeros((1200, 64), np.float32)
    query[0, 0] += 2.0**-10
    corpus[: 200 : backends.SAMPLE_STEP, 32:], corpus[-1, :32] = up, down
    return query, corpus


@METRICS
def test_at_the_edge_of_the_bound(filtering, metric):
    assert_filtered_rightly(filtering, *at_the_edge(), 1, metric)
    assert filtering.call(ds.knn, *at_the_edge(), 1, metric=metric).indices == 1199


@NEEDS_COMPILER
@METRICS
def test_half_the_bound_would_lose_the_winner(tmp_path, metric):
    planted = shutil.copytree(_sources.FOLDER, tmp_path / "planted") / "search" / "bound.cuh"
    planted.write_text(planted.read_text("utf-8").replace("1.125f * error_", "0.5625f * error_"))
    backend = backends.Emulator(emulator.Device(backends.H100, tmp_path / "planted"))
    with backends.fused("sized"):
        assert backend.call(ds.knn, *at_the_edge(), 1, metric=metric).indices == 0


@METRICS
@pytest.mark.parametrize("kind", ["normal", "near-duplicates"])
def test_the_same_in_any_batch_and_workspace(backend, kind, metric):
    queries, corpus = vectors(backend, kind)
    direct_scores(backend, queries, corpus, metric)
    whole = backend.call(ds.knn, queries, corpus, 20, metric=metric)
    with backends.fused("sized"):
        for rows, room in (
            (2, None),
            (slice(1, 3), None),
            (slice(None), 40 * len(corpus) + 80_000),
        ):
            got = backend.call(
                ds.knn, queries[rows], corpus, 20, metric=metric, workspace_bytes=room
            )
            assert_same(got, [part[rows] for part in whole])


@NEEDS_COMPILER
@pytest.mark.parametrize(
    ("kind", "metric"),
    [("normal", "ip"), ("normal", "cosine"), ("offset", "l2"), ("nan", "l2"), ("padded", "cosine")],
)
def test_a_search_reads_the_corpus_once_and_an_index_half(kind, metric):
    random = np.random.default_rng(0)
    corpus = np.float32(KINDS.get(kind, KINDS["normal"])(random, random.normal(size=(4000, 128))))
    corpus[7::50] *= np.nan if kind == "nan" else 1
    corpus[1000:] *= kind != "padded"  # which leaves -0 in half of the elements
    backend = backends.Emulator(device := emulator.Device(SMALL_GPU))
    with backends.fused("sized"):
        backend.call(ds.knn, corpus[:4], corpus, 10, metric=metric, nan_rank="skip")
        assert 1 < device.bytes_read / corpus.nbytes < 1.4

        def search(corpus):
            index, device.bytes_read = ds.Index(corpus, metric=metric), 0
            index.search(corpus[:4], 10)

        backend.call(search, corpus)
    assert 0.5 < device.bytes_read / corpus.nbytes < 0.8


@NEEDS_COMPILER
@pytest.mark.parametrize("metric", ["ip", "cosine"])
def test_data_that_defeats_the_bounds_is_read_once_too(metric):
    """The sample shows that they would not help, and one pass of direct scores answers."""
    random = np.random.default_rng(0)
    corpus = np.float32(100 + random.normal(size=(10_000, 128)))
    backend = backends.Emulator(device := emulator.Device(SMALL_GPU))
    with backends.fused("sized"), backends.replaced(_plan, _LEAST_CANDIDATES=0):
        got = backend.call(ds.knn, corpus[:4], corpus, 10, metric=metric)
        assert 1 < device.bytes_read / corpus.nbytes < 1.5
    with backends.fused("dense"):
        assert_same(got, backend.call(ds.knn, corpus[:4], corpus, 10, metric=metric))
