"""A call's cost follows its windows, and its results do not depend on how it gets there."""

import backends
import emulator
import numpy as np
import pytest
import reference
from conftest import NEEDS_COMPILER
from indexers import Case, within
from reference import assert_same

import deepselect_cupy as ds
from deepselect_cupy._score import scorer as _scorer
from deepselect_cupy._score import tensor_plan
from deepselect_cupy._topk import gpu as _selects

NARROW = 100


def narrow(**more):
    return backends.replaced(_scorer, _LEAST_NARROW=NARROW, **more)


@pytest.mark.parametrize(
    "options", [{}, {"sorted": True, "keep_last": 2}, {"block_size": 4, "nan_rank": "skip"}]
)
def test_a_narrow_pass_takes_the_short_windows(kernels, options):
    (q, k, weights), scale = Case("fp8", 1, 12, 1000, 4, 16).contiguous()
    begin = np.array([[0, 31, 33, 500, 899, 900, 7, 7, 999, 0, 640, 64]])
    lengths = [NARROW, NARROW, NARROW + 1, 0, NARROW + 1, NARROW, 993, 3, 5, -4, 9, NARROW - 1]
    window = {"begin": begin, "end": begin + lengths}
    wanted = reference.topk(
        kernels.call(ds.indexer_scores, q, k, weights, **scale), 8, **window, **options
    )
    with narrow():
        got = kernels.call(
            ds.indexer_topk, q, k, weights, 8, workspace_bytes=9000, **scale, **window, **options
        )
    assert_same(got, wanted)


@pytest.mark.parametrize("workspace", [None, 30_000])
def test_packed_requests_on_both_sides_of_the_break_even(fusing, workspace):
    """With the small workspace, there are two narrow passes."""
    sizes = np.array([3000, 40, 255, 257, 0, 2600])
    (q, k, weights), scale = Case("fp8", 1, 36, sizes.sum(), 2, 16, exact=False).contiguous()
    stops = sizes.cumsum().repeat(6)[None]
    window = {"begin": stops - sizes.repeat(6), "end": stops - np.tile([1, 0], 18)}
    scores = fusing.call(ds.indexer_scores, q, k, weights, **scale)
    scale["workspace_bytes"] = workspace
    with narrow():
        got = fusing.call(ds.indexer_topk, q, k, weights, 1, **scale, **window)
        assert_same(got, reference.topk(scores, 1, **window))
        got = fusing.call(ds.indexer_topk, q, k, weights, 1, **scale, **window, relative=True)
    assert_same(got, reference.topk(scores, 1, **window, output_idx_offset=-window["begin"]))


@pytest.mark.parametrize(
    "longest", [(), (NARROW + 1,), (256,), (257,), (4500,), (NARROW + 1, 4500), (4500,) * 9]
)
def test_a_survey_leaves_no_pass_idle_that_has_a_window(fusing, longest):
    """One window must be enough, even at the edge of its pass. Lists share their blocks."""
    (q, k, weights), scale = Case("fp8", 1, 24, 4600, 2, 16, exact=False).contiguous()
    begin = np.arange(24)[None] * 3
    lengths = np.array([0, *[NARROW] * (23 - len(longest)), *longest])
    window = {"begin": begin, "end": begin + lengths}
    scores = fusing.call(ds.indexer_scores, q, k, weights, **scale)
    with (
        narrow(_LEAST_SURVEYED=0),
        backends.replaced(_selects, _LIST_THREADS=128),
        backends.two_multiprocessors(fusing),
    ):
        got = fusing.call(
            ds.indexer_topk, q, k, weights, 1, workspace_bytes=23_000, **scale, **window
        )
    assert_same(got, reference.topk(scores, 1, **window))


@pytest.mark.parametrize("longest", [NARROW, NARROW + 1, 640])
@pytest.mark.parametrize("options", [{}, {"block_size": 4}, {"sorted": True}])
def test_a_survey_of_a_paged_cache(scorer, longest, options):
    arguments = *Case("fp8", 3, 2, 640, 4, 128, exact=False).paged(64), np.int32([9, 0, longest])
    scores = scorer.call(ds.paged_indexer_scores, *arguments).reshape(6, -1)
    options = options | {"nan_rank": "last"}
    with narrow(_LEAST_SURVEYED=0):
        got = scorer.call(ds.paged_indexer_topk, *arguments, 8, workspace_bytes=6000, **options)
    end = (arguments[-1][:, None] + [-1, 0]).ravel()
    assert_same(got, reference.topk(scores, 8, end=end, **options))


@pytest.mark.gpu
def test_a_replay_never_goes_by_the_survey_of_the_one_before():
    cupy = pytest.importorskip("cupy")
    arrays, _ = Case("fp8", 1, 2048, 1 << 18, 4, 16, exact=False).contiguous()
    operands = [cupy.asarray(x[0]) for x in arrays]
    scores = ds.indexer_scores(*operands)
    ends = cupy.full((4, 2048), 3000, np.int32)
    ends[1, 77], ends[2, 1999], ends[3, ::2], ends[3, 1::4] = 30_000, 1 << 18, 200_000, 20_000
    wanted = [ds.topk(scores, 512, end=end).indices for end in ends]
    end, indices = ends[0].copy(), cupy.empty_like(wanted[0])
    ds.indexer_topk(*operands, 512, end=end, output_idx=indices, return_value=False)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        ds.indexer_topk(*operands, 512, end=end, output_idx=indices, return_value=False)
        graph, wrong = stream.end_capture(), cupy.zeros((), np.int64)
        for which in np.random.default_rng(0).integers(4, size=300).tolist():
            end[:], indices[:] = ends[which], -1
            graph.launch(stream)
            wrong += (indices != wanted[which]).sum()
        assert wrong.get() == 0


@pytest.mark.parametrize(("batch", "queries"), [(9, 2), (2, 150)])
def test_more_units_than_one_launch_takes(kernels, batch, queries):
    case = Case("fp8", batch, queries, 32, 2, 16)
    lengths = np.arange(batch) * 29 % 200
    with backends.replaced(tensor_plan, MAX_UNITS=2):
        got = kernels.call(ds.paged_indexer_scores, *case.paged(16), lengths)
        case.assert_scores(got, within(32, 0, lengths[:, None] + np.arange(1 - queries, 1)))
        case.assert_scores(
            kernels.call(ds.indexer_scores, *case.contiguous()[0], k_scale=case.k.scales)
        )


def test_a_thousand_sequences_most_of_them_empty(kernels):
    case, lengths = Case("fp8", 1100, 1, 16, 2, 16), np.zeros(1100, np.int32)
    lengths[[0, 127, 128, 700, 1023, 1024, 1099]] = 16, 1, 5, 9, 16, 2, 7
    if kernels.name == "emulator":
        kernels = backends.Emulator(emulator.Device(backends.H100._replace(multiprocessors=1)))
    got = kernels.call(ds.paged_indexer_scores, *case.paged(16), lengths)
    case.assert_scores(got, within(16, 0, lengths[:, None]))


@NEEDS_COMPILER
def test_only_live_and_listed_keys_are_read():
    q, cache, weights, table = Case("fp8", 2, 1, 2048, 1, 128).paged(64)
    wide, lengths = np.pad(table, ((0, 0), (0, 1 << 14))), np.int32([2048, 100])

    def keys_read(**options):
        device = emulator.Device(backends.H100._replace(multiprocessors=1))
        call = backends.Emulator(device).call
        call(ds.paged_indexer_scores, q, cache, weights, wide, lengths, fill=False, **options)
        return device.bytes_read / cache.shape[-1]

    assert 2148 < keys_read() < 1.2 * 2148
    assert 160 < keys_read(candidate_blocks=np.arange(20, dtype=np.int32).reshape(2, 10) % 10) < 320


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["wgmma", "mma"])
def test_one_graph_serves_any_lengths_of_a_wide_table(how):
    cupy = pytest.importorskip("cupy")
    q, cache, weights, _ = map(
        cupy.asarray, Case("fp8", 300, 1, 64, 32, 128, exact=False).paged(64)
    )
    random = np.random.default_rng(0)
    table = cupy.asarray(random.integers(0, len(cache), (300, 1 << 14), np.int32))
    lengths, indices = cupy.zeros(300, np.int32), cupy.empty((300, 512), np.int32)
    arguments, options = (q, cache, weights, table, lengths), {"return_value": False}
    with backends.scored_by(how):
        ds.paged_indexer_topk(*arguments, 512, output_idx=indices, **options)
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            ds.paged_indexer_topk(*arguments, 512, output_idx=indices, **options)
            graph = stream.end_capture()
        for most in (9000, 1 << 20, 0, 450_000):
            lengths.set(random.integers(-5, most + 1, 300, np.int32))
            graph.launch()
            scores = ds.paged_indexer_scores(*arguments, fill=False)
            assert (indices == ds.topk(scores, 512, end=lengths).indices).all()
