"""The three places where a test's NumPy arrays can be selected from, behind one interface."""

import contextlib
from unittest import mock

import numpy as np
import reference

import deepselect_cupy as ds
from deepselect_cupy import _gpu, _gpu_scores, _host, _host_scores, _plan, _planner
from deepselect_cupy._plan import H100, Limits, Tuning

GPUS = {
    "sm_80": Limits(80, 108, 166912, 1),
    "sm_86": Limits(86, 84, 101376, 1),
    "sm_89": Limits(89, 128, 101376, 1),
    "sm_90": H100,
    "sm_100": Limits(100, 148, 232448, 16),
    "sm_120": Limits(120, 170, 101376, 8),
}


def _threads(problem, least):
    return max(-(-least // 32) * 32, _plan.least_threads(problem))


def _short(vectors, cluster):
    def tune(problem):
        each = _plan.share(problem, cluster)
        threads = _threads(problem, max(-(-each // vectors), 128 if cluster > 1 else 1))
        return Tuning("short_rows", threads, vectors, cluster, lookahead=1500, resident=2 * cluster)

    return tune


def _long(vectors, cluster, spare):
    def tune(problem):
        threads = _threads(problem, 64)
        capacity = -(-(problem.need + threads * vectors + spare) // 4) * 4
        return Tuning("long_rows", threads, vectors, cluster, 1500, capacity, 16, 2 * cluster)

    return tune


# Small tunings, with which rows of PATH_COLUMNS reach every part of the kernels.
PATHS = {
    "registers": _short(8, 1),
    "registers-cluster-3": _short(4, 3),
    "registers-cluster-8": _short(1, 8),
    "registers-cluster-16": _short(2, 16),
    "streamed": _long(4, 1, 400),
    "streamed-cluster": _long(2, 2, 400),
    "streamed-tight": _long(1, 1, 0),
}
PATH_COLUMNS = 20_000


def memory_of(x):
    """All bytes of the array that `x` is a view of."""
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x.reshape(-1, order="A").view(np.uint8)


class Host:
    name = "host"

    def call(self, function, *arguments, **options):
        return function(*arguments, **options)

    def topk(self, x, k, **options):
        return self.call(ds.topk, x, k, **options)

    @contextlib.contextmanager
    def planned(self, how):
        """Plans by the name of one of PATHS or GPUS."""

        def plan(problem, _):
            return _plan.build(
                problem, PATHS[how](problem) if how in PATHS else _planner.tune(problem, GPUS[how])
            )

        with (
            mock.patch.object(_planner, "plan", plan),
            mock.patch.object(_gpu, "_launches", _gpu._launches.__wrapped__),
        ):
            yield self

    def check(self, x, k, **options):
        """Selects into poisoned buffers with a margin, and holds every byte to the reference."""
        wanted = reference.topk(x, k, **options)
        buffers = {}
        for name, want in zip(("output_val", "output_idx"), wanted, strict=True):
            if want is not None:
                buffers[name] = np.empty((*want.shape[:-1], k + 3), want.dtype)
                buffers[name].view(np.uint8)[...] = 0xA5
        before = memory_of(x).copy()
        self.topk(
            x, k, **options, **{name: buffer[..., 1 : k + 1] for name, buffer in buffers.items()}
        )
        for name, want in zip(("output_idx", "output_val"), reversed(wanted), strict=True):
            if want is not None:
                got = buffers[name] if name == "output_idx" else reference.bits(buffers[name])
                np.testing.assert_array_equal(got[..., 1 : k + 1], want.view(got.dtype), name)
                assert (got[..., [0, -2, -1]].copy().view(np.uint8) == 0xA5).all(), (
                    f"{name}'s margin"
                )
        assert np.array_equal(memory_of(x), before), "the input was written"


class Emulator(Host):
    name = "emulator"

    def __init__(self, device):
        self.device = device

    def call(self, function, *arguments, **options):
        def select(request, addresses):
            _gpu.select(request, addresses, self.device, 0)

        def score(scoring, out):  # as on a GPU without Hopper's tensor cores
            out.numpy()[...] = np.nan
            with mock.patch.object(self.device, "limits", GPUS["sm_80"]):
                _gpu_scores.score(scoring, out, function is ds.indexer_scores, self.device, 0)

        with (
            mock.patch.object(_host, "select", select),
            mock.patch.object(_host_scores, "score", score),
        ):
            return function(*arguments, **options)

    def topk(self, x, k, **options):
        return super().topk(x if x.strides[-1] == x.itemsize else x.copy(), k, **options)


class Gpu(Host):
    name = "gpu"

    def call(self, function, *arguments, **options):
        import cupy

        copies = []

        def upload(array):
            """The same bytes, strides and alignment, ending where an allocation ends."""
            if not isinstance(array, np.ndarray) or not array.size:
                return (
                    cupy.empty(array.shape, array.dtype) if isinstance(array, np.ndarray) else array
                )
            memory = memory_of(array)
            lead = memory.ctypes.data % 16
            copy = cupy.empty(lead + memory.size, np.uint8)[lead:]
            copy.set(memory)
            copies.append((memory, copy))
            start = copy.data + (array.ctypes.data - memory.ctypes.data)
            return cupy.ndarray(array.shape, array.dtype, start, array.strides)

        result = function(
            *map(upload, arguments), **{name: upload(value) for name, value in options.items()}
        )
        for memory, copy in copies:
            memory[:] = copy.get()
        if not isinstance(result, ds.TopK):
            return result.get()
        made = zip(result, ("output_val", "output_idx"), strict=True)
        return ds.TopK(
            *(
                options[name] if name in options else array if array is None else array.get()
                for array, name in made
            )
        )
