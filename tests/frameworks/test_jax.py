"""`deepselect_cupy.jax.top_k` against `jax.lax.top_k`."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from deepselect_cupy.jax import top_k  # noqa: E402

BOTH = (top_k, jax.lax.top_k)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def devices(request):
    found = jax.devices(request.param)
    with jax.default_device(found[0]):
        yield found


def tied(*shape, dtype="float32"):
    return jax.numpy.asarray(np.random.default_rng(0).integers(1, 120, shape), dtype)


def assert_alike(transform, x):
    ours, theirs = (jax.tree.leaves(transform(select)(x)) for select in BOTH)
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype and a.tolist() == b.tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint8"])
def test_eager_and_jit(devices, dtype):
    x = tied(3, 9000, dtype=dtype)
    for k in (0, 40, 5000):
        assert_alike(lambda select, k=k: lambda a: select(a, k), x)
    assert_alike(lambda select: jax.jit(lambda a: select(a + a, 40)[1] * 2), x)


def test_vmap_and_scan(devices):
    x = tied(300, 2, 3)
    assert_alike(lambda select: jax.vmap(jax.vmap(lambda a: select(a, 7), 1), 1), x)
    assert_alike(lambda select: lambda a: jax.lax.map(lambda b: select(b, 7), a.T), x)


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_any_axis(devices, axis):
    x = tied(3, 20, 30, 4)
    assert_alike(lambda select: jax.vmap(lambda a: select(a, 3, axis=axis)), x)
    assert_alike(lambda select: jax.grad(lambda a: select(a, 3, axis=axis)[0].sum()), x)


def test_derivatives(devices):
    x = tied(4, 100)

    def loss(select):
        return lambda a: (select(a, 5)[0] ** 2).sum()

    assert_alike(lambda select: jax.jit(jax.vmap(jax.grad(loss(select)))), x)
    assert_alike(lambda select: jax.hessian(loss(select)), x[0, :9])


def test_shard_map(devices):
    mesh, by_row = jax.sharding.Mesh(devices, "rows"), jax.sharding.PartitionSpec("rows")

    def sharded(select):
        def body(a):
            values, indices = select(a, 6)
            return jax.lax.psum(values, "rows"), indices

        out = jax.sharding.PartitionSpec(), by_row
        return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=by_row, out_specs=out))

    x = tied(4 * len(devices), 500)
    assert_alike(sharded, x)
    assert_alike(lambda select: jax.grad(lambda a: sharded(select)(a)[0].sum()), x)


def test_nan_and_zeros(devices):
    assert top_k(np.float32([-0.0, -np.nan, 0.0, np.inf]), 4)[1].tolist() == [1, 3, 0, 2]


def test_bad_arguments():
    for operand, k, message in (
        (np.zeros(3), 4, "k is 4; it must be from 0 to 3"),
        (1.0, 1, r"operand has shape \(\)"),
        (np.zeros(3, complex), 1, "operand has dtype complex64"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            top_k(operand, k)
