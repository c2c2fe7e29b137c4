"""The indexer's gradients in torch and JAX, against each framework's own."""

import warnings

import numpy as np
import pytest

import deepselect_cupy as ds

torch = pytest.importorskip("torch")
pytest.importorskip("torch.utils.checkpoint")
ours = pytest.importorskip("deepselect_cupy.torch")
QUERIES, KEYS = 6, 40


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    with torch.device(request.param):
        torch.manual_seed(0)
        yield request.param


def _leaves(dtype=torch.bfloat16):
    shapes = (2, QUERIES, 4, 32), (2, KEYS, 32)
    q, k = (torch.randn(shape).bfloat16().to(dtype).requires_grad_() for shape in shapes)
    return q, k, torch.randn(2, QUERIES, 4, requires_grad=True)


def _plain(q, k, weights):
    return torch.einsum(
        "bqhs,bqh->bqs", (q.double() @ k.double().mT[:, None]).relu(), weights.double()
    )


def _assert_gradients(scores, plain, leaves):
    """Where `scores` is not -inf, both must have the same gradients."""
    upstream, live = torch.randn(scores.shape), scores != -np.inf
    got = torch.autograd.grad(scores, leaves, upstream.where(live, np.nan))
    wanted = torch.autograd.grad(plain, leaves, (upstream * live).double())
    for own, right in zip(got, wanted, strict=True):
        assert (
            own.dtype == right.dtype and (own - right).float().norm() < 2**-6 * right.float().norm()
        )


def _options(name):
    windows = {"begin": torch.arange(QUERIES), "end": torch.arange(QUERIES) * 7}
    blocks = torch.tensor([2, -1, 0, 2**31 - 1], dtype=torch.int32).expand(2, QUERIES, 4)
    return {
        "dense": {},
        "masked": windows | {"key_mask": torch.rand(2, KEYS) < 0.7},
        "scaled": windows | {"k_scale": torch.rand(2, KEYS)},
        "blocks": windows | {"candidate_blocks": blocks, "candidate_block_size": 4},
    }[name]


def _as(how, function):
    if how == "checkpointed":
        checkpoint = torch.utils.checkpoint.checkpoint
        return lambda *arguments, **options: checkpoint(
            function, *arguments, use_reentrant=False, **options
        )
    if how == "compiled":
        return torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    return function


@pytest.mark.parametrize("how", ["eager", "compiled", "checkpointed"])
@pytest.mark.parametrize("kind", ["dense", "masked", "scaled", "blocks"])
def test_scores_and_values(device, how, kind):
    leaves, options = _leaves(), _options(kind)

    def plain():
        return _plain(*leaves) * options.get("k_scale", torch.ones(2, KEYS))[:, None]

    _assert_gradients(_as(how, ours.indexer_scores)(*leaves, **options), plain(), leaves)
    values, indices = _as(how, ours.indexer_topk)(*leaves, 9, **options)
    _assert_gradients(values, plain().gather(2, indices.clamp(0, KEYS - 1)), leaves)
    if kind != "blocks":
        scores = _as(how, ours.indexer_scores)(*leaves, indices=indices, **options)
        _assert_gradients(scores, plain().gather(2, indices.clamp(0, KEYS - 1)), leaves)


@pytest.mark.parametrize("options", [{"relative": True}, {"idx_oob_fill_value": 4}], ids=str)
def test_indices_that_are_not_the_keys(device, options):
    leaves, windows = _leaves(), _options("masked")
    columns = ds.indexer_topk(*leaves, 9, **windows).indices.clamp(0, KEYS - 1)
    values = ours.indexer_topk(*leaves, 9, **windows, **options).values
    _assert_gradients(values, _plain(*leaves).gather(2, columns), leaves)


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_autocast_casts_float32_operands(device, how):
    leaves = _leaves(torch.float32)
    with torch.autocast(device, torch.bfloat16):
        scores = _as(how, ours.indexer_scores)(*leaves)
    with torch.no_grad():
        assert scores.equal(
            ds.indexer_scores(leaves[0].bfloat16(), leaves[1].bfloat16(), leaves[2])
        )
    _assert_gradients(scores, _plain(*leaves), leaves)


def test_scores_may_be_changed_in_place_but_operands_may_not(device):
    q, k, _ = _leaves()
    ours.indexer_scores(q, k, None).mul_(2).sum().backward()
    assert q.grad.any() and k.grad.any()
    loss = ours.indexer_scores(q, keys := k * 1, None).sum()
    keys += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["k", "weights", "end", "key_mask", "output_val", "output_idx"])
def test_an_array_that_autograd_cannot_hold_is_named_before_anything_is_written(name):
    q, k, weights = _leaves(torch.float32)
    values, indices = torch.zeros(2, QUERIES, 3), torch.zeros(2, QUERIES, 3, dtype=torch.int64)
    arrays = {
        "k": k, "weights": weights, "end": torch.full((QUERIES,), KEYS), "output_val": values,
        "key_mask": torch.ones(2, KEYS, dtype=torch.bool), "output_idx": indices,
    }  # fmt: skip
    arrays[name] = arrays[name].detach().numpy()
    with pytest.raises(TypeError, match=f"{name} is a ndarray; it must be a torch tensor"):
        ours.indexer_topk(q, topk=3, **arrays)
    assert not values.any() and not indices.any()
    with torch.no_grad():
        ours.indexer_topk(q, topk=3, **arrays)
    assert values.any() and indices.any()


def test_keys_that_autocast_cannot_cast_are_named():
    with (
        torch.autocast("cpu"),
        pytest.raises(TypeError, match="k is a ndarray; it must be a torch"),
    ):
        ours.indexer_scores(torch.ones(2, 1, 4), np.ones((3, 4), "f4"), None)


def test_what_has_no_derivative_raises():
    q, k, weights = _leaves()
    with pytest.raises(TypeError, match="k_scale is a scale, which has no derivative"):
        ours.indexer_scores(q, k, weights, k_scale=torch.ones(2, KEYS, requires_grad=True))
    float8 = [x.detach().to(torch.float8_e4m3fn) for x in (q, k)]
    with pytest.raises(TypeError, match="float8_e4m3fn and format is None, so the scores have no"):
        ours.indexer_topk(*float8, weights, 3)
    assert not ours.indexer_scores(*float8, weights.detach()).requires_grad
    with pytest.raises(TypeError, match="block_size is not 1"):
        ours.indexer_topk(q, k, weights, 3, block_size=2)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ours.indexer_scores(q, k, weights).sum(), q, create_graph=True)


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ds.indexer_scores(x[:, None], x, None),
        lambda x: ds.filter_logits(x, top_k=2),
        lambda x: ds.logprobs(x, torch.zeros(3, dtype=torch.int64)),
    ],
)
def test_a_lost_gradient_is_warned_of(how, function):
    x = torch.ones(3, 8, requires_grad=True)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="returns no gradient.*deepselect_cupy.torch"):
        _as(how, function)(x)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", ".*returns no gradient")
        _as(how, function)(x)


@pytest.mark.parametrize("kind", ["dense", "masked", "scaled", "blocks"])
@pytest.mark.parametrize("how", ["eager", "jit", "vmap"])
def test_jax_gives_the_bits_that_torch_does(kind, how):
    jax, in_jax = pytest.importorskip("jax"), pytest.importorskip("deepselect_cupy.jax")
    with torch.device("cuda" if jax.default_backend() == "gpu" else "cpu"):
        torch.manual_seed(0)
        leaves, options = _leaves(torch.float16), _options(kind)

    def losses(module, where, leaves, options):
        found = (
            module.indexer_scores(*leaves, **options),
            module.indexer_topk(*leaves, 9, **options)[0],
        )
        return [(where(x > -np.inf, x, 0) ** 2).sum() / 4096 for x in found]

    scalars = {name: x for name, x in options.items() if isinstance(x, int)}
    arrays = {name: x for name, x in options.items() if name not in scalars}
    given = jax.tree.map(lambda x: jax.numpy.asarray(x.detach().cpu().numpy()), (leaves, arrays))
    for i, loss in enumerate(losses(ours, torch.where, leaves, options)):
        grad = jax.grad(
            lambda x, arrays, i=i: losses(in_jax, jax.numpy.where, x, arrays | scalars)[i]
        )
        axes = 0, {name: None if name in ("begin", "end") else 0 for name in arrays}
        got = {"eager": grad, "jit": jax.jit(grad), "vmap": jax.vmap(grad, axes)}[how](*given)
        for own, right in zip(got, torch.autograd.grad(loss, leaves), strict=True):
            np.testing.assert_array_equal(own, right.cpu().numpy())


def test_jax_refuses_a_derivative_of_a_scale():
    jax, in_jax = pytest.importorskip("jax"), pytest.importorskip("deepselect_cupy.jax")
    q, k = np.ones((2, 1, 8), "float16"), np.ones((5, 8), "float16")
    with pytest.raises(TypeError, match="k_scale is a scale, which has no derivative"):
        jax.grad(lambda s: in_jax.indexer_scores(q, k, None, k_scale=s).sum())(np.ones(5, "f4"))
