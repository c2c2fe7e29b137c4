"""Each library's arrays go in without a copy, and the same kind comes out."""

import ctypes
import importlib

import backends
import inputs
import numpy as np
import pytest
from producers import Bare, Modern, assert_right, native, on_both, to_jax, to_torch

import deepselect_cupy as ds
from deepselect_cupy._core import dlpack
from deepselect_cupy._runtime import driver


@on_both
@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize("convert", [native, to_torch, to_jax])
def test_own_kind_comes_back(convert, dtype, on_gpu):
    x, end = inputs.normal((3, 5000), dtype), np.array([5000, 7, 900], np.int32)
    array = convert(x, on_gpu)
    result = ds.topk(array, 20, sorted=True, end=convert(end, on_gpu))
    assert_right(result, x, 20, end=end)
    assert type(result.values) is type(result.indices) is type(array)
    assert result.values.dtype == array.dtype and result.values.device == array.device
    assert str(result.indices.dtype).endswith("int32" if convert is to_jax else "int64")
    assert ds.topk(array, 0).indices.shape == (3, 0)
    assert ds.topk(array[:0], 4).values.shape == (0, 4)


@on_both
@pytest.mark.parametrize("producer", [Bare, Modern])
def test_unknown_producer(producer, on_gpu):
    x = inputs.normal((3, 700), "float32")
    array = native(x, on_gpu)
    out = native(np.zeros((3, 5), np.int32), on_gpu)
    result = ds.topk(producer(array[:, 3:]), 5, sorted=True, output_idx=producer(out))
    assert type(result.values) is type(array)
    assert_right(ds.TopK(result.values, out), x[:, 3:], 5)
    assert_right(ds.topk(producer(array.T), 2, sorted=True), x.T, 2)


@on_both
def test_unknown_producer_of_bfloat16(on_gpu):
    x = inputs.normal((3, 700), "bfloat16")
    assert_right(ds.topk(Modern(to_torch(x, on_gpu)), 5, sorted=True), x, 5)


def test_a_read_only_capsule_is_no_output():
    out = np.zeros((1, 1), np.int64)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="output_idx is read-only"):
        ds.topk(np.ones((1, 3), np.float32), 1, output_idx=Modern(out))


def test_a_copied_capsule_is_an_input_but_no_output():
    class Copying(Modern):
        def __dlpack__(self, **options):
            return super().__dlpack__(**options, copy=True)

    x = np.float32([[1, 3, 2]])
    assert ds.topk(Copying(x), 1).indices.tolist() == [[1]]
    with pytest.raises(ValueError, match=r"output_idx .* was exported as a copy"):
        ds.topk(x, 1, output_idx=Copying(np.zeros((1, 1), np.int64)))


def test_another_major_version_of_dlpack_is_refused():
    class Future(Modern):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            address = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
            ctypes.c_uint32.from_address(address).value = 2
            return capsule

    with pytest.raises(ValueError, match="input cannot be used: it exports DLPack 2"):
        ds.topk(Future(np.ones((1, 3), np.float32)), 1)


def test_masked_elements_are_refused_in_any_argument():
    x = np.float32([[1, 3, 2]])
    assert ds.topk(np.ma.masked_array(x, False), 1).indices.tolist() == [[1]]
    with pytest.raises(ValueError, match="input cannot be used: it has masked elements"):
        ds.topk(np.ma.masked_greater(x, 2), 1)
    with pytest.raises(ValueError, match="end cannot be used: it has masked elements"):
        ds.topk(x, 1, end=np.ma.masked_array([2], True))
    with pytest.raises(ValueError, match="logits cannot be used: it has masked elements"):
        ds.sample(np.ma.masked_greater(x, 2))


@on_both
def test_torch_views_parameters_and_dtypes(on_gpu):
    x = inputs.normal((40, 600), "float32")
    tensor = to_torch(x, on_gpu)
    torch = importlib.import_module("torch")
    result = ds.topk(torch.nn.Parameter(tensor), 5, sorted=True, indices_type=torch.int32)
    assert_right(result, x, 5)
    assert result.indices.dtype == torch.int32 and not result.values.requires_grad
    assert_right(ds.topk(tensor[::3, 1:], 5, sorted=True), x[::3, 1:], 5)
    assert_right(ds.topk(tensor.T, 5, sorted=True), x.T, 5)
    for unusable in (tensor.to("meta"), tensor.to_sparse(), torch._neg_view(tensor)):
        with pytest.raises(ValueError, match="input cannot be used"):
            ds.topk(unusable, 5)


@on_both
def test_libraries_mix_on_one_device(on_gpu):
    x, end = inputs.normal((2, 600), "float32"), np.array([10, 300], np.int32)
    for first, second in (
        (to_torch, native),
        (native, to_torch),
        (to_jax, to_torch),
        (native, to_jax),
    ):
        assert_right(
            ds.topk(first(x, on_gpu), 5, sorted=True, end=second(end, on_gpu)), x, 5, end=end
        )


@on_both
def test_what_jax_cannot_do(on_gpu):
    x = to_jax(inputs.normal((2, 60), "float32"), on_gpu)
    jax = importlib.import_module("jax")
    assert ds.topk(x, 2, indices_type=jax.numpy.int32).indices.dtype == np.int32
    with pytest.raises(ValueError, match="output_idx is read-only"):
        ds.topk(x, 2, output_idx=to_jax(np.zeros((2, 2), np.int32), on_gpu))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        ds.topk(x, 2, indices_type="int64")
    with jax.enable_x64():
        assert ds.topk(x, 2).indices.dtype == np.int64


@pytest.mark.gpu
def test_devices_do_not_mix():
    x, end = inputs.normal((2, 60), "float32"), np.array([10, 30])
    with pytest.raises(ValueError, match=r"end.*the host.*GPU"):
        ds.topk(native(x, True), 2, end=end)
    with pytest.raises(ValueError, match=r"end.*GPU.*the host"):
        ds.topk(x, 2, end=native(end, True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "convert",
    [native, to_torch, to_jax, lambda *a: Bare(native(*a))],
    ids=["cupy", "torch", "jax", "bare"],
)
def test_the_kernel_reads_the_callers_own_memory(convert):
    array = convert(inputs.normal((4, 3000), "float32"), True)
    address = importlib.import_module("cupy").from_dlpack(getattr(array, "_array", array)).data.ptr
    launched = []
    with backends.replaced(driver.gpu(0), launch=lambda _, params, __: launched.append(params)):
        ds.topk(array, 8)
    assert [address.to_bytes(8, "little") in params for params in launched] == [True]
