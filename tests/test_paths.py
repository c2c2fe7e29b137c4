"""A small set that reaches every part of the kernels, for the sanitizers: see tests/sanitize."""

import inputs
import numpy as np
import pytest
from backends import PATH_COLUMNS, PATHS
from test_indexer import FLOAT8, assert_scores, operands, paged_operands, stored

import deepselect_cupy as ds
from benchmarks import adversary
from deepselect_cupy import _plan


@pytest.mark.parametrize("how", PATHS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("by_rank", [False, True])
def test_every_part(kernels, how, dtype, by_rank):
    n, k = PATH_COLUMNS, 301
    kinds = ["few values", "ascending", "heavy tail"] + ["normal"] * 5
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
        if how.startswith("streamed"):
            problem = _plan.Problem(dtype, 1, n, k, by_rank)
            plan = _plan.build(problem, PATHS[how](problem))
            rows = np.concatenate([aligned, np.sort(aligned)])
            for too in ("high", "low"):
                kernels.check(adversary.mislead(rows, plan, too), k, sorted=by_rank)


@pytest.mark.parametrize("heads", [32, 64, 3])
@pytest.mark.parametrize("queries", [1, 7])
def test_every_scorer(kernels, heads, queries):
    n = 5001 if kernels.name == "gpu" else 301
    end = np.linspace(n, 0, queries).astype(int)
    for dtype in (FLOAT8, "bfloat16"):
        q, k, weights, scale = operands(queries, n, heads, dtype=dtype)
        got = kernels.call(ds.indexer_scores, stored(q), stored(k), weights, k_scale=scale, end=end)
        assert_scores(got, q, k, weights, scale, 0, end)
    arguments, _, _ = paged_operands(2, queries, 3, heads)
    arguments[3][0, 1:] = -1, 6
    indices = kernels.call(ds.paged_indexer_topk, *arguments, 64, sorted_index=True).indices
    assert (indices[:queries] == np.arange(64)).all()
