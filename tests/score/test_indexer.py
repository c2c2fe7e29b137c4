"""The indexer's scores against float64, and its selection against `topk` of those scores."""

import re

import numpy as np
import pytest
import reference
from indexers import Case
from producers import on_both, to_jax, to_torch
from reference import assert_same
from scoring import FLOAT8, assert_scores, operands, paged_operands, stored

import deepselect_cupy as ds

# Heads and dimension. The last two are not whole vectors.
SHAPES = [(32, 128), (64, 128), (3, 20), (17, 131)]


def keys_for(backend):
    return 9001 if backend.name == "gpu" else 601


@pytest.mark.parametrize("dtype", [FLOAT8, "bfloat16"])
@pytest.mark.parametrize(("heads", "dimension"), SHAPES)
@pytest.mark.parametrize("queries", [1, 13])
def test_scores(backend, queries, heads, dimension, dtype):
    n = keys_for(backend)
    q, k, weights, scale = operands(queries, n, heads, dimension, dtype)
    assert_scores(backend.call(ds.indexer_scores, stored(q), stored(k), weights), q, k, weights, 1)
    begin = np.resize([70, 0, -3, 64, 9, n + 1, 300], queries)
    end = np.resize(np.int32([n - 2, 1, n + 9, 128, 2, n + 5, 301]), queries)
    k[:1], k[-1:] = k[1], np.nan if queries == 1 else k[1]
    got = backend.call(
        ds.indexer_scores, stored(q), stored(k), weights, k_scale=scale, begin=begin, end=end
    )
    assert_scores(got, q, k, weights, scale, begin, end)


@pytest.mark.parametrize("dimension", [1, 128])
def test_every_float8_value(scorer, dimension):
    k, q = np.zeros((256, dimension), np.uint8), np.zeros((1, 32, dimension), FLOAT8)
    k[:, 0], q[0, 0, 0], q[0, 1, 0] = np.arange(256), 1, -1
    weights = np.float32([[1, -1] + [0] * 30])
    got = scorer.call(ds.indexer_scores, stored(q), k, weights)
    np.testing.assert_array_equal(got[0], k[:, 0].view(FLOAT8).astype(np.float32))


@pytest.mark.parametrize("dimension", [1, 128])
def test_a_dot_product_of_minus_infinity_counts_as_zero(backend, dimension):
    q, k = np.ones((1, 32, dimension), "bfloat16"), np.zeros((3, dimension), "bfloat16")
    k[:, 0] = -np.inf, np.inf, 2
    got = backend.call(ds.indexer_scores, q, k, np.ones((1, 32), np.float32))
    assert got.tolist() == [[0, np.inf, 64]]


def test_strided_operands(backend):
    q, k, weights, scale = operands(10, 400, 64, 272)
    for dimensions in (slice(16, 144), slice(1, 129), slice(0, 256, 2)):
        views = q[::2, 32:, dimensions], k[::2, dimensions], weights[::2, ::2], scale[::-2]
        got = backend.call(ds.indexer_scores, *map(stored, views[:3]), k_scale=views[3])
        assert_scores(got, *views)


def _identical_keys(q, k, weights, scale):
    k[:], scale[:] = k[0], 1


def _all_negative(q, k, weights, scale):
    weights[:] = -abs(weights)


def _all_zero_relu(q, k, weights, scale):
    q[:], k[:] = abs(q), -abs(k)


def _rising(q, k, weights, scale):
    k[:], weights[:], scale[:] = k[0], abs(weights), np.arange(len(k))


@pytest.mark.parametrize("shaping", [None, _identical_keys, _all_negative, _all_zero_relu, _rising])
@pytest.mark.parametrize("heads", [32, 64, 5])
def test_topk_equals_topk_of_the_scores_at_any_workspace(fusing, heads, shaping):
    n, queries = keys_for(fusing), 39 if fusing.name == "gpu" else 5
    q, k, weights, scale = operands(queries, n, heads, 128 if fusing.name == "gpu" else 2)
    if shaping:
        shaping(q, k, weights, scale)
    # Two requests, each causal, the first with windows shorter than k.
    second = np.arange(queries) >= 2
    window = {
        "begin": np.where(second, 70, 0),
        "end": np.where(second, n - queries, 9) + np.arange(queries),
    }
    arguments = stored(q), stored(k), weights
    scores = fusing.call(ds.indexer_scores, *arguments, k_scale=scale, **window)
    if shaping is _identical_keys:
        assert len(set(scores[-1, 70:-1].tolist())) == 1
    wanted = reference.topk(scores, 100, sorted=True, **window)
    for rows in (None, 1, 3, 14)[: 4 if fusing.name == "gpu" else 3]:
        room = rows and rows * 4 * (n + 31)
        assert_same(
            fusing.call(
                ds.indexer_topk,
                *arguments,
                100,
                k_scale=scale,
                sorted=True,
                workspace_bytes=room,
                **window,
            ),
            wanted,
        )


def test_output_options_hold_across_parts(fusing):
    q, k, weights, _ = operands(5, 300)
    q[3, 7, 9] = np.nan
    arguments = stored(q), stored(k), weights
    options = {
        "sorted_index": True,
        "largest": False,
        "abort_when_nan_found": False,
        "output_idx_offset": np.arange(5) * 10,
        "page_table": np.arange(25, dtype=np.int32).reshape(5, 5),
        "page_size": 64,
        "indices_type": "int32",
    }
    wanted = reference.topk(fusing.call(ds.indexer_scores, *arguments), 9, **options)
    assert wanted[1][3, 0] == reference.NAN_MARK
    buffer = np.full((5, 11), -7, np.int32)
    for room in (2600, 9000):
        outputs = {"workspace_bytes": room, "output_idx": buffer[:, 1:10]}
        assert_same(fusing.call(ds.indexer_topk, *arguments, 9, **outputs, **options), wanted)
        assert (buffer[:, [0, 10]] == -7).all()


@pytest.mark.parametrize("shape", [(), (1,), (5,), (3, 1), (1, 5)])
def test_windows_broadcast_against_the_rows(fusing, shape):
    arguments, options = Case("fp8", 3, 5, 700, 2, 16).contiguous()
    begin = np.random.default_rng(0).integers(0, 300, shape or 1).reshape(shape)
    shared = {"begin": begin, "end": np.asarray(begin + 350)}
    whole = {name: np.broadcast_to(bound, (3, 5)).copy() for name, bound in shared.items()}
    scores = fusing.call(ds.indexer_scores, *arguments, **options, **shared)
    np.testing.assert_array_equal(scores, ds.indexer_scores(*arguments, **options, **whole))
    got = fusing.call(ds.indexer_topk, *arguments, 9, **options, **shared, relative=True)
    assert_same(got, ds.topk(scores, 9, **whole, relative=True))


def test_windows_that_do_not_broadcast_are_refused():
    arguments, options = Case("fp8", 3, 5, 70, 2, 16).contiguous()
    for shape in (3,), (15,), (1, 3, 5):
        with pytest.raises(ValueError, match=r"end has shape .* must be \[3, 5\], or broadcast"):
            ds.indexer_scores(*arguments, **options, end=np.ones(shape, int))


@pytest.mark.parametrize(("queries", "keys", "k"), [(0, 50, 4), (3, 0, 4), (3, 50, 0)])
def test_nothing_to_do(backend, queries, keys, k):
    arguments = [stored(a) for a in operands(queries, keys)[:3]]
    assert backend.call(ds.indexer_scores, *arguments).shape == (queries, keys)
    assert (
        backend.call(ds.indexer_topk, *arguments, k).indices.tolist()
        == [[reference.FILL] * k] * queries
    )


@on_both
@pytest.mark.parametrize("convert", [to_torch, to_jax])
def test_other_libraries_float8(convert, on_gpu):
    q, k, weights, _ = (np.rint(a.astype(np.float32)).astype(a.dtype) for a in operands(3, 500))
    arguments = [convert(a, on_gpu) for a in (q, k, weights)]
    scores, wanted = ds.indexer_scores(*arguments), ds.indexer_scores(q, k, weights)
    assert type(scores) is type(arguments[0]) and scores.tolist() == wanted.tolist()
    assert (
        ds.indexer_topk(*arguments, 7, sorted=True).indices.tolist()
        == reference.topk(wanted, 7, sorted=True)[1].tolist()
    )


Q, K, WEIGHTS, SCALE = operands(4, 100, 2, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, "q has shape (2, 8); it must be [queries, heads, dimension]"),
        ({"q": Q.astype(np.float64)}, TypeError, "q has dtype float64"),
        ({"k": None}, TypeError, "k is a NoneType"),
        ({"k": K.astype("bfloat16")}, TypeError, "k has dtype bfloat16"),
        ({"k": K[:, :4]}, ValueError, "k has shape (100, 4); it must be [keys, 8]"),
        ({"weights": WEIGHTS.T}, ValueError, "weights has shape (2, 4); it must be [4, 2]"),
        ({"k_scale": SCALE[1:]}, ValueError, "k_scale has shape (99,)"),
        ({"end": np.zeros(3, int)}, ValueError, "end has shape (3,)"),
        (
            {"workspace_bytes": 511},
            ValueError,
            "workspace_bytes is 511; for 100 keys it must be at least 512",
        ),
        ({"output_val": WEIGHTS}, ValueError, "output_val overlaps weights"),
        ({"sort": True}, TypeError, "sort is no option"),
        (
            {
                "q": np.where(np.arange(4)[:, None, None] == 3, np.nan, Q).astype(FLOAT8),
                "workspace_bytes": 512,
            },
            ValueError,
            "NaN in row 3",
        ),
    ],
)
def test_bad_argument(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ds.indexer_topk(**{"q": Q, "k": K, "weights": WEIGHTS, "topk": 2} | arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_graph_replays_with_new_lengths(library):
    cupy = pytest.importorskip("cupy")
    arrays = [cupy.asarray(a) for a in paged_operands(4, 2, 200)[0]]
    wanted = ds.paged_indexer_topk(*arrays, 64, sorted=True)
    lengths = arrays[-1].copy()
    arrays[-1].fill(3)
    values, indices = (cupy.zeros_like(a) for a in wanted)
    if library == "torch":
        torch = pytest.importorskip("torch")
        *tensors, out_values, out_indices = (
            torch.from_dlpack(a) for a in (*arrays, values, indices)
        )
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ds.paged_indexer_topk(
                *tensors, 64, sorted=True, output_val=out_values, output_idx=out_indices
            )
        replay = graph.replay
    else:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            ds.paged_indexer_topk(*arrays, 64, sorted=True, output_val=values, output_idx=indices)
            replay = stream.end_capture().launch
            bystander = cupy.full(8 * 200 * 64, 7, np.float32)  # would get a pooled workspace
            stream.synchronize()
    arrays[-1][...] = lengths
    replay()
    assert (indices == wanted.indices).all() and (values == wanted.values).all()
    assert library == "torch" or (bystander == 7).all()


@pytest.mark.gpu
def test_a_million_keys_in_bounded_memory():
    cupy = pytest.importorskip("cupy")
    q, k, weights, _ = (cupy.asarray(stored(a)) for a in operands(8192, 1 << 16))
    k = cupy.tile(k, (16, 1))
    scale = cupy.linspace(1, 2, len(k), dtype=np.float32)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        values, indices = ds.indexer_topk(q, k, weights, 2048, k_scale=scale, sorted=True)
    assert pool.total_bytes() - values.nbytes - indices.nbytes <= 512e6
    some = slice(5, None, 1000)
    wanted = ds.topk(ds.indexer_scores(q[some], k, weights[some], k_scale=scale), 2048, sorted=True)
    assert (indices[some] == wanted.indices).all() and (values[some] == wanted.values).all()
