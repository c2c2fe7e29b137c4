"""Runs the select that follows the paged scorer on any scores, with histograms made here."""

import backends
import numpy as np
import reference

import deepselect_cupy as ds
from deepselect_cupy._core.layout import Layout, Tensor
from deepselect_cupy._topk import gpu as _gpu
from deepselect_cupy._topk import plan as _plan
from deepselect_cupy._topk import planner as _planner

BINS = 4096
BINNED_COLUMNS = 3200  # a block has room for the codes of eight times as many
# The blocks of a cluster, its rows, and the blocks of a second launch's clusters.
SHAPES = {"alone": (1, 1, 3), "cluster-3": (3, 1, 0), "cluster-16": (16, 1, 0), "rows": (7, 3, 0)}


def bins(x):
    """As common/bins.cuh describes them."""
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = (x + np.float32(0)).astype("float16")
        halves = (reference.bits(nearest) - (abs(nearest) > abs(x))).astype(int)
    return np.where(x != x, 0, np.where(halves >> 15, halves, halves ^ 0x7FFF) >> 4)


def histograms(x, end=None, largest=True):
    """A count that overflows carries, as on the GPU."""
    made = np.empty((len(x), BINS // 2), np.uint32)
    for own, row, n in zip(made, x, [x.shape[1]] * len(x) if end is None else end, strict=True):
        counts = np.bincount(bins(row[:n] if largest else -row[:n]), minlength=BINS)
        own[:] = counts[::2] + (counts[1::2] << 16)
    return made


def _tuning(problem, cluster, rows, helper_cluster):
    tuning = backends.ragged(_plan.COUNTED, 2, cluster, rows, helper_cluster)(problem)
    return tuning._replace(method="counted_rows", binned=BINNED_COLUMNS // 4)


def topk(kernels, shape, x, k, counts=None, **options):
    """`x` is float32, in rows of whole vectors."""
    if counts is None:
        counts = histograms(x, options.get("end"), options.get("largest", True))

    def plan(_, *fields):
        problem = _plan.SelectProblem(*fields)
        return _plan.build(problem, _tuning(problem, *SHAPES[shape]))

    def with_counts(x, counts, **options):
        address = counts.ctypes.data if isinstance(counts, np.ndarray) else counts.data.ptr
        given = Tensor(address, Layout.contiguous(counts.shape, "int32", 0))

        def select(call, request):
            _gpu.launch(call, request.on(histograms=given), _plan.SLOTS)

        with backends.replaced(_planner, plan=plan), backends.replaced(_gpu, select=select):
            return ds.topk(x, k, **options)

    return kernels.call(with_counts, x, counts, **options)


def check(kernels, shape, x, k, counts=None, **options):
    got = topk(kernels, shape, x, k, counts, **options)
    reference.assert_same(got, reference.topk(x, k, **options))
