import os

import backends
import emulator
import pytest

from deepselect_cupy._runtime import cuda as _cuda

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map
NO_GPU = _cuda.why_no_gpu()
NEEDS_COMPILER = pytest.mark.skipif(not emulator.COMPILER, reason="the emulator needs g++ on Linux")
_MARKS = {"host": (), "emulator": NEEDS_COMPILER, "gpu": pytest.mark.gpu}

if os.environ.get("DEEPSELECT_TEST_UNPOOLED"):  # so that a sanitizer sees where each array ends
    _cuda.require_cupy().cuda.set_allocator(None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and NO_GPU:
        pytest.skip("needs a GPU")


def _backend(name):
    if name == "emulator":
        return backends.Emulator(emulator.Device(backends.H100))
    return backends.Gpu() if name == "gpu" else backends.Host()


@pytest.fixture(
    params=[pytest.param(name, marks=marks) for name, marks in _MARKS.items()], scope="module"
)
def backend(request):
    """Each backend, with the planner's own choices."""
    return _backend(request.param)


@pytest.fixture(
    params=[pytest.param(name, marks=_MARKS[name]) for name in ("emulator", "gpu")], scope="module"
)
def kernels(request):
    """The backends that run the kernels."""
    return _backend(request.param)


def _each_way(on_host, on_kernels):
    return [
        pytest.param((name, how), marks=marks, id=f"{name}-{how}")
        for name, marks in _MARKS.items()
        for how in ([on_host] if name == "host" else on_kernels)
    ]


@pytest.fixture(params=_each_way("sm_90", backends.PATHS))
def path(request):
    """The host, and each path through the kernels on each backend that runs them."""
    name, how = request.param
    with _backend(name).planned(how) as planned:
        yield planned


@pytest.fixture(params=[pytest.param(name, marks=_MARKS[name]) for name in ("host", "gpu")])
def native(request):
    """The backends that users have."""
    return _backend(request.param)


@pytest.fixture(params=_each_way("dense", backends.FUSIONS))
def fusing(request):
    """The host, and each way of selecting from computed scores on the other backends."""
    name, how = request.param
    lists = name == "emulator" and how != "dense"  # there, only the SIMT scorer can
    with backends.fused(how), backends.scored_by("simt" if lists else "wgmma"):
        yield _backend(name)


@pytest.fixture(
    params=[way for way in _each_way("wgmma", backends.SCORERS) if way.id != "emulator-wgmma"],
)
def scorer(request):
    """The host, and each of the indexer's kernels on each backend that runs it."""
    name, how = request.param
    with backends.scored_by(how):
        backend = _backend(name)
        if name == "emulator":  # so few blocks that each gets parts of several units
            backend.device.limits = backend.device.limits._replace(multiprocessors=1)
        yield backend


@pytest.fixture(
    params=[way for way in _each_way("mma", backends.FILTERS) if way.id != "emulator-wgmma"],
)
def filtering(request):
    """The host, and each of the vector search's filters on each backend that runs it."""
    name, how = request.param
    with backends.fused("sized"), backends.filtered_by(how):
        yield _backend(name)
