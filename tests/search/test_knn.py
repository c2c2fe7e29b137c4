"""Vector search, on small integers whose scores are exact, and on real numbers against float64."""

import re

import backends
import numpy as np
import pytest
import reference
from reference import assert_same
from scoring import assert_exact, exact_scores, integers

import deepselect_cupy as ds
from deepselect_cupy._search import scorer as _scorer

# Of |query| * |vector|, or for l2 of the sum of their squares.
TOLERANCE = 2e-6


def sizes(backend):
    return (150, 20_003) if backend.name == "gpu" else (14, 1203)


@pytest.mark.parametrize("metric", ["ip", "l2"])
@pytest.mark.parametrize(
    ("dtype", "dimension"),
    [("float16", 128), ("bfloat16", 200), ("float16", 7), ("float32", 40), ("int8", 21)],
)
def test_small_integers(fusing, metric, dtype, dimension):
    queries, keys = sizes(fusing)
    corpus = integers(keys, dimension, dtype, 1)
    for count in (1, queries):
        assert_exact(fusing, integers(count, dimension, dtype, 2), corpus, 30, metric)


@pytest.mark.parametrize("metric", ["ip", "cosine", "l2"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_real_numbers(backend, metric, dtype):
    random, (count, keys) = np.random.default_rng(0), sizes(backend)
    queries, corpus = (random.standard_normal((n, 72)).astype(dtype) for n in (count, keys))
    corpus[3], queries[2] = 0, corpus[700]
    everything = backend.call(ds.knn, queries, corpus, keys, metric=metric, sorted=False).values
    scale = 1 if metric == "cosine" else 2 * 72
    assert abs(everything - exact_scores(queries, corpus, metric)).max() <= TOLERANCE * scale
    assert metric != "l2" or everything.min() >= 0
    wanted = reference.topk(everything, 20, sorted=True, largest=metric != "l2")
    with backends.fused("sized"):
        assert_same(backend.call(ds.knn, queries, corpus, 20, metric=metric), wanted)
    assert wanted[1][2, 0] == 700


@pytest.mark.parametrize("metric", ["ip", "l2"])
def test_duplicates_and_clusters(fusing, metric):
    count, keys = sizes(fusing)
    queries, corpus = integers(count, 64, "float16", 1), integers(keys, 64, "float16", 2)
    corpus[keys // 2 : keys // 2 + 400] = queries[0]
    assert_exact(fusing, queries, corpus, 50, metric)
    assert_exact(fusing, queries, corpus[:1].repeat(keys, 0), 50, metric)
    assert_exact(fusing, queries, corpus[:20], 50, metric, sorted=False)


@pytest.mark.parametrize("nan_rank", [None, "first", "last"])
def test_nan(fusing, nan_rank):
    queries, corpus = integers(3, 8, "float16", 1), integers(sizes(fusing)[1], 8, "float16", 2)
    options = {"nan_rank": nan_rank, "abort_when_nan_found": False}
    queries[1, 0] = np.nan
    assert_exact(fusing, queries, corpus, 30, "l2", **options)
    corpus[1:400:13, 0] = np.nan  # which the sample misses
    assert_exact(fusing, queries, corpus, 30, "ip", **options)


@pytest.mark.parametrize("slab", [1 << 24, 500])
@pytest.mark.parametrize("metric", ["ip", "l2"])
def test_any_workspace_from_the_least(backend, metric, slab):
    queries, corpus = integers(5, 16, "bfloat16", 1), integers(1510, 16, "bfloat16", 2)
    offsets = {"output_idx_offset": np.arange(5) * 1000}
    with backends.replaced(_scorer, SLAB_POINTS=slab), backends.fused("sized"):
        with pytest.raises(ValueError, match="at least") as refusal:
            backend.call(ds.knn, queries, corpus, 12, metric=metric, workspace_bytes=0)
        least = int(str(refusal.value).split()[-1])
        for room in (least, least + 500, 3 * least, None):
            assert_exact(backend, queries, corpus, 12, metric, room, **offsets)


def test_strided_and_empty_operands(backend):
    queries, corpus = integers(10, 80, "float16", 1), integers(600, 80, "float16", 2)
    for dimensions in (slice(8, 72), slice(1, 65), slice(0, 80, 2), slice(0)):
        assert_exact(backend, queries[::2, dimensions], corpus[::2, dimensions], 9, "l2")
    assert_exact(backend, queries, corpus[::-1], 9, "ip")
    for count, keys, k in ((0, 9, 4), (3, 0, 4), (3, 9, 0)):
        assert_exact(backend, queries[:count], corpus[:keys], k, "l2")


@pytest.mark.parametrize("nan_rank", [None, "last", "skip"])
@pytest.mark.parametrize("share", [0.7, 0.01])
def test_a_masked_vector_is_no_element(fusing, nan_rank, share):
    count, keys = sizes(fusing)
    queries, corpus = integers(count // 2, 24, "float16", 1), integers(keys, 24, "float16", 2)
    mask = share > np.random.default_rng(0).random((keys, len(queries))).T
    mask[:, 0], mask[2], corpus[0] = False, False, np.nan
    for own in (mask, mask[0]):
        options = {"mask": own, "nan_rank": nan_rank, "idx_oob_fill_value": -1}
        got = fusing.call(ds.knn, queries, corpus, 20, **options)
        scores = np.where(own, exact_scores(queries, corpus, "ip"), np.nan).astype(np.float32)
        wanted = reference.topk(scores, 20, sorted=True, nan_rank="skip", idx_oob_fill_value=-1)
        np.testing.assert_array_equal(got.indices, wanted[1])
        np.testing.assert_array_equal(got.values, wanted[0])


def test_one_query_and_transposed_operands(fusing):
    queries, corpus = integers(5, 24, "float16", 1), integers(sizes(fusing)[1], 24, "float16", 2)
    for metric in ("ip", "l2"):
        assert_exact(fusing, np.asfortranarray(queries), corpus, 9, metric)
        assert_exact(fusing, queries, np.asfortranarray(corpus), 9, metric)
    wanted = ds.knn(queries, corpus, 9)
    assert_same(fusing.call(ds.knn, queries[3], corpus, 9), [part[3] for part in wanted])


@pytest.mark.parametrize("metric", ["ip", "l2"])
def test_more_neighbours_than_a_tuned_kernel_selects(fusing, metric):
    keys = 100_003 if fusing.name == "gpu" else 6003
    queries, corpus = integers(2, 8, "float16", 1), integers(keys, 8, "float16", 2)
    assert_exact(fusing, queries, corpus, 4097, metric)


def test_a_nan_score_is_named_as_one():
    corpus = np.float32([[0, 0], [np.nan, 1]])
    with pytest.raises(ValueError, match="row 0 of queries and row 1 of corpus"):
        ds.knn(corpus[:1], corpus, 1)


VECTORS = np.zeros((4, 8), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"queries": VECTORS[None]}, ValueError, "queries has shape (1, 4, 8); it must be [quer"),
        ({"mask": np.ones(5, bool)}, ValueError, "mask has shape (5,); it must be [4] or [4, 4]"),
        ({"mask": np.ones(4, "u1")}, TypeError, "mask has dtype uint8"),
        (
            {"corpus": VECTORS[:, 1:]},
            ValueError,
            "corpus has shape (4, 7); it must be [vectors, 8]",
        ),
        (
            {"queries": VECTORS.astype("f2")},
            TypeError,
            "queries has dtype float16, and corpus float32",
        ),
        ({"queries": VECTORS.astype("i8")}, TypeError, "queries has dtype int64"),
        ({"k": -1}, ValueError, "k is -1"),
        ({"metric": "dot"}, ValueError, """metric is 'dot'; it must be "ip", "cosine" or "l2\""""),
        ({"largest": False}, TypeError, "largest is no option"),
        ({"workspace_bytes": 1e9}, TypeError, "workspace_bytes is a float"),
    ],
)
def test_bad_argument(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ds.knn(**{"queries": VECTORS, "corpus": VECTORS, "k": 2} | arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("keys", "metric", "dtype"),
    [(10_000_000, "ip", "f2"), (10_000_000, "l2", "f4"), (40_000_000, "l2", "f2")],
)
def test_millions_of_vectors_in_bounded_memory(keys, metric, dtype):
    cupy = pytest.importorskip("cupy")
    random = cupy.random.default_rng(0)
    queries, corpus = (random.integers(-9, 9, (n, 32), "int8").astype(dtype) for n in (1024, keys))
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        values, indices = ds.knn(queries, corpus, 100, metric=metric)
    assert pool.total_bytes() - values.nbytes - indices.nbytes <= 512e6
    for row in (0, 777):
        query = queries[row]
        terms = corpus * query if metric == "ip" else -((corpus - query) ** 2)
        wanted = ds.topk(terms.sum(1, "f4"), 100, sorted=True)
        assert (indices[row] == wanted.indices).all()
        assert (abs(values[row]) == abs(wanted.values)).all()
