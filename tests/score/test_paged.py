"""Paged caches as engines hold them, and candidate blocks."""

import re

import backends
import numpy as np
import pytest
import reference
from indexers import Case, within
from reference import assert_same

import deepselect_cupy as ds


def keys_for(backend):
    return {"gpu": 5120, "host": 2304, "emulator": 256}[backend.name]


def seen_by(lengths, next_n):
    return np.asarray(lengths)[:, None] + np.arange(1 - next_n, 1)


@pytest.mark.parametrize(
    ("format", "page", "heads", "dimension"),
    [
        ("fp8", 16, 4, 128),
        ("fp8", 32, 64, 128),
        ("fp8", 64, 48, 64),
        ("fp8", 128, 16, 256),
        ("fp8", 256, 3, 20),
        ("unscaled", 16, 32, 128),
        ("bfloat16", 16, 4, 128),
        ("bfloat16", 64, 33, 64),
        ("float16", 32, 8, 256),
        ("mxfp4", 64, 32, 128),
        ("mxfp4", 16, 5, 32),
        ("mxfp4", 128, 8, 256),
        ("mxfp8", 64, 16, 128),
    ],
)
def test_pages_of_every_size_and_format(scorer, format, page, heads, dimension):
    keys = keys_for(scorer)
    case = Case(format, 3, 2, keys, heads, dimension)
    lengths = np.int32([keys + 1, 0, keys // 2 + 3])
    arguments, seen = (*case.paged(page), lengths), seen_by(lengths, 2)
    scores = scorer.call(ds.paged_indexer_scores, *arguments, **case.options)
    case.assert_scores(scores, within(keys, 0, seen))
    got = scorer.call(ds.paged_indexer_topk, *arguments, 50, sorted=True, **case.options)
    assert_same(got, reference.topk(scores, 50, sorted=True, end=seen))


@pytest.mark.parametrize("next_n", [*range(1, 9), 41])
def test_lengths_in_each_form(scorer, next_n):
    keys = keys_for(scorer) // 2
    case = Case("fp8", 4, next_n, keys, 64 if scorer.name == "gpu" else 2, 32, exact=False)
    lengths = np.array([keys, 3, -(2**63), keys // 3])
    seen = seen_by(lengths.clip(0), next_n)
    q, cache, weights, table = case.paged(16)
    scores = scorer.call(ds.paged_indexer_scores, q, cache, weights, table, seen)
    case.assert_scores(scores, within(keys, 0, seen))
    wanted, flat = reference.topk(scores, 30, end=seen), q.reshape(-1, *q.shape[2:])
    for arguments, options in (
        ((q, cache[:, :, 0], case.weights, table, lengths), {}),
        ((q, cache, weights, table, lengths), {"workspace_bytes": 3 * (4 * keys + 128)}),
        ((q, cache, weights, table[::-1], seen.ravel()), {"sequences": np.arange(4)[::-1]}),
        ((flat, cache, weights, table, seen.ravel()), {"sequences": np.arange(4).repeat(next_n)}),
    ):
        assert_same(scorer.call(ds.paged_indexer_topk, *arguments, 30, **options), wanted)


def test_bad_pages_and_sequences_are_never_followed(scorer):
    case = Case("fp8", 4, 1, 128, 8, 64)
    q, cache, weights, table = case.paged(16)
    table[0, 1], table[0, 2], table[3, :2] = -1, len(cache), (2**31 - 1, -(2**31))
    sequences, lengths = np.array([0, -1, 2**32 + 2, 3]), np.full(4, 2**40)
    inside = np.ones((4, 1, 128), bool)
    inside[0, :, 16:48] = inside[1:3] = inside[3, :, :32] = False
    arguments = q, cache, weights, table, lengths
    case.assert_scores(
        scorer.call(ds.paged_indexer_scores, *arguments, sequences=sequences), inside
    )
    empty = scorer.call(ds.paged_indexer_scores, q, cache[:0], weights, table, lengths)
    assert (empty == -np.inf).all()


def test_out_and_fill(scorer):
    case, lengths = Case("fp8", 3, 1, 256, 8, 64), np.int32([100, 0, 256])
    arguments, inside = (*case.paged(64), lengths), within(256, 0, lengths)
    for fill, outside in ((True, -np.inf), (False, 7)):
        buffer = np.full((3, 259), 7, np.float32)
        scorer.call(ds.paged_indexer_scores, *arguments, out=buffer[:, 1:257], fill=fill)
        np.testing.assert_array_equal(
            buffer[:, 1:257], np.where(inside, case.scores[:, 0], outside)
        )
        assert (buffer[:, [0, -2, -1]] == 7).all()
    out = np.empty((3, 256), np.float32)
    assert ds.paged_indexer_scores(*arguments, out=out) is out


def among(scores, blocks, size, begin, end, k, **options):
    """Which columns compete, and the top k of those alone."""
    begin, columns = np.broadcast_to(begin, len(scores)), np.arange(scores.shape[1])
    listed = [np.isin((columns - at) // size, own) for at, own in zip(begin, blocks, strict=True)]
    inside = within(len(columns), begin, end) & listed
    return inside, reference.topk(
        np.where(inside, scores, np.nan), k, **options | {"nan_rank": "skip"}
    )


def some_blocks(rows, count, most):
    random = np.random.default_rng(4)
    blocks = np.stack([random.permutation(most + 3)[:count] for _ in range(rows)]).astype(np.int32)
    blocks[:, 1::5], blocks[0, 2], blocks[1, 2] = -1, 2**31 - 1, 2**29
    return blocks


@pytest.mark.parametrize("size", [1, 8, 128])
@pytest.mark.parametrize("options", [{"sorted": True}, {"largest": False, "nan_rank": "last"}])
def test_only_candidate_blocks_compete(scorer, size, options):
    keys = 2 * keys_for(scorer)
    case = Case("fp8", 3, 2, keys, 8, 16)  # with many equal scores
    lengths = np.int32([keys - 3, 0, keys // 4])
    blocks, seen = some_blocks(6, keys // size // 2 + 2, keys // size), seen_by(lengths, 2).ravel()
    options = options | {"output_idx_offset": np.arange(6), "idx_oob_fill_value": -1}
    scores = case.scores.reshape(6, -1).astype(np.float32)
    inside, wanted = among(scores, blocks, size, 0, seen, 90, **options)
    arguments = *case.paged(32), lengths
    listing = {"candidate_blocks": blocks, "candidate_block_size": size}
    got = scorer.call(ds.paged_indexer_topk, *arguments, 90, **listing, **options)
    np.testing.assert_array_equal(got.indices, wanted[1])
    np.testing.assert_array_equal(got.values, wanted[0])
    got = scorer.call(ds.paged_indexer_scores, *arguments, **listing)
    case.assert_scores(got, inside.reshape(3, 2, -1))


@pytest.mark.parametrize(("count", "k"), [(0, 5), (40, 4100), (2100, 50)])
def test_candidate_lists_of_any_length(backend, count, k):
    """On contiguous keys, whose blocks count from each window's start."""
    case, begin, end = Case("bfloat16", 1, 2, 700, 2, 8), np.array([5, 300]), np.array([690, 999])
    blocks = np.full((2, count), -1, np.int32)
    blocks[:, -40:] = some_blocks(2, 40, 70)[:, :count]
    _, wanted = among(case.scores[0].astype(np.float32), blocks, 8, begin, end, k)
    arguments = case.q.items[0], case.k.items[0], case.weights[0], k
    got = backend.call(ds.indexer_topk, *arguments, begin=begin, end=end, candidate_blocks=blocks)
    np.testing.assert_array_equal(got.indices, wanted[1])


@pytest.mark.parametrize(("count", "k"), [(1, 4), (600, 4100)])
def test_relative_indices_among_candidates(backend, count, k):
    """The windows start beyond the length of the list."""
    q, keys = np.ones((2, 1, 8), "float16"), np.ones((11_000, 8), "float16")
    windows = {"begin": np.array([100, 5000]), "end": np.array([9000, 11_000]), "relative": True}
    blocks = np.tile(np.arange(count, dtype=np.int32), (2, 1))
    got = backend.call(ds.indexer_topk, q, keys, None, k, candidate_blocks=blocks, **windows)
    assert (got.indices == np.arange(k)).all()


@pytest.mark.parametrize("nan_rank", ["first", "last", "skip", None])
def test_nan_among_candidates(backend, nan_rank):
    q, k = np.ones((2, 1, 8), "float16"), np.arange(32, dtype="float16")[:, None].repeat(8, 1)
    k[[9, 30]] = np.nan
    options = {"nan_rank": nan_rank, "abort_when_nan_found": False, "sorted": True}
    blocks = np.int32([[-1, 1], [2, -1]])
    got = backend.call(ds.indexer_topk, q, k, None, 10, candidate_blocks=blocks, **options)
    scores = backend.call(ds.indexer_scores, q, k, None)
    wanted = reference.topk(scores, 10, begin=np.array([8, 16]), end=np.array([16, 24]), **options)
    np.testing.assert_array_equal(got.indices, wanted[1])


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["wgmma", "mma"])
def test_a_cache_beyond_4_gb(how):
    cupy = pytest.importorskip("cupy")
    case = Case("fp8", 2, 1, 1024, 32, 128)
    q, pages, weights, table = map(cupy.asarray, case.paged(64))
    cache = cupy.empty((600_000, *pages.shape[1:]), np.uint8)
    cache[-len(pages) :] = pages
    arguments = q, cache, weights, table + (len(cache) - len(pages)), cupy.full(2, 1024)
    with backends.scored_by(how):
        case.assert_scores(ds.paged_indexer_scores(*arguments).get())


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads", "keys"), [(4, 32, 65536), (64, 64, 16384)])
def test_many_calls_in_a_row_are_all_right(batch, heads, keys):
    """A stage of the ring that is refilled too early spoils one row, in few of the calls."""
    cupy = pytest.importorskip("cupy")
    q, cache, weights, _ = map(
        cupy.asarray, Case("fp8", batch, 1, 2048, heads, 128, False).paged(64)
    )
    random, steps = np.random.default_rng(0), []
    for _ in range(4):
        table = cupy.asarray(random.integers(0, len(cache), (batch, keys // 64), np.int32))
        lengths = cupy.asarray(random.integers(2048, keys, batch, np.int32))
        scores = ds.paged_indexer_scores(q, cache, weights, table, lengths).get()
        wanted = reference.topk(scores, 2048, end=lengths.get())[1]
        steps.append(((q, cache, weights, table, lengths), cupy.asarray(wanted)))
    wrong = cupy.zeros((), int)
    for arguments, wanted in steps * 300:
        wrong += (ds.paged_indexer_topk(*arguments, 2048).indices != wanted).any()
    assert wrong == 0


Q, CACHE, WEIGHTS, TABLE = Case("fp8", 3, 2, 64, 2, 128).paged(32)
BLOCKS = np.zeros((6, 1), np.int32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kv_cache": CACHE[..., :68]}, ValueError, "n is 132 bytes (128 of float8_e4m3fn, and a"),
        ({"kv_cache": CACHE[:, :0]}, ValueError, "with at least one key a page"),
        ({"kv_cache": CACHE.reshape(6, 16, 2, 132)}, ValueError, "it must be [blocks, page, 1, n]"),
        ({"kv_cache": np.asfortranarray(CACHE)}, ValueError, "each page must be contiguous"),
        ({"kv_cache": CACHE.view("float16")}, TypeError, "kv_cache has dtype float16"),
        (
            {"format": "mxfp4", "q_scale": np.zeros((3, 2, 2, 8), "u1")},
            ValueError,
            "n is 136 bytes (128 of float4_e2m1fn, and UE8M0 scales)",
        ),
        ({"context_lens": np.zeros(2, int)}, ValueError, "it must be [3, 2] or [3]"),
        (
            {"block_table": TABLE[:2]},
            ValueError,
            "block_table has shape (2, 2); it must be [3, pages]",
        ),
        ({"sequences": np.zeros(6, int)}, ValueError, "sequences has shape (6,); it must be [3]"),
        ({"candidate_blocks": BLOCKS[:3]}, ValueError, "it must be [6, blocks]"),
        ({"candidate_blocks": BLOCKS.astype(int)}, TypeError, "candidate_blocks has dtype int64"),
        ({"candidate_block_size": 6}, ValueError, "candidate_block_size is 6; it must be a power"),
        (
            {"candidate_blocks": BLOCKS, "keep_last": 1},
            ValueError,
            "given with keep_first, keep_last",
        ),
    ],
)
def test_bad_argument(arguments, error, message):
    right = {"q": Q, "kv_cache": CACHE, "block_table": TABLE, "context_lens": np.zeros(3, int)}
    with pytest.raises(error, match=re.escape(message)):
        ds.paged_indexer_topk(weights=WEIGHTS, topk=4, **right | arguments)
