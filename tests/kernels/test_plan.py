"""The planner and the compiler, for GPUs that need not be here."""

import itertools
import re

import pytest
from backends import GPUS
from inputs import DTYPES

from deepselect_cupy._catalog import KERNELS
from deepselect_cupy._core.layout import Layout, Tensor
from deepselect_cupy._runtime import compiler, driver, sources
from deepselect_cupy._runtime.launch import H100, Launch
from deepselect_cupy._sample.plan import selection
from deepselect_cupy._score import plan as _score_plan
from deepselect_cupy._score.formats import FLOAT8
from deepselect_cupy._score.tensor_plan import MAX_HEADS, SM90_PAGED, GatherKernel
from deepselect_cupy._search import plan as _search_plan
from deepselect_cupy._search.operands import Search
from deepselect_cupy._topk import fusion as _fusion
from deepselect_cupy._topk import planner
from deepselect_cupy._topk.plan import (
    ITEM_SIZES,
    LISTS,
    MAX_LIST,
    MERGES,
    SLOTS,
    SORT_ITEMS,
    SelectProblem,
)

ROWS = (1, 7, 8, 16, 17, 31, 37, 57, 67, 133, 265, 600, 5000, 1 << 26)
COLUMNS = (0, 1, 100, 1024, 4097, 16384, 16385, 33000, 65537, 129280, 262145, 1 << 20, 2**31 - 1)
KS = (1, 32, 512, 513, 1500, 2048, 3000, 4096)


@pytest.mark.parametrize("gpu", GPUS)
def test_every_plan_fits_its_gpu(gpu):
    limits, compiled = GPUS[gpu], set(KERNELS)
    # windowed, extended and blocks
    options = [(False,) * 3, (True, False, False), (False, True, False), (True,) * 3]
    for *shape, by_rank, aligned, own in itertools.product(
        DTYPES, ROWS, COLUMNS, KS, *[(False, True)] * 2, options
    ):
        problem = SelectProblem(*shape, by_rank, False, aligned, SLOTS, *own, plain=aligned)
        first = planner.plan(limits, *problem)
        for plan in filter(None, (first, first.helper)):
            cluster = plan.geometry.cluster.value
            assert plan.shared_bytes <= limits.shared_bytes, problem
            assert cluster <= limits.max_cluster and problem.rows * cluster < 2**31, problem
            assert plan.kernel in compiled, problem


@pytest.mark.parametrize("cluster", [1, 2, 8, 16])
def test_every_counted_plan_fits_a_part_of_hopper(cluster):
    limits, compiled = H100._replace(max_cluster=cluster), set(KERNELS)
    for *shape, by_rank, plain in itertools.product(ROWS, COLUMNS, KS, *[(False, True)] * 2):
        problem = SelectProblem(
            "float32", *shape, by_rank, windowed=True, plain=plain, counted=True
        )
        plan = planner.plan(limits, *problem)
        assert plan.kernel.method == "counted_rows" and plan.kernel in compiled, problem
        assert plan.geometry.cluster.value <= cluster, problem


@pytest.mark.parametrize(("rows", "queries"), [(1, 1), (64, 1), (256, 1), (64, 2)])
def test_the_counted_select_fits_beside_its_scorer(rows, queries):
    scorer = GatherKernel(SM90_PAGED, FLOAT8, 128).shared_bytes(queries, 64, counts=True)
    problem = SelectProblem("float32", rows, 163840, 2048, windowed=True, counted=True)
    assert scorer + planner.plan(H100, *problem).shared_bytes + 1024 <= H100.shared_bytes


@pytest.mark.parametrize("gpu", GPUS)
def test_every_draw_list_and_merge_fits_its_gpu(gpu):
    limits, compiled = GPUS[gpu], set(KERNELS)
    problems = [
        SelectProblem(*shape, k, True, epilogue=epilogue)
        for *shape, top_k in itertools.product(DTYPES, ROWS, COLUMNS, (None, 0, 1, 50, 4096))
        for k, epilogue in [selection(top_k, shape[-1])]
    ]
    for rows, keys, k in itertools.product((64, 5000), COLUMNS, KS):
        if fusion := _fusion.choose(rows, keys, k, _fusion.Costs(1, _fusion.LISTED, 0)):
            problems.append(SelectProblem("float32", rows, fusion.capacity, k, epilogue=LISTS))
    for dtype, rows, k in itertools.product(DTYPES, ROWS, KS):
        for columns in (1, 4097, 4 * MAX_LIST // ITEM_SIZES[dtype]):
            problems.append(SelectProblem(dtype, rows, columns, k, epilogue=MERGES))
    for problem in problems:
        plan = planner.plan(limits, *problem)
        assert plan.shared_bytes <= limits.shared_bytes and plan.kernel in compiled, problem


def test_every_scorer_fits_every_gpu_that_runs_it():
    for kernel in _score_plan.kernels():
        gpus = [GPUS["sm_90"]] if sources.needs_hopper(kernel) else GPUS.values()
        gathers = isinstance(kernel, GatherKernel)
        least = kernel.shared_bytes(1, MAX_HEADS) if gathers else kernel.constants()["shared_bytes"]
        assert least <= min(gpu.shared_bytes for gpu in gpus), kernel


@pytest.mark.parametrize("gpu", GPUS)
def test_every_search_fits_its_gpu(gpu):
    limits = GPUS[gpu]
    for rows, dimensions in itertools.product((1, 5, 33, 5000), (1, 300, 768, 2600, 6000, 10**5)):
        queries, corpus = (
            Tensor(0, Layout.contiguous((n, dimensions), "float32", 0)) for n in (rows, 1 << 20)
        )
        search = Search(queries, corpus, "l2")
        plans = [_search_plan.direct(search, 1 << 20, limits)]
        if _search_plan.can_bound(dimensions, limits):
            plans += _search_plan.frame(search), _search_plan.mma_filter(search, 1 << 20, limits)
        for launch, _ in plans:
            assert launch.shared_bytes <= limits.shared_bytes and launch.kernel in KERNELS, launch


@pytest.mark.parametrize(
    ("rows", "columns", "family", "cluster"),
    [
        (4096, 4096, "short_rows", 1),
        (6, 4096, "binned_rows", 1),
        (6, 131072, "binned_rows", 16),
        (6, 1 << 22, "long_rows", 16),
        (4096, 131072, "long_rows", 1),
    ],
)
def test_regimes(rows, columns, family, cluster):
    plan = planner.plan(H100, "bfloat16", rows, columns, 512)
    assert (plan.kernel.method, plan.geometry.cluster.value) == (family, cluster)


@pytest.mark.parametrize(("rows", "launches"), [(1, 1), (112, 1), (113, 2), (2048, 2), (2304, 1)])
def test_only_middling_ragged_batches_take_a_launch_for_outliers(rows, launches):
    plan = planner.plan(H100, *SelectProblem("float32", rows, 1 << 20, 2048, windowed=True))
    assert 1 + bool(plan.helper) == launches


def some_kernels(source, limits):
    """On Hopper, enough to reach every branch on a constant. Elsewhere one, if it can run there."""
    kernels = [
        kernel
        for kernel in KERNELS
        if kernel.source == source
        and (limits.max_cluster > 1 or not kernel.constants().get("clustered"))
    ]
    if limits.capability != 90:
        # The oldest and the newest stand for those between, in all but the planner's own kernels.
        wanted = limits.capability in (80, 120) or "select_rows" in source
        return kernels[-1:] if wanted and not sources.needs_hopper(kernels[0]) else []
    seen, some = set(), []
    for kernel in reversed(kernels):
        settings = getattr(kernel, "settings", enumerate(kernel))
        choices = {(getattr(kernel, "method", ""), *choice) for choice in settings}
        if not seen >= choices:
            seen |= choices
            some.append(kernel)
    return some


def compiled(kernel, gpu):
    """The cubin and the log, with the options that a launch on that GPU compiles with."""
    pytest.importorskip("cupy")
    return compiler.compiled(kernel, GPUS[gpu].capability, "--ptxas-options=-v")


STACK_BYTES = {"direct": 512, "draw": 256, "general": 128, "gather": 128, "sm80_filter": 128}
SOURCES = [name for name in sources.TEXTS if name.endswith(".cu")]


@pytest.mark.parametrize(
    ("gpu", "source"),
    [(gpu, source) for gpu in GPUS for source in SOURCES if some_kernels(source, GPUS[gpu])],
)
def test_nvrtc_compiles(gpu, source):
    for kernel in some_kernels(source, GPUS[gpu]):
        cubin, log = compiled(kernel, gpu)
        assert "warning" not in log and "Performance Loss" not in log, (kernel, log)
        small = getattr(kernel, "sort_items", 0) > SORT_ITEMS  # for GPUs with little shared memory
        if gpu == "sm_90" and not small:  # an array of keys in local memory would halve the speed
            most = next((n for name, n in STACK_BYTES.items() if name in source), 64)
            most *= 4 if getattr(kernel, "extended", False) else 1  # for the rarer options
            most *= 2 if getattr(kernel, "method", "") == "counted_rows" else 1  # and rarer rows
            assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= most, kernel
        assert sources.entry(kernel).encode() in cubin


@pytest.mark.parametrize("source", SOURCES)
def test_this_cuda_version_compiles_and_configures(source):
    """CI also runs it with the oldest CUDA packages that pyproject.toml allows."""
    kernel = some_kernels(source, H100)[0]
    assert sources.entry(kernel).encode() in compiled(kernel, "sm_90")[0]
    config = driver.config(Launch(kernel, 16, 128, 0, 8), 0, H100)
    assert config.attrs[0].value.clusterDim.x == 8
