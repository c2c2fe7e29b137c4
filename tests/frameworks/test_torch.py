"""`deepselect_cupy.torch.topk` against `torch.topk`."""

import numpy as np
import pytest

import deepselect_cupy as ds

torch = pytest.importorskip("torch")

from deepselect_cupy.torch import topk  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def distinct(*shape, device, dtype=torch.float32):
    order = torch.randperm(torch.Size(shape).numel(), generator=torch.Generator().manual_seed(0))
    return order.view(shape).to(device, dtype)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8]
)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_equals_the_original(device, dtype, dim):
    x = distinct(5, 7, 6, device=device, dtype=dtype)
    for largest in (True, False):
        ours, theirs = topk(x, 3, dim, largest), torch.topk(x, 3, dim, largest)
        assert type(ours) is type(theirs) and ours.values.is_contiguous()
        assert torch.equal(ours.values, theirs.values) and torch.equal(ours.indices, theirs.indices)


def test_nan_is_the_largest_and_ties_go_to_the_lowest_index(device):
    x = torch.tensor([0.0, torch.nan, -0.0, torch.inf, 0.0], device=device)
    assert topk(x, 5).indices.tolist() == [1, 3, 0, 2, 4]
    assert topk(x, 5, largest=False).indices.tolist() == [0, 2, 4, 3, 1]


def test_scalars_and_empty_results(device):
    assert topk(torch.tensor(2.5, device=device), 1).values.tolist() == 2.5
    assert topk(distinct(3, 4, device=device), 0, 0).indices.shape == (0, 4)


def test_a_tensor_or_symbol_as_k_and_out(device):
    x = distinct(4, 30, device=device)
    out = x.new_empty(0), x.new_empty(0, dtype=torch.int64)
    assert topk(x, torch.tensor(3), out=out).indices is out[1]
    assert torch.equal(out[1], x.topk(3).indices)

    class Tenth(torch.nn.Module):
        def forward(self, x):
            return topk(x, x.shape[1] // 10).indices

    program = torch.export.export(Tenth(), (x,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    wider = distinct(4, 50, device=device)
    assert torch.equal(program.module()(wider), wider.topk(5).indices)


def test_bad_arguments(device):
    x = distinct(3, 4, device=device)
    for arguments, message in (((5,), "k is 5"), ((1, 2), "dim is 2"), ((1.0,), "k is a float")):
        with pytest.raises((TypeError, ValueError), match=message):
            topk(x, *arguments)
    with pytest.raises(TypeError, match="input is a list"):
        topk([1.0], 1)


def test_opcheck_and_gradients(device):
    x = distinct(4, 9, device=device, dtype=torch.float64).requires_grad_()
    for dim in (0, -1):
        torch.library.opcheck(torch.ops.deepselect_cupy.topk, (x, 3, dim, True, True))
    assert torch.autograd.gradgradcheck(lambda t: topk(t, 3, 0).values.square(), x)


def test_torch_func_and_forward_mode(device):
    x = distinct(2, 9, device=device, dtype=torch.float64)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        ours, theirs = (jacobian(lambda t, f=f: f(t, 3).values)(x) for f in (topk, torch.topk))
        assert torch.equal(ours, theirs)
    assert torch.autograd.gradcheck(
        lambda t: topk(t, 3).values, x.requires_grad_(), check_forward_ad=True
    )


def test_vmap(device):
    x = distinct(4, 5, 6, device=device)
    for dim in (0, -1):
        ours, theirs = (torch.vmap(f, 1)(x, k=2, dim=dim) for f in (topk, torch.topk))
        assert all(map(torch.equal, ours, theirs))


def test_compiles_whole_with_dynamic_shapes(device):
    def loss(select, x):
        values, indices = select(2 * x, 5)
        return (values * indices).sum()

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x: loss(topk, x), fullgraph=True, dynamic=True, backend=backend)
    for n in (50, 70):
        x = distinct(3, n, device=device).requires_grad_()
        ours, theirs = (torch.autograd.grad(y, x)[0] for y in (compiled(x), loss(torch.topk, x)))
        assert torch.equal(ours, theirs)


@pytest.mark.gpu
def test_cuda_graph():
    device = "cuda"
    for dtype, k, dim in ((torch.float32, 64, 1), (torch.int64, 5000, 1), (torch.float32, 2, 0)):
        x = torch.zeros(3, 100_000, dtype=dtype, device=device)
        topk(x, k, dim)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ours = topk(x, k, dim)
        x.copy_(distinct(*x.shape, device=device))
        graph.replay()
        assert all(map(torch.equal, ours, torch.topk(x, k, dim)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.(trace|script)")
@pytest.mark.parametrize("dim", [0, 1])
def test_jit_trace_follows_a_k_that_comes_from_the_shape(device, dim):
    def select(x):
        return topk(x, x.shape[0] // 5, dim)

    traced = torch.jit.trace(select, distinct(10, 20, device=device))
    x = distinct(30, 25, device=device)
    assert all(map(torch.equal, traced(x), torch.topk(x, 6, dim)))


def test_sizes_may_be_numpy_integers(device):
    x = distinct(4, 9, device=device)
    assert torch.equal(topk(x, np.int32(3), np.int64(0)).indices, torch.topk(x, 3, 0).indices)
    assert torch.equal(ds.topk(x, np.int64(3), sorted=True).indices, torch.topk(x, 3).indices)
    found = ds.knn(x, x, np.int64(2), metric="l2", workspace_bytes=np.int64(1 << 24))
    assert found.indices[:, 0].tolist() == [0, 1, 2, 3]
