"""The planner and the compiler, for GPUs that need not be here."""

import itertools
import re
import shutil

import pytest
from backends import GPUS
from inputs import DTYPES

from deepselect_cupy import _kernels, _plan, _planner
from deepselect_cupy._plan import Kernel, Problem

ROWS = (1, 7, 8, 16, 17, 31, 37, 57, 67, 133, 265, 600, 5000, 1 << 26)
COLUMNS = (0, 1, 100, 1024, 4097, 16384, 16385, 33000, 65537, 129280, 262145, 1 << 20, 2**31 - 1)
KS = (1, 32, 512, 513, 1500, 2048, 3000, 4096)


@pytest.mark.parametrize("gpu", GPUS)
def test_every_plan_fits_its_gpu(gpu):
    limits, compiled = GPUS[gpu], set(_kernels.specialisations())
    for *shape, by_rank, aligned in itertools.product(
        DTYPES, ROWS, COLUMNS, KS, *[(False, True)] * 2
    ):
        problem = Problem(*shape, by_rank, False, aligned)
        plan = _planner.plan(problem, limits)
        assert plan.shared_bytes <= limits.shared_bytes, problem
        assert plan.geometry.cluster <= limits.max_cluster, problem
        assert plan.blocks == problem.rows * plan.geometry.cluster < 2**31, problem
        assert plan.kernel in compiled, problem


@pytest.mark.parametrize(
    ("rows", "columns", "family", "cluster"),
    [
        (4096, 4096, "short_rows", 1),
        (6, 131072, "short_rows", 16),
        (6, 1 << 20, "long_rows", 16),
        (4096, 131072, "long_rows", 1),
    ],
)
def test_regimes(rows, columns, family, cluster):
    plan = _planner.plan(Problem("bfloat16", rows, columns, 512), _plan.H100)
    assert (plan.kernel.family, plan.geometry.cluster) == (family, cluster)


def test_k_beyond_the_kernels_is_a_clear_error():
    with pytest.raises(ValueError, match=r"topk is 4097.*4096"):
        _planner.plan(Problem("float32", 1, 10_000, 4097), _plan.H100)


def some_kernels(family, limits):
    if family.endswith("scores"):
        runs = family == "plain_scores" or limits.capability == 90
        return [kernel for kernel in _kernels.scorers() if kernel.family == family and runs]
    clustered = limits.max_cluster > 1
    return [
        Kernel(family, "bfloat16", 4, False, False, False),
        Kernel(family, "float16", 1, clustered, False, True),
        Kernel(family, "float32", 4, clustered, True, False),
    ]


@pytest.mark.parametrize(
    ("gpu", "family"),
    [(gpu, family) for gpu in GPUS for family in _kernels.CODE if some_kernels(family, GPUS[gpu])],
)
def test_nvrtc_compiles(gpu, family):
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    for kernel in some_kernels(family, GPUS[gpu]):
        program = nvrtc.createProgram(_kernels.CODE[family], f"{family}.cu", [], [])
        options = [*_kernels.options(kernel), "-ftz=true", "-default-device", "--ptxas-options=-v"]
        if not any(option.startswith("-arch") for option in options):
            options.append(f"-arch={gpu}")
        try:
            nvrtc.compileProgram(program, options)
        finally:
            print(log := nvrtc.getProgramLog(program))
        assert "warning" not in log and "Performance Loss" not in log
        if gpu == "sm_90":  # an array of keys in local memory would halve the speed
            assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 64
        assert family.encode() in nvrtc.getCUBIN(program)
        nvrtc.destroyProgram(program)


def test_editing_a_header_changes_the_cache_key(tmp_path):
    sources = shutil.copytree(_kernels.SOURCES, tmp_path / "cuda_src")
    options = " ".join(_kernels.options(next(_kernels.specialisations())))
    assert _kernels.digest(sources) in options
    with (sources / "keys.cuh").open("a") as header:
        header.write("\n")
    assert _kernels.digest(sources) not in options
