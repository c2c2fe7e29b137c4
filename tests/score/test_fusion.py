"""The fused path's plans, and its recovery, which must do nothing unless a query needs it."""

import functools

import backends
import emulator
import inputs
import numpy as np
import pytest
import reference
from conftest import NEEDS_COMPILER
from reference import assert_same
from scoring import operands, stored

import deepselect_cupy as ds
from deepselect_cupy._topk import fusion as _fusion


@pytest.mark.parametrize("k", [1, 10, 2048, 4096])
def test_prefill_is_fused_and_one_query_is_not(k):
    for query_bytes in (4096, 16384):
        costs = _fusion.Costs(query_bytes * _fusion.PRODUCT, _fusion.LISTED, 1 << 24)
        assert _fusion.choose(512, 1 << 17, k, costs)
        assert not _fusion.choose(1, 1 << 20, k, costs)


@pytest.mark.parametrize(("k", "step"), [(10, 251), (2048, 61)])
def test_sizes_hold_for_shuffled_keys(k, step):
    """The bar's rank in the whole row is the number of keys that pass."""
    fusion = _fusion.sized(k, step)
    passed = fusion.rank + np.random.default_rng(0).negative_binomial(
        fusion.rank, 1 / step, 100_000
    )
    assert k <= passed.min() and passed.max() <= fusion.capacity < 2 * passed.max()


@pytest.mark.parametrize("heads", [32, 64, 2])
@pytest.mark.parametrize("sampled", [1e-3, 1e3], ids=["too many pass", "too few pass"])
def test_a_misleading_sample(kernels, heads, sampled):
    n, queries = (20_001, 37) if kernels.name == "gpu" else (1201, 2)
    q, k, weights, scale = operands(queries, n, heads, 128 if kernels.name == "gpu" else 4)
    scale[:: backends.SAMPLE_STEP] *= sampled
    arguments = stored(q), stored(k), abs(weights)
    with backends.fused("sized"), backends.scored_by("wgmma" if kernels.name == "gpu" else "simt"):
        scores = kernels.call(ds.indexer_scores, *arguments, k_scale=scale)
        got = kernels.call(ds.indexer_topk, *arguments, 60, k_scale=scale)
    assert_same(got, reference.topk(scores, 60))


def test_nan_that_ranks_last_does_not_make_up_for_too_few_numbers(kernels):
    corpus = np.ones((1300, 1), np.float32)
    corpus[:: backends.SAMPLE_STEP], corpus[1 :: backends.SAMPLE_STEP] = np.c_[2:102], np.nan
    with backends.fused("sized"):
        got = kernels.call(ds.knn, corpus[2:3], corpus, 60, nan_rank="last")
    assert_same(got, reference.topk(corpus.T, 60, sorted=True, nan_rank="last"))


@NEEDS_COMPILER
@pytest.mark.parametrize("kind", ["normal", "all equal"])
def test_the_keys_are_read_once_unless_a_query_fails(kind):
    q, keys = (abs(inputs.normal(shape, "float16")) for shape in ((2, 2, 128), (4000, 128)))
    keys, weights = keys if kind == "normal" else np.ones_like(keys), np.ones((2, 2), np.float32)
    reads = {}
    for how in ("sized", "starved"):
        device = emulator.Device(backends.H100)
        with backends.fused(how), backends.scored_by("simt"):
            backends.Emulator(device).call(ds.indexer_topk, q, keys, weights, 300)
        reads[how] = device.bytes_read / (len(q) * keys.nbytes)
    assert reads["sized"] < 1.6 < 2 < reads["starved"]


@pytest.mark.gpu
@pytest.mark.parametrize("function", ["indexer_topk", "knn"])
def test_a_graph_recovers_on_replay(function):
    cupy = pytest.importorskip("cupy")
    if function == "knn":
        keys = cupy.asarray(inputs.normal((1 << 18, 64), "float16"))
        call, sampled = functools.partial(ds.knn, keys[1:70].copy(), keys, 500), keys
    else:
        q, k, weights, sampled = (cupy.asarray(stored(a)) for a in operands(130, 1 << 17))
        call = functools.partial(ds.indexer_topk, q, k, abs(weights), 500, k_scale=sampled)
    with backends.fused("sized"):
        values, indices = call()
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            call(output_val=values, output_idx=indices)
            graph = stream.end_capture()
    for factor in (1, 8, 1 / 64):  # the sample is fair, then too high, then too low
        sampled[:: backends.SAMPLE_STEP] *= factor
        indices.fill(-1)
        graph.launch()
        with backends.fused("dense"):
            wanted = call()
        assert (indices == wanted.indices).all() and (values == wanted.values).all()
