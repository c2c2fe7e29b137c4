"""The copy that makes rows contiguous, and moves results to their axis."""

import itertools

import numpy as np
import pytest

import deepselect_cupy as ds
from deepselect_cupy._runtime import call, copies


def copied(source, out):
    def operation(own):
        copies.copy(own, own.arrays["source"], own.arrays["out"])
        return own.result("out")

    return call.eager(operation, {"source": source, "out": out}, {}, None)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize("shape", [(3, 70, 131), (1, 2, 4200), (5, 1, 1), (1, 1, 1)])
def test_any_order_of_axes(backend, dtype, shape):
    x = np.random.default_rng(0).integers(0, 250, shape).astype(dtype)
    views = [x.transpose(order) for order in itertools.permutations(range(3))]
    for source in (*views, x[::-1, :, ::2], np.broadcast_to(x[:, :1], shape)):
        found = backend.call(copied, source, out=np.zeros(source.shape, dtype))
        np.testing.assert_array_equal(found, source)


def test_no_axis_flattens(backend):
    x = np.random.default_rng(0).permutation(600).astype(np.float32).reshape(4, 10, 15)
    for a in (x, x.T, x[:, ::2, 3:], x[1, 2, 3, ...]):
        k = min(a.size, 7)
        found = backend.call(ds.array_api.top_k, a, k, axis=None)
        assert found.indices.tolist() == np.argsort(-a, None)[:k].tolist()
