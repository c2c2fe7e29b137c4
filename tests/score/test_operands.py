"""Scores at indices, key masks, and the other operands that trainers and engines bring."""

import re

import backends
import numpy as np
import pytest
import reference
from indexers import FORMATS, Case, within
from reference import assert_same

import deepselect_cupy as ds


def _bits(x):
    return reference.bits(np.ascontiguousarray(x))


def _assert_one_set_of_bits(backend, format, heads, dimension, queries=3, keys=192):
    case = Case(format, 2, queries, keys, heads, dimension, exact=False)
    arguments, options = case.contiguous()
    dense = backend.call(ds.indexer_scores, *arguments, **options)
    case.assert_scores(dense)
    indices = np.random.default_rng(0).integers(0, keys, (2, queries, 77))
    at_indices = backend.call(ds.indexer_scores, *arguments, indices=indices, **options)
    assert (_bits(at_indices) == _bits(np.take_along_axis(dense, indices, 2))).all()
    for page in (64, 1) if format in ("unscaled", "bfloat16") else (64,):
        lengths = np.full((2, queries), keys)
        paged = backend.call(ds.paged_indexer_scores, *case.paged(page), lengths, **case.options)
        assert (_bits(paged) == _bits(dense).reshape(paged.shape)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_contiguous_paged_and_indexed_keys_score_the_same_bits(scorer, format):
    _assert_one_set_of_bits(scorer, format, 12, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [1, 3, 4, 8, 11, 16, 32, 40, 48, 64, 70, 128])
@pytest.mark.parametrize(
    ("format", "dimension"), [("fp8", 128), ("bfloat16", 128), ("unscaled", 208), ("float16", 256)]
)
def test_the_same_bits_for_any_heads(format, heads, dimension):
    _assert_one_set_of_bits(backends.Gpu(), format, heads, dimension, 9, 1024)


@pytest.mark.parametrize("heads", [3, 40])
def test_an_infinite_key_scores_alike_everywhere(scorer, heads):
    q, k = np.ones((1, heads, 16), "float16"), np.ones((16, 16), "float16")
    k[5, 0], table, lengths = np.inf, np.int32([[0]]), np.int32([16])
    for got in (
        scorer.call(ds.indexer_scores, q, k, None),
        scorer.call(ds.indexer_scores, q, k, None, indices=np.arange(16)[None]),
        scorer.call(ds.paged_indexer_scores, q, k[None], None, table, lengths),
    ):
        assert got.tolist() == [[np.inf if key == 5 else 16 * heads for key in range(16)]]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_indices_outside_the_window_or_the_mask(scorer, dtype):
    case, random = Case("fp8", 2, 3, 100, 4, 32), np.random.default_rng(0)
    arguments, options = case.contiguous()
    indices = random.integers(-5, 105, (2, 3, 140)).astype(dtype)
    indices[..., :3] = np.iinfo(dtype).min, np.iinfo(dtype).max, np.int64(2**32 + 20).astype(dtype)
    begin, end, mask = np.int32([10, 0, 50]), np.int32([90, 0, 200]), random.random((2, 100)) < 0.8
    options |= {"begin": begin, "end": end, "key_mask": mask, "indices": indices}
    dense = np.where(within(100, begin, end) & mask[:, None], case.scores, -np.inf)
    wanted = np.take_along_axis(dense, indices.clip(0, 99), 2)
    got = scorer.call(ds.indexer_scores, *arguments, **options)
    np.testing.assert_array_equal(got, np.where(indices == indices.clip(0, 99), wanted, -np.inf))


@pytest.mark.parametrize("format", ["fp8", "bfloat16", "mxfp4"])
@pytest.mark.parametrize("page", [1, 3, 24, 160, 288])
def test_any_page_size(scorer, format, page):
    keys = 576 // page * page
    case, lengths = Case(format, 2, 2, keys, 4, 64), np.int32([keys, 301])
    arguments, end = (*case.paged(page), lengths), lengths[:, None] + [-1, 0]
    scores = scorer.call(ds.paged_indexer_scores, *arguments, **case.options)
    case.assert_scores(scores, within(keys, 0, end))
    got = scorer.call(ds.paged_indexer_topk, *arguments, 50, **case.options)
    assert_same(got, reference.topk(scores, 50, end=end))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights(scorer, dtype):
    case = Case("bfloat16", 2, 3, 64, 5, 32)
    case.weights = case.weights.astype(dtype) / np.array(4, dtype)
    arguments, options = case.contiguous()
    case.assert_scores(scorer.call(ds.indexer_scores, *arguments, **options))
    case.assert_scores(scorer.call(ds.paged_indexer_scores, *case.paged(16), np.full((2, 3), 64)))


def test_mxfp8_queries_without_scales(scorer):
    case = Case("mxfp8", 2, 1, 64, 4, 128)
    case.q.values /= (2.0 ** (case.q.scales - 127.0)).repeat(32, -1)
    arguments, options = case.contiguous()
    case.assert_scores(scorer.call(ds.indexer_scores, *arguments, **options | {"q_scale": None}))
    paged = *case.paged(16), np.int32([64, 64])
    case.assert_scores(scorer.call(ds.paged_indexer_scores, *paged, format="mxfp8"))


def _masked(keys=300):
    """The forbidden keys hold NaN, some allowed ones score -inf, and the last query has few."""
    case, random = Case("float16", 2, 3, keys, 2, 16), np.random.default_rng(0)
    mask = random.random((2, keys)) < np.float32([[0.7], [0.1]])
    mask[0, 64:96] = False
    (q, k, weights), _ = case.contiguous()
    q[..., 0], weights[:] = 1, -abs(weights) - 1
    k[:, ::7, 0], k[~mask] = np.inf, np.nan
    return (
        (q, k, weights),
        {"begin": np.int32([0, 9, 200]), "end": np.int32([keys, 250, 230])},
        mask,
    )


def _among_allowed(scores, mask, windows, k, block_size=1, **options):
    """Ranks are numbers, so NaN is free to stand for the forbidden keys."""
    largest, nan_rank = options.get("largest", True), options.pop("nan_rank", None)
    nan_as = np.inf if (nan_rank == "first") == largest else -np.inf
    ranks = np.where(
        np.isnan(scores), np.nan if nan_rank == "skip" else nan_as, scores.clip(-1e30, 1e30)
    )
    ranks = np.where(mask[:, None], ranks, np.nan).astype("float32")
    windows = {name: np.broadcast_to(bound, scores.shape[:2]) for name, bound in windows.items()}
    return reference.topk(ranks, k, nan_rank="skip", block_size=block_size, **windows, **options)[1]


@pytest.mark.parametrize("nan_rank", [None, "first", "last", "skip"])
@pytest.mark.parametrize(
    "options",
    [{}, {"sorted": True, "largest": False}, {"keep_first": 3, "keep_last": 2}, {"block_size": 4}],
    ids=str,
)
def test_a_forbidden_key_is_never_selected(backend, nan_rank, options):
    arguments, windows, mask = _masked()
    if nan_rank:
        arguments[1][0, np.flatnonzero(mask[0])[20::40]] = np.nan
    scores = backend.call(ds.indexer_scores, *arguments, key_mask=mask, **windows)
    assert (scores.swapaxes(1, 2)[~mask] == -np.inf).all()
    for k in (10, 190):
        given = options | {"nan_rank": nan_rank}
        got = backend.call(ds.indexer_topk, *arguments, k, key_mask=mask, **windows, **given)
        np.testing.assert_array_equal(
            got.indices, _among_allowed(scores, mask, windows, k, **given)
        )


def test_an_allowed_nan_is_marked_or_refused(backend):
    arguments, windows, mask = _masked()
    arguments[1][0, 260 + mask[0, 260:].argmax()] = np.nan
    options = windows | {"key_mask": mask}
    got = backend.call(ds.indexer_topk, *arguments, 9, abort_when_nan_found=False, **options)
    assert (got.indices[..., 0] == 0x3F3F3F3F).tolist() == [[True, False, False], [False] * 3]
    if backend.name != "gpu":
        with pytest.raises(Exception, match="NaN in row 0"):
            backend.call(ds.indexer_topk, *arguments, 9, **options)


@pytest.mark.parametrize("nan_rank", [None, "last"])
def test_a_mask_with_narrow_passes_parts_and_candidates(backend, nan_rank):
    arguments, windows, mask = _masked(40_000)
    scores = backend.call(ds.indexer_scores, *arguments, key_mask=mask, **windows)
    options = windows | {"key_mask": mask, "nan_rank": nan_rank}
    got = backend.call(ds.indexer_topk, *arguments, 50, workspace_bytes=350_000, **options)
    np.testing.assert_array_equal(got.indices, _among_allowed(scores, mask, windows, 50))
    blocks = np.broadcast_to(np.arange(40, dtype="int32"), (2, 3, 40))
    got = backend.call(ds.indexer_topk, *arguments, 50, candidate_blocks=blocks, **options)
    windows["end"] = np.minimum(windows["end"], windows["begin"] + 320)
    np.testing.assert_array_equal(got.indices, _among_allowed(scores, mask, windows, 50))


def test_float8_products_stay_within_their_bound(scorer):
    """Small products follow a large one, and Hopper's tensor cores drop them."""
    q = np.full((1, 1, 128), 1.875, "float8_e4m3fn")
    k = (2.0 ** -np.arange(6.0, -2, -0.5)[:, None].round() * np.full(128, 1.875)).astype(q.dtype)
    q[..., 0] = k[:, 0] = 16
    got = scorer.call(ds.indexer_scores, q.view("u1"), k.view("u1"), None)[0]
    exact = k.astype(float) @ q[0, 0].astype(float)
    assert (abs(got - exact) <= 128 * 2**-12 * exact).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": np.zeros((3, 2), "f4")}, TypeError, "indices has dtype float32"),
        ({"indices": np.zeros(3, int)}, ValueError, "indices has shape (3,); it must be [3, keys]"),
        (
            {"indices": np.zeros((3, 2), int), "candidate_blocks": np.zeros((3, 2), "i4")},
            ValueError,
            "indices and candidate_blocks were both given",
        ),
        ({"key_mask": np.ones(9, "u1")}, TypeError, "key_mask has dtype uint8; it must be bool"),
        (
            {"key_mask": np.ones((3, 9), bool)},
            ValueError,
            "key_mask has shape (3, 9); it must be [9]",
        ),
    ],
)
def test_bad_argument(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ds.indexer_scores(np.ones((3, 2, 8), "f2"), np.ones((9, 8), "f2"), None, **options)
