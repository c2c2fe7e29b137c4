"""Skipped NaN, kept columns, blocks and raw indices."""

import backends
import inputs
import numpy as np
import pytest
import reference
from reference import assert_same
from scoring import integers, operands, paged_operands, stored

import deepselect_cupy as ds

N = 9001
BEGIN, END = np.array([0, 5, 3000, 9, 0, 70]), np.array([N, N - 3, 3009, 9, N, N])
RULES = [
    {"abort_when_nan_found": False},
    *({"nan_rank": rank} for rank in ("first", "last", "skip")),
]


def with_nans(dtype, n=N):
    """Rows with few, nearly only, and no NaN, and one whose zeros differ in sign."""
    x = np.stack([inputs.row(kind, n, dtype) for kind in ("normal", "few values") * 3])
    x[0, [1, n // 2, n - 1]], x[1, 40:-40], x[4, :] = np.nan, -np.nan, np.nan
    x[5] = np.where(np.random.default_rng(0).random(n) < 0.5, 0.0, -0.0)
    return x


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_skipped_nan_leaves_a_row_short(path, dtype):
    for by_rank in (False, True):
        path.check(
            with_nans(dtype),
            300,
            nan_rank="skip",
            sorted=by_rank,
            largest=by_rank,
            begin=BEGIN,
            end=END,
        )


@pytest.mark.parametrize("how", ["ragged", "ragged-cluster", "sm_90"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: str(*rule.values()))
@pytest.mark.parametrize(
    ("dtype", "block_size"),
    [("bfloat16", 1), ("float32", 1), ("bfloat16", 8), ("float32", 2), ("float16", 128)],
)
def test_kept_columns_and_blocks(backend, how, rule, dtype, block_size):
    options = {"block_size": block_size, "begin": BEGIN, "end": END, **rule}
    with backend.planned(how):
        backend.check(with_nans(dtype), 40, keep_first=3, keep_last=11, sorted=True, **options)
        backend.check(
            with_nans(dtype), 40, keep_last=40 * (block_size == 1), largest=False, **options
        )


@pytest.mark.parametrize(("dtype", "n"), [("float32", 50), ("bfloat16", 1025), ("float32", 1500)])
@pytest.mark.parametrize("block_size", [1, 8])
def test_many_short_rows(backend, dtype, n, block_size):
    """They get blocks of a few warps."""
    x = np.tile(with_nans(dtype, n), (12, 1))
    options = {"block_size": block_size, "nan_rank": "skip", "keep_first": 2}
    backend.check(x, 10, sorted=True, begin=np.arange(len(x)) % 5, **options)
    backend.check(x, 300, **options)


@pytest.mark.parametrize("rule", RULES[1:], ids=lambda rule: str(*rule.values()))
@pytest.mark.parametrize("block_size", [1, 2])
def test_the_general_path(backend, rule, block_size):
    rows = slice(0, 2) if backend.name == "emulator" else slice(None)
    options = {"keep_first": 7, "keep_last": 2, "begin": BEGIN[rows], "end": END[rows], **rule}
    backend.check(with_nans("float32")[rows], 4200, sorted=True, block_size=block_size, **options)


@pytest.mark.parametrize("k", [64, 4200])
def test_raw_indices_are_those_before_the_page_table(backend, k):
    x, raw = with_nans("float32")[:3], np.zeros((3, k + 1), np.int32)
    table = np.random.default_rng(0).integers(0, 999, (3, 100), np.int32)
    options = {"end": END[:3], "begin": BEGIN[:3], "output_idx_offset": np.array([1, -9, 2**31])}
    options |= {
        "idx_oob_fill_value": -1,
        "nan_rank": "last" if k > 64 else None,
        "abort_when_nan_found": False,
    }
    got = backend.topk(x, k, output_raw_idx=raw[:, 1:], page_table=table, page_size=64, **options)
    assert_same(got, reference.topk(x, k, page_table=table, page_size=64, **options))
    np.testing.assert_array_equal(
        raw[:, 1:], reference.topk(x, k, indices_type="int32", **options)[1]
    )
    assert not raw[:, 0].any()


def test_merging_skips_nan(backend):
    x, raw = with_nans("bfloat16", 700), np.zeros((6, 100), np.int64)
    ids = np.tile(np.arange(700), (6, 1))
    got = backend.call(ds.merge_topk, x, ids, 100, nan_rank="skip", output_raw_idx=raw)
    assert_same(got, reference.topk(x, 100, nan_rank="skip"))
    np.testing.assert_array_equal(raw, got.indices)


@pytest.mark.parametrize("numbers", [10, 900])
def test_a_search_skips_nan(fusing, numbers):
    queries, corpus = integers(3, 8, "float32", 0), integers(1000, 8, "float32", 1)
    corpus[numbers:, 0], raw = np.nan, np.zeros((3, 30), np.int64)
    got = fusing.call(ds.knn, queries, corpus, 30, nan_rank="skip", output_raw_idx=raw)
    want = reference.topk(queries @ corpus.T, 30, sorted=True, nan_rank="skip")
    np.testing.assert_array_equal([got.indices, raw], [want[1]] * 2)


@pytest.mark.parametrize(
    "options", [{"keep_first": 4, "keep_last": 9}, {"block_size": 8, "keep_last": 1}]
)
def test_the_indexer_takes_them_too(backend, options):
    q, k, weights, scale = operands(3, 700, 2)
    arguments, window = (
        (stored(q), stored(k), weights),
        {"begin": np.array([0, 3, 9]), "end": np.array([700, 650, 12])},
    )
    scores = backend.call(ds.indexer_scores, *arguments, k_scale=scale, **window)
    with backends.fused("sized"):
        got = backend.call(ds.indexer_topk, *arguments, 20, k_scale=scale, **window, **options)
    assert_same(got, reference.topk(scores, 20, **window, **options))
    paged, *_ = paged_operands(2, 1, 3, 2)
    every = backend.call(ds.paged_indexer_topk, *paged, 3 * 64).values
    got = backend.call(ds.paged_indexer_topk, *paged, 20, **options)
    assert_same(got, reference.topk(every, 20, end=paged[4].ravel(), **options))


X = np.zeros((2, 100), np.float32)
OUT = np.zeros((2, 8), np.int32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keep_first": 5, "keep_last": 4}, ValueError, "their sum must be at most topk, 8"),
        ({"keep_first": -1}, ValueError, "keep_first is -1"),
        ({"keep_last": 1.0}, TypeError, "keep_last is a float"),
        ({"block_size": 12}, ValueError, "power of two"),
        ({"block_size": 256}, ValueError, "block_size is 256"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"output_raw_idx": OUT[:, :7]}, ValueError, "output_raw_idx has shape"),
        ({"output_raw_idx": X[:, :8].copy()}, TypeError, "output_raw_idx has dtype"),
        ({"output_raw_idx": OUT, "output_idx": OUT}, ValueError, "overlaps output_raw_idx"),
        ({"output_raw_idx": OUT, "idx_oob_fill_value": 2**40}, ValueError, "idx_oob_fill_value"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ds.topk(X, 8, **options)
    assert not OUT.any()


def test_only_selections_by_column_keep_columns():
    with pytest.raises(TypeError, match="keep_first is no option"):
        ds.knn(X, X, 1, keep_first=1)
