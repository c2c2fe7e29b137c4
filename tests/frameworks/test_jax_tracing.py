"""Every function inside JAX's transformations."""

import subprocess
import sys

import numpy as np
import pytest
from calls import CALLS, as_lists

import deepselect_cupy as ds

jax = pytest.importorskip("jax")
each_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def devices(request):
    found = jax.devices(request.param)
    with jax.default_device(found[0]):
        yield found


def versions(name):
    """Two sets of arrays, and the same with an axis for the sets."""
    first = [jax.numpy.asarray(a) for a in CALLS[name][1](3, 304)]
    second = [a[::-1] for a in first]
    return first, second, [jax.numpy.stack(pair) for pair in zip(first, second, strict=True)]


def stacked(*results):
    return as_lists(jax.tree.map(lambda *own: np.stack(own), *results))


@each_call
def test_jit_scan_and_shard_map(devices, name):
    function, (first, second, both) = CALLS[name][0], versions(name)
    wanted = stacked(function(*first), function(*second))
    assert as_lists(jax.jit(function)(*first)) == as_lists(function(*first))
    assert as_lists(jax.lax.map(lambda own: function(*own), both)) == wanted
    mesh, spec = jax.sharding.Mesh(devices[:2], "sets"), jax.sharding.PartitionSpec("sets")
    sharded = jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=spec, out_specs=spec)
    assert as_lists(jax.jit(sharded)(*both)) == wanted


@each_call
def test_vmap_over_any_one_argument(devices, name):
    function, (first, second, both) = CALLS[name][0], versions(name)
    for i in range(len(first)):
        axes = tuple(0 if j == i else None for j in range(len(first)))
        found = jax.vmap(function, axes)(*first[:i], both[i], *first[i + 1 :])
        other = function(*first[:i], second[i], *first[i + 1 :])
        assert as_lists(found) == stacked(function(*first), other)


def test_vmap_over_single_rows_is_one_call(devices):
    def draw(row, uniform):
        return ds.sample(row, top_k=5, uniform=uniform), ds.topk(row, 2).indices

    x, uniform = versions("top_k")[2][0], jax.numpy.linspace(0, 0.9, 6).reshape(2, 3)
    mapped = jax.jit(jax.vmap(jax.vmap(draw)))
    assert as_lists(mapped(x, uniform)) == as_lists(draw(x, uniform))
    assert "while" not in mapped.lower(x, uniform).as_text()
    assert as_lists(jax.vmap(draw)(x, uniform[:, 0])) == stacked(*map(draw, x, uniform[:, 0]))


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_vmap_over_windows_that_broadcast(devices, shape):
    q, k, weights, _ = versions("indexer_scores")[0]
    ends = jax.numpy.array([3, 7]).reshape(shape)

    def scores(end):
        return ds.indexer_scores(q, k, weights, end=end)

    assert as_lists(jax.vmap(scores)(ends)) == stacked(*map(scores, ends))


def test_indices_serve_under_grad_and_values_are_refused(devices):
    x = jax.numpy.arange(4.0)
    by_index = jax.grad(lambda a: a[ds.topk(a, 1, return_value=False).indices].sum())
    assert by_index(x).tolist() == [0, 0, 0, 1]
    with pytest.raises(TypeError, match="topk has no derivative"):
        jax.grad(lambda a: ds.topk(a, 1).values.sum())(x)
    scaled = jax.grad(lambda a: (a * ds.topk(jax.lax.stop_gradient(a), 1).values).sum())
    assert scaled(x).tolist() == [3] * 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ds.topk(x, -1), "topk is -1"),
        (lambda x: ds.topk(x, x.argmax()), "topk is a .*Tracer"),
        (lambda x: ds.topk(x, 4, output_val=x + 1), "output_val is read-only"),
        (lambda x: ds.topk(x, 1, stream=0), "stream was given to a traced call"),
        (lambda x: ds.topk(x, 1, indices_type="int64"), "jax_enable_x64"),
        (lambda x: ds.sample(x), "needs seed or uniform"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(function, np.zeros(4, np.float32))


def test_an_error_while_running_reaches_the_caller():
    x = jax.device_put(np.float32([1, np.nan]), jax.devices("cpu")[0])
    with pytest.raises((RuntimeError, ValueError), match="NaN in row 0"):
        jax.jit(lambda a: ds.topk(a, 1).indices)(x).block_until_ready()


def test_a_process_may_end_with_work_queued():
    program = """
import jax, deepselect_cupy as ds
slow = jax.jit(lambda x: ds.topk(jax.lax.fori_loop(0, 30, lambda _, a: a @ a, x), 1))
kept = slow(jax.numpy.eye(900))
slow(jax.numpy.eye(900))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=100)
    assert done.returncode == 0, done.stderr


def test_shards_of_rows(devices):
    mesh, spec = jax.sharding.Mesh(devices, "columns"), jax.sharding.PartitionSpec(None, "columns")

    def body(shard):
        first = jax.lax.axis_index("columns") * shard.shape[1]
        return ds.distributed.topk(shard, 200, first_column=first, group="columns", sorted=True)

    x = versions("top_k")[0][0].round()
    found = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec))(x)
    assert as_lists(tuple(a[:, :200] for a in found)) == as_lists(ds.topk(x, 200, sorted=True))


_LOADS_AND_LEAVES = """
import sys, jax, numpy, deepselect_cupy.jax
program = jax.export.deserialize(sys.stdin.buffer.read())
call, x = jax.jit(program.call), jax.numpy.ones((1500, 1500))
call(x).block_until_ready()
for _ in range(5):
    x = call(x)
"""


def test_a_process_that_only_loads_a_program_can_exit_with_it_queued():
    pytest.importorskip("flatbuffers")  # which jax.export saves with

    def step(x):
        return x * ds.topk(x @ x, 1).values.clip(0, 1)

    ours = jax.export.DisabledSafetyCheck.custom_call("deepselect_cupy")
    program = jax.export.export(jax.jit(step), disabled_checks=[ours])
    saved = program(jax.ShapeDtypeStruct((1500, 1500), "float32")).serialize()
    subprocess.run([sys.executable, "-c", _LOADS_AND_LEAVES], input=saved, check=True, timeout=60)


@pytest.mark.parametrize("spec", [("b", None), (None, "b")], ids=["rows", "columns"])
def test_top_k_keeps_the_rows_sharding_on_an_explicit_mesh(devices, spec):
    from deepselect_cupy.jax import top_k

    explicit, rows = (jax.sharding.AxisType.Explicit,), jax.P(spec[0], None)
    host = np.random.default_rng(0).permutation(64).reshape(4, 16).astype("float32")
    best = np.argsort(-host)[:, :3]
    with jax.set_mesh(jax.sharding.Mesh(devices[:2], "b", explicit)):
        x = jax.device_put(host, jax.P(*spec))
        found, gradient = top_k(x, 3), jax.grad(lambda x: top_k(x, 3)[0].sum())(x)
    assert all(jax.typeof(a).sharding.spec == rows for a in found)
    assert found[1].tolist() == best.tolist()
    assert gradient.tolist() == (host >= np.sort(host)[:, -3:-2]).tolist()


def test_the_probe_for_a_stream_runs_under_a_mesh(devices):
    from deepselect_cupy._runtime import xla

    wanted = xla._probe(devices[0])
    mesh = jax.sharding.Mesh(devices[:2], "b")

    def probe(x):
        assert xla._probe(devices[0]) == wanted
        return x

    jax.shard_map(probe, mesh=mesh, in_specs=jax.P("b"), out_specs=jax.P("b"))(np.zeros(2))
    with jax.set_mesh(mesh):
        jax.jit(probe)(probe(0))
