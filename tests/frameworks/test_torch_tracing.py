"""Every function under torch's compilers, wrappers and modes."""

import io
import subprocess
import sys

import numpy as np
import pytest
from calls import CALLS, as_lists

import deepselect_cupy as ds

torch = pytest.importorskip("torch")
each_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


def tensors(name, rows, n, device):
    return tuple(torch.from_numpy(a).to(device) for a in CALLS[name][1](rows, n))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arrays):
        return self.function(*arrays)


@each_call
def test_compiles_once_for_all_sizes(device, name):
    function = CALLS[name][0]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in (((3, 304), "default"), ((7, 512), "fail_on_recompile")):
        arrays = tensors(name, *sizes, device)
        with torch.compiler.set_stance(stance):
            assert as_lists(compiled(*arrays)) == as_lists(function(*arrays))


@each_call
def test_exports_with_dynamic_sizes(device, name):
    function, small = CALLS[name][0], tensors(name, 3, 304, device)
    large = tensors(name, 7, 512, device)
    dynamic = [
        {i: torch.export.Dim.DYNAMIC for i in range(a.dim()) if a.shape[i] != b.shape[i]}
        for a, b in zip(small, large, strict=True)
    ]
    program = torch.export.export(Calling(function), small, dynamic_shapes=(tuple(dynamic),))
    assert as_lists(program.run_decompositions().module()(*large)) == as_lists(function(*large))


@each_call
def test_opcheck(device, name):
    class Noting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
            if operator.namespace == "deepselect_cupy":
                noted.append((operator, arguments))
            return operator(*arguments, **keywords or {})

    noted, arrays = [], tensors(name, 3, 304, device)
    with Noting():
        CALLS[name][0](*arrays)
    assert noted
    for operator, arguments in noted:
        torch.library.opcheck(operator, arguments)


def test_inductor_writes_the_callers_buffer(device):
    def step(x, buffer):
        ds.topk(2 * x, x.shape[1] // 10, sorted=True, output_idx=buffer[1:], return_value=False)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for n in (50, 70):
        x = tensors("top_k", 3, n, device)[0].requires_grad_()
        compiled(x, buffer := torch.full((4, n // 10), -1, device=device))
        assert buffer.tolist() == [[-1] * (n // 10), *x.topk(n // 10).indices.tolist()]


def test_compiled_draws_are_not_shared():
    def twice(x):
        return ds.sample(x), ds.sample(x)

    first, second = torch.compile(twice, fullgraph=True, backend="aot_eager")(torch.ones(9, 9999))
    assert not torch.equal(first, second)


def test_other_arrays_break_the_graph_and_run():
    x = np.float32([1, 3, 2])
    compiled = torch.compile(lambda t: t + int(ds.topk(x, 1).indices[0]), backend="eager")
    assert compiled(torch.zeros(1)).tolist() == [1]


def test_a_saved_program_runs_in_another_process():
    module = Calling(lambda x: ds.topk(x, 1).indices)
    torch.export.save(torch.export.export(module, (torch.zeros(3),)), saved := io.BytesIO())
    program = (
        "import io, sys, torch, deepselect_cupy.torch\n"
        "saved = torch.export.load(io.BytesIO(sys.stdin.buffer.read()))\n"
        "assert saved.module()(torch.tensor([1.0, 3, 2])).tolist() == [1]"
    )
    subprocess.run([sys.executable, "-c", program], input=saved.getvalue(), check=True)


def test_a_wrapper_is_dispatched_in_any_argument(device):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor as Wrapper

    function, (x, end) = CALLS["topk"][0], tensors("topk", 3, 304, device)
    for arrays in ((Wrapper(x), end), (x, Wrapper(end))):
        assert as_lists(function(*arrays)) == as_lists(function(x, end))
    with pytest.raises(TypeError, match="input is a ndarray; beside a traced tensor"):
        function(x.cpu().numpy(), Wrapper(end))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: torch.jit.trace(f, x),
        lambda f: lambda _: torch.fx.symbolic_trace(f),
        torch.vmap,
        torch.func.functionalize,
        torch.func.jacrev,
    ],
)
def test_other_tracers_are_refused(device, transform):
    with pytest.raises((TypeError, ValueError), match=r"^input |cannot record topk"):
        transform(lambda x: ds.topk(x, 2).values)(torch.ones(3, 4, device=device))


@pytest.mark.parametrize("name", ["output_val", "output_idx", "output_raw_idx"])
def test_a_write_is_seen_by_autograd(device, name):
    buffer = torch.ones(3, 2, dtype=None if name == "output_val" else int, device=device)
    loss = (torch.ones(3, 2, device=device, requires_grad=True) * buffer).sum()
    ds.topk(torch.ones(3, 4, device=device), 2, **{name: buffer})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with torch.inference_mode():
        ds.topk(torch.ones(3, 4, device=device), 2, **{name: buffer.clone()})


def test_unseeded_draws_follow_torchs_generator(device):
    logits = torch.zeros(64, 5000, device=device)
    torch.manual_seed(3)
    first, second = ds.sample(logits), ds.sample(logits, requests=logits[:, 0].int())
    torch.manual_seed(3)
    assert ds.sample(logits, top_k=1).eq(0).all()  # which draws nothing
    assert ds.sample(logits).equal(first) and not first.equal(second)
    assert len(first.unique()) > 55 and len(second.unique()) > 55


def test_a_checkpoint_draws_the_same_tokens_again(device):
    def loss(logits):
        drawn.append(ds.sample(logits))
        return logits.gather(1, drawn[-1].long()[:, None]).exp().sum()

    drawn, logits = [], torch.zeros(16, 300, device=device, requires_grad=True)
    torch.utils.checkpoint.checkpoint(loss, logits, use_reentrant=False).backward()
    assert len(drawn) == 2 and logits.grad.argmax(1).equal(drawn[0].long())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_two_draws_in_one_training_graph_differ(device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def step(logits):
        return ds.sample(logits), ds.sample(logits), logits.exp().sum()

    torch.manual_seed(0)
    logits = torch.zeros(16, 300, device=device, requires_grad=True)
    assert len({tuple(tokens.tolist()) for _ in range(2) for tokens in step(logits)[:2]}) == 4


@pytest.mark.gpu
def test_each_replay_of_an_unseeded_draw_differs():
    logits, graph = torch.zeros(16, 5000, device="cuda"), torch.cuda.CUDAGraph()
    ds.sample(logits, stream=torch.cuda.Stream())
    with torch.cuda.graph(graph):
        tokens = ds.sample(logits)
    assert len({(graph.replay(), *tokens.tolist()) for _ in range(3)}) == 3


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_floats_compile_nothing(device, backend):
    def step(logits, temperature, top_p):
        rule = {"temperature": temperature, "top_p": top_p}
        tokens = ds.sample(logits, seed=5, **rule)
        logprob = ds.logprobs(logits, tokens, temperature=temperature).logprob
        return tokens, ds.filter_logits(logits, **rule), logprob

    torch.manual_seed(0)
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    logits = torch.randn(8, 300, device=device)
    for i in range(12):
        arguments = logits, 0.3 + i / 7, 0.95 - i / 17
        with torch.compiler.set_stance("default" if i < 2 else "fail_on_recompile"):
            assert as_lists(compiled(*arguments)) == as_lists(step(*arguments))
    with pytest.raises(ValueError, match=r"top_p is 1\.5; it must be from 0 to 1"):
        compiled(logits, 0.5, 1.5)


@pytest.mark.gpu
def test_cupy_results_in_torchs_capture():
    cupy = pytest.importorskip("cupy")
    x, graph, stream = cupy.zeros((4, 9000), "float32"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    ds.topk(x, 2)
    pool = cupy.cuda.MemoryPool()  # which has nothing to reuse
    with cupy.cuda.using_allocator(pool.malloc), torch.cuda.graph(graph, stream=stream):
        indices = ds.topk(x, 2, stream=stream).indices
    x[:, [5, 77]] = 1
    graph.replay()
    assert indices.tolist() == [[5, 77]] * 4


def test_an_old_torch_spoils_only_its_own_tensors():
    program = """
import numpy, pytest, torch, deepselect_cupy as ds
torch.__version__ = "2.2.2+cu121"
del torch.compiler.is_dynamo_compiling
assert ds.sample(numpy.float32([0, 99])) == 1
with pytest.raises(ImportError, match="torch is 2.2.2.cu121; its tensors need torch 2.3 or later"):
    ds.topk(torch.ones(3), 1)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
