"""The same data as each library's arrays, on the host or a GPU."""

import importlib

import pytest
import reference

on_both = pytest.mark.parametrize(
    "on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["host", "gpu"]
)


class Bare:
    """A producer from before DLPack 1.0, with nothing but `__dlpack__`."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class Modern:
    def __init__(self, array):
        self.__dlpack_device__, self._array = array.__dlpack_device__, array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


def native(x, on_gpu):
    return importlib.import_module("cupy").asarray(x) if on_gpu else x


def to_torch(x, on_gpu):
    torch = pytest.importorskip("torch")
    if on_gpu and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    tensor = torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
    return tensor.cuda() if on_gpu else tensor


def to_jax(x, on_gpu):
    jax = pytest.importorskip("jax")
    if on_gpu and jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    return jax.device_put(x, jax.devices("gpu" if on_gpu else "cpu")[0])


def as_list(array):
    return (array.get() if hasattr(array, "get") else array).tolist()


def assert_right(result, x, k, **options):
    values, indices = reference.topk(x, k, sorted=True, **options)
    assert as_list(result.indices) == indices.tolist()
    assert as_list(result.values) == values.tolist()
