"""The planner and the compiler, for GPUs that need not be here."""

import itertools
import re
import shutil

import pytest
from backends import GPUS
from inputs import DTYPES

from deepselect_cupy import _catalog as _kernels
from deepselect_cupy._score import fusion as _fusion
from deepselect_cupy._score import plan as _score_plan
from deepselect_cupy._topk import plan as _plan
from deepselect_cupy._topk import tuning as _planner
from deepselect_cupy._topk.plan import Kernel, Problem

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


@pytest.mark.parametrize("gpu", GPUS)
def test_every_draw_and_list_fits_its_gpu(gpu):
    limits, compiled = GPUS[gpu], set(_kernels.specialisations())
    problems = [
        Problem(*shape, k, True, draws=True, draws_beyond=k == 4096)
        for *shape, k in itertools.product(DTYPES, ROWS, COLUMNS, (1, 50, 4096))
    ]
    for rows, keys, k in itertools.product((64, 5000), COLUMNS, KS):
        if fusion := _fusion.choose(rows, keys, k, 256, search=True):
            problems.append(Problem("float32", rows, fusion.capacity, k, listed=True))
    for problem in problems:
        plan = _planner.plan(problem, limits)
        assert plan.shared_bytes <= limits.shared_bytes and plan.kernel in compiled, problem


def test_every_scorer_fits_every_gpu_that_runs_it():
    for kernel in _score_plan.scorers():
        gpus = [GPUS["sm_90"]] if _kernels.needs_hopper(kernel) else GPUS.values()
        assert _score_plan.shared_bytes(kernel) <= min(gpu.shared_bytes for gpu in gpus), kernel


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


def some_kernels(family, limits):
    """On Hopper, enough to reach every branch on a constant. Elsewhere one, if it can run there."""
    kernels = [kernel for kernel in _kernels.every_kernel() if kernel.family == family]
    if family in ("short_rows", "long_rows"):
        clustered = limits.max_cluster > 1
        kernels = [
            Kernel(family, "bfloat16", 4, False, False, False),
            Kernel(family, "float16", 1, clustered, False, True),
            Kernel(family, "float32", 4, clustered, True, False),
            Kernel(family, "float32", 2, clustered, True, False, draws=True),
        ]
    if limits.capability != 90:
        # The oldest and the newest stand for those between, in all but the planner's own kernels.
        if limits.capability not in (80, 120):
            return kernels[2:3] if family in ("short_rows", "long_rows") else []
        return [] if _kernels.needs_hopper(kernels[0]) else kernels[-1:]
    if _kernels.needs_hopper(kernels[0]):  # the emulator cannot run them
        return kernels
    seen, some = set(), []
    for kernel in reversed(kernels):
        if not seen >= set(enumerate(kernel)):
            seen |= set(enumerate(kernel))
            some.append(kernel)
    return some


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
            most = 128 if "general" in family or getattr(kernel, "draws", False) else 64
            assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= most
        assert family.encode() in nvrtc.getCUBIN(program)
        nvrtc.destroyProgram(program)


def test_editing_a_header_changes_the_cache_key(tmp_path):
    sources = shutil.copytree(_kernels.SOURCES, tmp_path / "cuda_src")
    options = " ".join(_kernels.options(next(_kernels.specialisations())))
    assert _kernels.digest(sources) in options
    with (sources / "common/keys.cuh").open("a") as header:
        header.write("\n")
    assert _kernels.digest(sources) not in options
