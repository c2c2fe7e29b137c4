"""A small set that reaches every part of the kernels, for the sanitizers: see tests/sanitize."""

import backends
import counted
import inputs
import numpy as np
import pytest
import reference
from backends import PATH_COLUMNS, PATHS
from gradients import Problem
from indexers import Case, within
from reference import assert_same
from sampling import mixed_batch
from scoring import assert_exact, integers

import deepselect_cupy as ds
from benchmarks import adversary
from deepselect_cupy._score import scorer as _scorer
from deepselect_cupy._search import plan as _search_plan
from deepselect_cupy._topk import general as _general
from deepselect_cupy._topk import gpu as _selects
from deepselect_cupy._topk import plan as _plan
from deepselect_cupy._topk import request as _request


@pytest.mark.parametrize("how", PATHS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("by_rank", [False, True])
def test_every_part(kernels, how, dtype, by_rank):
    n, k = PATH_COLUMNS, 301
    kinds = ["few values", "ascending", "heavy tail", "one coarse bin"] + ["normal"] * 4
    x = np.stack([inputs.row(kind, n + 1, dtype) for kind in kinds])
    x[4, -1] = np.nan
    end = np.array([n + 1] * 5 + [0, 100, n + 1])
    table = np.arange(8 * 300, dtype=np.int32).reshape(8, 300)
    with kernels.planned(how):
        kernels.check(
            inputs.placed(x, 1, 0), k, sorted=by_rank, end=end, abort_when_nan_found=False
        )
        aligned = inputs.normal((1, n), dtype)
        kernels.check(
            aligned, k, sorted=by_rank, page_table=table, page_size=64, indices_type="int32"
        )
        # Finalists that are listed, and that are too many for that; and indices written as vectors.
        kinds = ["plateau at the cut", "denormals", "periodic", "random walk"]
        crowded = np.stack([inputs.row(kind, n, dtype) for kind in kinds])
        bare = {"sorted": by_rank, "return_value": False, "indices_type": "int32"}
        got = kernels.topk(crowded, k - 1, **bare).indices
        np.testing.assert_array_equal(got, reference.topk(crowded, k - 1, **bare)[1])
        if how.startswith("ragged"):
            kernels.check(x, k, sorted=by_rank, end=np.array([n + 1] + [900] * 7), nan_rank="last")
            extended = {"keep_first": 5, "keep_last": 70, "nan_rank": "skip", "sorted": by_rank}
            kernels.check(x[3:], k, begin=end[3:] // 7, end=end[3:], **extended)
            kernels.check(x[3:7], k, begin=end[3:7] // 7, block_size=4, **extended)
        if how.startswith("streamed"):
            problem = _plan.SelectProblem(dtype, 1, n, k, by_rank)
            plan = _plan.build(problem, PATHS[how](problem))
            rows = np.concatenate([aligned, np.sort(aligned)])
            for too in ("high", "low"):
                kernels.check(adversary.mislead(rows, plan, too), k, sorted=by_rank)


@pytest.mark.parametrize("shape", counted.SHAPES)
def test_every_counted_row(kernels, shape):
    """Three rows start afresh: for equal scores, tiny ones, and more than a block can hold."""
    x, end = inputs.normal((6, 30_000), "float32"), np.int32([9000, 100, 3001, 0, 8000, 30_000])
    x[2], x[4] = 1, x[4] * 1e-9
    counted.check(kernels, shape, x, 301, end=end, sorted=shape == "rows")


@pytest.mark.parametrize(
    ("format", "heads", "dimension"), [("fp8", 64, 128), ("bfloat16", 3, 72), ("mxfp4", 32, 128)]
)
def test_every_scorer(scorer, format, heads, dimension):
    n, queries = (2560, 11) if scorer.name == "gpu" else (192, 2)
    case, end = Case(format, 1, queries, n, heads, dimension), np.linspace([n], [9], queries).T
    arguments, options = case.contiguous()
    options["end"] = end = end.astype(int)
    scores = scorer.call(ds.indexer_scores, *arguments, **options)
    case.assert_scores(scores, within(n, 0, end))
    with backends.fused("starved" if heads == 3 else "sized"):
        top = scorer.call(ds.indexer_topk, *arguments, 2, **options)
    assert_same(top, reference.topk(scores, 2, end=end))

    *operands, table = case.paged(32)
    table[0, 1:] = -1
    table[0, 2] = table.size
    blocks = np.tile(np.int32([3, -1, 0, 9, 2, 1, n]), (queries, 1))
    for options in (case.options, case.options | {"candidate_blocks": blocks}):
        top = scorer.call(ds.paged_indexer_topk, *operands, table, np.array([n]), 32, **options)
        assert (top.indices == np.arange(32)).all()

    case, lengths = Case(format, 3, 2, n, heads, dimension), np.int32([n, 9, n // 2 + 1])
    top = scorer.call(ds.paged_indexer_topk, *case.paged(64), lengths, 32, **case.options)
    wanted = reference.topk(case.scores.astype("float32"), 32, end=lengths[:, None] + [-1, 0])
    np.testing.assert_array_equal(top.indices.ravel(), wanted[1].ravel())


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [1, 40])
def test_every_lap_of_the_paged_ring(sequences):
    """Producers write to stages that have been read. 40 sequences take a barrier to schedule."""
    gpu, n = backends.Gpu(), 4096 if sequences == 1 else 128
    case, lengths = Case("fp8", sequences, 1, n, 32, 128), np.full(sequences, n, np.int32)
    wanted = reference.topk(case.scores[:, 0].astype("float32"), 32)
    blocks = np.tile(np.arange(n // 8, dtype=np.int32), (sequences, 1))
    with backends.two_multiprocessors(gpu):
        for options in (case.options, case.options | {"candidate_blocks": blocks}):
            top = gpu.call(ds.paged_indexer_topk, *case.paged(64), lengths, 32, **options)
            assert_same(top, wanted)


@pytest.mark.parametrize("longest", [100, 4900])
def test_every_surveyed_pass(kernels, longest):
    (q, k, weights), options = Case("fp8", 1, 12, 5000, 2, 16).contiguous()
    options["end"] = end = np.array([[0, 9, *[longest] * 10]])
    with (
        backends.fused("sized"),
        backends.scored_by("wgmma" if kernels.name == "gpu" else "simt"),
        backends.replaced(_scorer, _LEAST_SURVEYED=0),
        backends.replaced(_selects, _LIST_THREADS=128),
        backends.two_multiprocessors(kernels),
    ):
        scores = kernels.call(ds.indexer_scores, q, k, weights, **options)
        top = kernels.call(ds.indexer_topk, q, k, weights, 2, **options)
    assert_same(top, reference.topk(scores, 2, end=end))


@pytest.mark.parametrize(("heads", "dimension"), [(64, 128), (3, 20)])
@pytest.mark.parametrize("listed", [0, 70])
def test_every_backward(kernels, heads, dimension, listed):
    """The second shape is not aligned, so it takes `mma.sync` on any GPU."""
    problem = Problem(heads, dimension, 3, 150, listed)
    problem.options["key_mask"] = np.arange(300).reshape(2, 150) % 7 > 0
    problem.check(kernels)
    operands = problem.q, problem.k, problem.weights
    scores = kernels.call(ds.indexer_scores, *operands, **problem.options)
    assert (np.isfinite(scores) == problem.elements()[1]).all()


@pytest.mark.parametrize("how", ["sized", "starved"])
@pytest.mark.parametrize(("dtype", "queries"), [("float16", 130), ("float32", 13), ("float32", 2)])
def test_every_search(kernels, how, dtype, queries):
    queries = queries if kernels.name == "gpu" else min(queries, 13)
    corpus = integers(1501, 72, dtype, 1)
    corpus[600:900] = corpus[0]
    with backends.fused(how):
        assert_exact(kernels, integers(queries, 72, dtype, 2), corpus, 200, "l2")
        assert_exact(kernels, integers(queries, 72, dtype, 2), corpus, 200, "ip")


@pytest.mark.parametrize("indexed", [False, True])
def test_every_filter(filtering, indexed):
    """The search of the index also has a single warp rescore each list."""
    queries, corpus = integers(9, 72, "float32", 2), integers(1501, 72, "float32", 1)
    got = filtering.call(ds.knn, queries, corpus, 20, metric="l2")
    with backends.replaced(_search_plan, _WARP_QUERIES=0):
        got = filtering.search(corpus, "l2", queries, 20) if indexed else got
    assert_same(got, ds.knn(queries, corpus, 20, metric="l2"))


@pytest.mark.parametrize(
    ("dtype", "n"), [("float32", 256), ("float32", 23), ("bfloat16", 8), ("float32", 1000)]
)
def test_tiny_rows(kernels, dtype, n):
    kernels.check(inputs.every_kind(n, dtype), 6, abort_when_nan_found=False)


@pytest.mark.parametrize("n", [3001, 30_001, 50_001])
def test_merges_in_registers_and_behind_a_filter(kernels, n):
    x, indices = inputs.normal((1, n), "bfloat16"), np.arange(n, dtype=np.int32)[None]
    merged = kernels.call(ds.merge_topk, x[:, ::-1].copy(), indices[:, ::-1].copy(), 300)
    assert_same(merged, reference.topk(x, 300))


@pytest.mark.parametrize("share", [1000, 1 << 30])
def test_every_general_stage(kernels, share):
    x = inputs.row("few values", 9001, "float32")[None]
    with backends.replaced(_general, _LEAST_SHARE=share), backends.replaced(_request, MAX_LIST=0):
        for k in (7, 300, 8500):
            merged = kernels.call(ds.merge_topk, x, np.arange(9001)[None], k, sorted=True)
            assert_same(merged, reference.topk(x, k, sorted=True))


@pytest.mark.parametrize(
    ("how", "n"), [("binned-cluster-3", 9001), ("streamed", 9001), ("sm_90", 1001), ("sm_90", 99)]
)
def test_every_draw(kernels, how, n):
    logits, rule = mixed_batch(n, "float16")
    rule["filter_order"], seeds = "joint", np.arange(len(logits))
    with kernels.planned(how):
        tokens = kernels.call(ds.sample, logits, seed=seeds, **rule)
        probs = kernels.call(ds.filter_logits, logits, probs=True, **rule)
        ranks = kernels.call(ds.logprobs, logits[:2], tokens[:2], 3).rank
    assert (tokens == ds.sample(logits, seed=seeds, **rule)).all()
    assert (probs == ds.filter_logits(logits, probs=True, **rule)).all()
    assert (ranks == ds.logprobs(logits[:2], tokens[:2]).rank).all()
