"""A small set that reaches every part of the kernels, for the sanitizers: see tests/sanitize."""

import inputs
import numpy as np
import pytest
from backends import PATH_COLUMNS, PATHS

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
