"""The three places where a test's NumPy arrays can be selected from, behind one interface."""

import contextlib
from unittest import mock

import emulator
import numpy as np
import reference

import deepselect_cupy as ds
from deepselect_cupy._runtime import call as _call
from deepselect_cupy._runtime import driver as _driver
from deepselect_cupy._runtime.launch import H100, Limits
from deepselect_cupy._runtime.programs import programs
from deepselect_cupy._score import tensor_plan as _tensor_plan
from deepselect_cupy._search import plan as _search_plan
from deepselect_cupy._topk import fusion as _fusion
from deepselect_cupy._topk import plan as _plan
from deepselect_cupy._topk import planner as _planner
from deepselect_cupy._topk import tiny as _tiny
from deepselect_cupy._topk import tuning as _tunings
from deepselect_cupy._topk.plan import Tuning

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


def _short(vectors):
    return lambda problem: _tunings.short_tuning(problem, vectors)


def _long(vectors, cluster, spare):
    def tune(problem):
        threads = _threads(problem, 64)
        capacity = -(-(problem.need + threads * vectors + spare) // 4) * 4
        return Tuning("long_rows", threads, vectors, cluster, 1500, capacity, 16, 2 * cluster)

    return tune


def _enough(problem, binning):
    """The binning, or the paired one if there is none or it has too few threads to sort."""
    suits = binning and binning.threads >= _plan.least_threads(problem)
    return binning if suits else _plan.paired(problem.dtype)


def _binned(cluster, binning):
    return lambda problem: _tunings.binned_tuning(problem, cluster, _enough(problem, binning))


def ragged(binning, vectors, cluster=1, rows=1, helper_cluster=0):
    def tune(problem):
        own, group = _enough(problem, binning), _plan.divisor(cluster // rows)
        capacity = -(-(problem.need + own.threads * vectors + 400) // 4) * 4
        limits = SOLO_COLUMNS, EIGHT_COLUMNS * (group.value > 8), BORROWING_COLUMNS
        shape = own.threads, vectors, cluster, 1500, capacity, 16, 2 * cluster
        binned = BINNED_COLUMNS * _plan.ITEM_SIZES[problem.dtype] // 16
        tuning = Tuning("ragged_rows", *shape, own, binned, _plan.Ragged(rows, group, *limits))
        if not (helper_cluster and problem.windowed):
            return tuning
        helping = _plan.Helping(OUTLIER_WEIGHT, MOST_OUTLIERS)
        helper = ragged(None, 2, helper_cluster)(problem)._replace(helping=helping, helps=True)
        return tuning._replace(helping=helping, helper=helper)

    return tune


SOLO_COLUMNS, EIGHT_COLUMNS, BORROWING_COLUMNS, BINNED_COLUMNS = 1200, 10_000, 2000, 4608
OUTLIER_WEIGHT, MOST_OUTLIERS = 1, 2
# Small tunings, with which rows of PATH_COLUMNS reach every part of the kernels.
PATHS = {
    "binned": _binned(1, None),
    "binned-small": _binned(1, _plan.SMALL),
    "binned-cluster-3": _binned(3, _plan.LARGE),
    "binned-cluster-16": _binned(16, _plan.ROOMY),
    "registers": _short(8),
    "streamed": _long(2, 1, 400),
    "streamed-cluster": _long(2, 2, 400),
    "streamed-tight": _long(1, 1, 0),
    "ragged": ragged(_plan.SMALL, 2, helper_cluster=3),
    "ragged-cluster": ragged(_plan.ROOMY, 4, 7, 2),
}
PATH_COLUMNS = 20_000


def _tuning(how, problem):
    """Only `topk` has ragged kernels, and few others are extended: some take the nearest path."""
    tuning = PATHS[how](problem)
    if problem.extended and tuning.method == "short_rows" and problem.vectors <= 4096:
        return _short(4)(problem)
    if problem.extended and tuning.method != "ragged_rows":
        shape = (_plan.ROOMY, 4) if tuning.cluster > 1 else (None, 2)
        return ragged(*shape, tuning.cluster)(problem)
    if problem.epilogue != _plan.SLOTS and tuning.method == "ragged_rows":
        return _long(2, tuning.cluster, 400)(problem)
    return tuning


@contextlib.contextmanager
def replaced(module, **values):
    """Changes what plans depend on, and forgets those made with the other values."""
    with mock.patch.multiple(module, **values), mock.patch.dict(programs, clear=True):
        yield


@contextlib.contextmanager
def two_multiprocessors(backend):
    """Plans for so small a GPU that each block takes many turns on a small input."""
    if backend.name == "host":
        yield
        return
    gpu = _driver.current_gpu() if backend.name == "gpu" else backend.device
    with replaced(gpu, limits=gpu.limits._replace(multiprocessors=2, max_cluster=2)):
        yield


SAMPLE_STEP = 13
# Whatever the size of a call: dense, fused as usual, and fused so that most queries need recovery.
FUSIONS = {
    "dense": lambda k: None,
    "sized": lambda k: _fusion.sized(k, SAMPLE_STEP),
    "starved": lambda k: _fusion.Fusion(SAMPLE_STEP, 1 + k // SAMPLE_STEP // 2, 32 + k // 32 * 32),
}


def fused(how):
    return replaced(
        _fusion, choose=lambda queries, keys, k, *_: FUSIONS[how](int(k)) if keys else None
    )


# The indexer's kernels, and what has the planner choose each where it can.
SCORERS = {
    "wgmma": {"WGMMA_CAPABILITY": 90},
    "mma": {"WGMMA_CAPABILITY": 0},
    "simt": {"MAX_HEADS": 0},
}


def scored_by(how):
    return replaced(_tensor_plan, **SCORERS[how])


# The same for the vector search's filters.
FILTERS = {
    "wgmma": {"_WGMMA_QUERIES": 1, "_PREPARING_READS": 0, "PREPARED_BYTES": 1 << 20},
    "mma": {"WGMMA_CAPABILITY": 0},
}


def filtered_by(how):
    return replaced(_search_plan, **FILTERS[how])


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

    def search(self, corpus, metric, *arguments, **options):
        def through_an_index(corpus, *arguments, **options):
            return ds.Index(corpus, metric=metric).search(*arguments, **options)

        return self.call(through_an_index, corpus, *arguments, **options)

    @contextlib.contextmanager
    def planned(self, how):
        """Plans by the name of one of PATHS or GPUS."""

        def plan(_, *fields):
            problem = _plan.SelectProblem(*fields)
            return _plan.build(
                problem,
                _tuning(how, problem) if how in PATHS else _planner.tune(problem, GPUS[how]),
            )

        tiny_k = 0 if how in PATHS else _tiny.MAX_K
        with replaced(_planner, plan=plan), replaced(_tiny, MAX_K=tiny_k):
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
        """The GPU's path, where a kernel may touch only these arrays and what the call makes."""
        self.device.allowed = []
        first, empty = _call.first, np.empty

        def allow(array, writable):  # programs outlive this call, and may keep the function
            self.device.allowed.extend(emulator.regions(array, writable))
            return array

        def on_a_stream(*given):
            library, *_, view = first(*given)
            return library, self.device, 0, None, None, view

        def poisoned(*arguments, **options):
            array = empty(*arguments, **options)
            array.reshape(-1).view(np.uint8)[:] = 0xFB
            return allow(array, True)

        for name, value in (*(("", value) for value in arguments), *options.items()):
            if isinstance(value, np.ndarray):
                allow(value, name in ("output_idx", "output_val", "output_raw_idx", "out"))
        with (
            mock.patch.object(_call, "first", on_a_stream),
            mock.patch.object(np, "empty", poisoned),
        ):
            return function(*arguments, **options)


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
        if isinstance(result, ds.Logprobs | ds.IndexerGrads):
            return result._make(array if array is None else array.get() for array in result)
        if not isinstance(result, ds.TopK):
            return result if isinstance(result, int) else result.get()
        made = zip(result, ("output_val", "output_idx"), strict=True)
        return ds.TopK(
            *(
                options[name] if name in options else array if array is None else array.get()
                for array, name in made
            )
        )
