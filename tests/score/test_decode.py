"""Decode steps, whose scorer keeps the rows' histograms for the select on Hopper."""

import backends
import numpy as np
import pytest
import reference
from indexers import Case
from reference import assert_same

import deepselect_cupy as ds
from deepselect_cupy._score import gpu as _gpu

AS_ENGINES_DO = {
    "return_value": False,
    "indices_type": "int32",
    "idx_oob_fill_value": -1,
    "nan_rank": "last",
}


def test_rows_of_at_most_k_need_no_scores(scorer):
    """Their pages do not exist, and the others' results are as ever."""
    case, k = Case("fp8", 5, 2, 192, 4, 32, exact=False), 70
    lengths = np.int32([k, k + 1, 0, 192, 3])
    q, cache, weights, table = case.paged(16)
    scores = scorer.call(ds.paged_indexer_scores, q, cache, weights, table, lengths)
    table[[0, 2, 4]] = -1
    got = scorer.call(ds.paged_indexer_topk, q, cache, weights, table, lengths, k, **AS_ENGINES_DO)
    seen = lengths[:, None] + [-1, 0]
    assert_same(got, reference.topk(scores, k, end=seen, **AS_ENGINES_DO))


def step(batch, next_n, longest, width=None, heads=32, format="fp8", seed=0):
    """The arguments of a call on the GPU, and its options. Sequences share the pages at random."""
    cupy, random = pytest.importorskip("cupy"), np.random.default_rng(seed)
    queries = Case(format, batch, next_n, 64, heads, 128, exact=False)
    cache = Case(format, 1, 1, 32768, 1, 128, exact=False).paged(64)[1]
    q, _, weights, _ = queries.paged(64)
    table = random.integers(0, len(cache), (batch, (width or longest) // 64), np.int32)
    lengths = (longest * random.random(batch) ** 2).astype(np.int32)
    lengths[batch // 2] = longest
    options = {n: cupy.asarray(x) if n == "q_scale" else x for n, x in queries.options.items()}
    return [*map(cupy.asarray, (q, cache, weights, table, lengths))], options


def wanted(arguments, k, operands=None, **options):
    """`topk` on the scores."""
    cupy, (q, *_, lengths) = pytest.importorskip("cupy"), arguments
    scores = ds.paged_indexer_scores(*arguments, **operands or {}, fill=False)
    seen = lengths[:, None] + cupy.arange(1 - q.shape[1], 1, dtype="int32")
    return ds.topk(scores, k, end=seen.reshape(scores.shape[:-1]), **options)


def assert_same_on_gpu(got, want):
    assert_same(*(ds.TopK(*(x if x is None else x.get() for x in top)) for top in (got, want)))


# The select has clusters of 16 or 8 for one row or several, or a block for each. The last three
# take two launches of the scorer, a launch for outliers, and a narrow pass.
SHAPES = [
    (1, 1, 131072),
    (3, 2, 70_016),
    (33, 1, 40_000),
    (9, 8, 9024),
    (130, 1, 30_016),
    (600, 1, 4096),
    (76, 1, 1 << 20),
    (100, 3, 9024, 1 << 20),
]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("gain", [1, 0, 1e-8, 1e4])
def test_results_are_those_of_topk_on_the_scores(shape, gain):
    """The gains make all scores equal, or too small or large for float16."""
    arguments, _ = step(*shape)
    arguments[2] *= gain
    for k, options in (2048, AS_ENGINES_DO), (300, {"sorted": True, "largest": False}):
        got = ds.paged_indexer_topk(*arguments, k, **options)
        assert_same_on_gpu(got, wanted(arguments, k, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "heads"), [("fp8", 64), ("bfloat16", 5), ("mxfp4", 128)])
@pytest.mark.parametrize("rows", [1, 1.6, 5, 1000])
def test_any_workspace(format, heads, rows):
    """One that holds a single row of scores has no room for its histogram."""
    arguments, operands = step(6, 2, 20_032, heads=heads, format=format)
    room = {"workspace_bytes": int(rows * (4 * 20_032 + 512))}
    got = ds.paged_indexer_topk(*arguments, 4096, **operands, **room)
    assert_same_on_gpu(got, wanted(arguments, 4096, operands))


def _apart(x, axis):
    """The same values, twice as far apart along an axis."""
    return x.repeat(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]


# Each changes one thing about the usual layout, for which the scorer has a kernel of its own.
UNUSUAL = {
    "usual": lambda a: {},
    "two queries": lambda a: {"q": a["q"].repeat(2, 1), "weights": a["weights"].repeat(2, 0)},
    "many queries": lambda a: {"q": a["q"].repeat(40, 1), "weights": a["weights"].repeat(40, 0)},
    "fewer heads": lambda a: {"q": a["q"][:, :, :29], "weights": a["weights"][:, :29]},
    "heads apart": lambda a: {"q": _apart(a["q"], 2)},
    "weights apart": lambda a: {"weights": _apart(a["weights"], 1)},
    "half weights": lambda a: {"weights": _apart(a["weights"].astype("float16"), 1)},
    "no weights": lambda a: {"weights": None},
    "no scales": lambda a: {"kv_cache": (a["kv_cache"][..., :128] % 64).copy()},
    "table apart": lambda a: {"block_table": _apart(a["block_table"], 1)},
    "table rows": lambda a: {"sequences": a["context_lens"] % 5},
    "wide lengths": lambda a: {"context_lens": a["context_lens"].astype("int64") << 32},
}


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("change", UNUSUAL)
def test_the_kernel_for_the_usual_layout_agrees_with_the_general_one(change, heads):
    names = "q", "kv_cache", "weights", "block_table", "context_lens"
    arguments = dict(zip(names, step(5, 1, 9024, heads=heads)[0], strict=True))
    arguments |= UNUSUAL[change](arguments)
    got = ds.paged_indexer_topk(**arguments, topk=512)
    with backends.replaced(_gpu, USUAL=[]):
        assert_same_on_gpu(got, ds.paged_indexer_topk(**arguments, topk=512))


@pytest.mark.gpu
def test_slots_and_raw_indices():
    arguments, _ = step(20, 1, 30_016)
    paged = AS_ENGINES_DO | {"page_table": arguments[3], "page_size": 64}
    columns = wanted(arguments, 512, **AS_ENGINES_DO).indices
    raw = columns * 0
    got = ds.paged_indexer_topk(*arguments, 512, output_raw_idx=raw, **paged)
    assert_same_on_gpu(got, wanted(arguments, 512, **paged))
    assert (raw == columns).all()


@pytest.mark.gpu
@pytest.mark.parametrize("nan_rank", ["first", "last", None])
def test_nan_in_some_rows(nan_rank):
    arguments, _ = step(8, 1, 30_016)
    arguments[1][:3, :3] = 0x7F  # three keys in each of three pages
    options = {"nan_rank": nan_rank, "abort_when_nan_found": False, "return_value": False}
    got = ds.paged_indexer_topk(*arguments, 512, **options)
    assert_same_on_gpu(got, wanted(arguments, 512, **options))


@pytest.mark.gpu
def test_graphs_on_several_streams_do_not_disturb_each_other():
    """Their blocks then start at any time, and a histogram may be cleared late."""
    cupy, runs = pytest.importorskip("cupy"), []
    for seed, shape in enumerate([(1, 1, 65536), (12, 1, 20_032), (12, 1, 20_032), (90, 2, 8192)]):
        arguments, _ = step(*shape, seed=seed)
        want = wanted(arguments, 2048, **AS_ENGINES_DO).indices
        got = ds.paged_indexer_topk(*arguments, 2048, **AS_ENGINES_DO).indices
        differs = got ^ want
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            for _ in range(3):
                ds.paged_indexer_topk(*arguments, 2048, output_idx=got, **AS_ENGINES_DO)
                got ^= want
                differs |= got
            runs.append((stream, stream.end_capture(), differs, arguments, got, want))
    for stream, graph, *_ in runs * 200:
        graph.launch(stream)
    cupy.cuda.Device().synchronize()
    assert not any(differs.any() for _, _, differs, *_ in runs)


@pytest.mark.gpu
def test_lengths_and_tables_that_change_while_the_scorer_starts():
    """A select lets its successor start early, and here it writes that one's arguments."""
    cupy = pytest.importorskip("cupy")
    arguments, _ = step(8, 1, 30_016)
    *_, table, lengths = arguments
    random, scores = np.random.default_rng(0), cupy.zeros((8, 1 << 20), "float32")
    busy = cupy.zeros((64, 1 << 20), "float32")
    for _ in range(20):
        pages = cupy.asarray(random.random((8, 512), np.float32))
        scores[:] = 0
        scores[cupy.arange(8), cupy.asarray(random.integers(0, 30_016, 8))] = 1
        for _ in range(30):  # so that the host gets ahead
            ds.topk(busy, 1)
        if random.random() < 0.5:
            ds.topk(scores, 1, output_idx=lengths[:, None], return_value=False)
        else:
            ds.topk(pages, table.shape[1], output_idx=table, return_value=False, sorted=True)
        got = ds.paged_indexer_topk(*arguments, 512)
        assert_same_on_gpu(got, wanted(arguments, 512))
