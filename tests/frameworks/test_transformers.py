"""Patched transformers models, against the same models with their stock code."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
layers = pytest.importorskip("benchmarks.layers")
adapter = pytest.importorskip("deepselect_cupy.transformers")
indexers = pytest.importorskip("deepselect_cupy._adapters.indexers")

FAMILIES = pytest.mark.parametrize("family", layers.FAMILIES)
ONE_OF_EACH_KIND = pytest.mark.parametrize("family", ["axk2", "deepseek_v4", "qwen4_exp_text"])
TINY = {"hidden_size": 64, "num_attention_heads": 8, "initializer_range": 0.1}
LATENT = {"index_topk": 12, "q_lora_rank": 32, "intermediate_size": 32, "num_key_value_heads": 8}
OWN = {
    "deepseek_v4": {"index_topk": 5, "q_lora_rank": 32, "o_lora_rank": 16, "sliding_window": 8},
    "qwen4_exp_text": {
        "indexer_budget": 12,
        "indexer_n_heads": 32,  # with four, many blocks would tie at 0
        "shared_expert_intermediate_size": 16,
    },
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    with torch.device(request.param), torch.no_grad():
        yield request.param


def _model(family, dtype=None, **settings):
    dtype = dtype or (torch.bfloat16 if torch.empty(0).is_cuda else torch.float32)
    settings = TINY | OWN.get(family, LATENT) | {"moe_intermediate_size": 16} | settings
    return layers.build(family, dtype, transformers.AutoModelForCausalLM, **settings)


def _prompts(padding=slice(0), length=60):
    torch.manual_seed(1)
    tokens = torch.randint(3, layers.VOCABULARY, (2, length))
    mask = torch.ones_like(tokens)
    mask[0, padding] = 0
    return tokens, mask


def _in_chunks(model, tokens, mask, cache=None):
    """The first chunk is too short for a compressed key, and the last two are single tokens."""
    logits, positions = [], (mask.cumsum(1) - 1).clamp(min=0)
    for start, stop in ((0, 3), (3, 41), (41, 58), (58, 59), (59, 60)):
        out = model(
            tokens[:, start:stop], attention_mask=mask[:, :stop], past_key_values=cache,
            position_ids=positions[:, start:stop], use_cache=True,
        )  # fmt: skip
        logits.append(out.logits)
        cache = out.past_key_values
    return torch.cat(logits, 1)[mask.bool()]


def _assert_agree(ours, stock):
    """The stock code ranks float32 sums of another order, so a near tie may change one token."""
    errors = (ours - stock).float().norm(dim=-1) / stock.float().norm(dim=-1)
    assert (~(errors < (1e-4 if stock.dtype == torch.float32 else 0.02))).sum() <= 1


@pytest.fixture
def selections(monkeypatch):
    """The names of the package's selections that the adapter calls."""
    called = []
    for name in ("topk", "indexer_topk"):
        real = getattr(indexers.ds, name)
        spy = lambda *a, name=name, real=real, **k: called.append(name) or real(*a, **k)  # noqa: E731
        monkeypatch.setattr(indexers.ds, name, spy)
    return called


@FAMILIES
@pytest.mark.parametrize("padding", [slice(0), slice(9), slice(20, 45)], ids=str)
def test_chunks_agree_under_padding(device, family, padding, selections):
    model, prompts = _model(family), _prompts(padding)
    stock = _in_chunks(model, *prompts)
    assert [name.split(".")[-1] for name in adapter.patch(model)] == ["indexer"]
    _assert_agree(_in_chunks(model, *prompts), stock)
    assert len(selections) >= 4
    adapter.unpatch(model)
    selections.clear()
    assert torch.equal(_in_chunks(model, *prompts), stock) and not selections


@ONE_OF_EACH_KIND
def test_the_comparison_sees_a_wrong_selection(device, family, monkeypatch):
    model, prompts = _model(family), _prompts()
    stock = _in_chunks(model, *prompts)
    adapter.patch(model)
    monkeypatch.setitem(indexers._INDICES_ONLY, "largest", False)
    with pytest.raises(AssertionError):
        _assert_agree(_in_chunks(model, *prompts), stock)


@pytest.mark.parametrize("family", ["deepseek_v32", "hy_v4", "qwen4_exp_text"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_static_cache_agrees(device, family, attention, monkeypatch):
    monkeypatch.setattr(indexers, "_MOST_SCORES", 2000)  # so that a chunk takes several parts
    model, prompts = _model(family), _prompts(slice(9))
    model.config._attn_implementation = attention
    stock = _in_chunks(model, *prompts, transformers.StaticCache(model.config, 70))
    adapter.patch(model)
    _assert_agree(_in_chunks(model, *prompts, transformers.StaticCache(model.config, 70)), stock)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen4_exp_text"])
def test_packed_sequences_agree(device, family):
    """Qwen's blocks then differ from query to query, which is left to the stock code."""
    model, (tokens, _) = _model(family), _prompts()
    positions = torch.cat([torch.arange(27), torch.arange(33)]).expand(2, -1)
    stock = model(tokens, position_ids=positions, use_cache=False).logits
    adapter.patch(model)
    _assert_agree(model(tokens, position_ids=positions, use_cache=False).logits, stock)


@pytest.mark.parametrize("family", ["deepseek_v32", "axk2", "glm_moe_dsa", "hy_v4"])
def test_the_cached_keys_keep_their_bits(family):
    model, (tokens, _) = _model(family, torch.bfloat16), _prompts()
    stock = model(tokens).past_key_values.layers[0].indexer_keys
    adapter.patch(model)
    assert torch.equal(model(tokens).past_key_values.layers[0].indexer_keys, stock)


@pytest.mark.parametrize("family", ["deepseek_v32", "hy_v4"])
def test_a_mask_of_biases_agrees(family):
    model, (tokens, _) = _model(family), _prompts()
    mask = torch.randn(2, 1, 60, 60) / 8 + torch.full((60, 60), torch.finfo().min).triu(1)
    stock = model(tokens, attention_mask=mask).logits
    adapter.patch(model)
    _assert_agree(model(tokens, attention_mask=mask).logits, stock)


@FAMILIES
def test_generate_gives_the_same_tokens(family):
    model, (tokens, mask) = _model(family), _prompts(slice(9))
    options = {"attention_mask": mask, "max_new_tokens": 6, "min_new_tokens": 6}
    stock = model.generate(tokens, **options)
    adapter.patch(model)
    assert torch.equal(model.generate(tokens, **options), stock)


@ONE_OF_EACH_KIND
def test_a_compiled_model_agrees(device, family):
    model, (tokens, mask) = _model(family), _prompts(slice(9))
    stock, graphs = model(tokens, attention_mask=mask).logits, []
    adapter.patch(model)

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=family == "axk2")
    _assert_agree(compiled(tokens, attention_mask=mask).logits[mask.bool()], stock[mask.bool()])
    assert "deepselect_cupy" in "".join(graphs)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_and_uses_its_own_weights(copied, selections):
    model, (tokens, _) = _model("deepseek_v32"), _prompts()
    adapter.patch(model)
    twin, before = copied(model), model(tokens).logits
    torch.nn.init.normal_(model.model.layers[0].self_attn.indexer.wq_b.weight)
    adapter.unpatch(model)
    selections.clear()
    assert torch.equal(twin(tokens).logits, before) and selections


def test_a_saved_model_and_other_models_are_stock(tmp_path, selections):
    model, other, (tokens, _) = _model("deepseek_v32"), _model("deepseek_v32"), _prompts()
    assert adapter.patch(model) == adapter.patch(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens).logits, other(tokens).logits) and not selections


@pytest.mark.parametrize("hooks_first", [True, False])
def test_the_hooks_of_a_device_map_stay(hooks_first, selections):
    accelerate = pytest.importorskip("accelerate")
    model, (tokens, _) = _model("deepseek_v32"), _prompts()
    stock = model(tokens).logits
    for step in [accelerate.cpu_offload, adapter.patch][:: 1 if hooks_first else -1]:
        step(model)
    _assert_agree(model(tokens).logits, stock)
    assert selections.pop() and not selections
    adapter.unpatch(model)
    assert torch.equal(model(tokens).logits, stock) and not selections


def test_float64_runs_the_stock_code(selections):
    model, (tokens, _) = _model("deepseek_v32", torch.float64), _prompts()
    stock = model(tokens).logits
    adapter.patch(model)
    assert torch.equal(model(tokens).logits, stock) and not selections


def test_what_is_not_known_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="Linear, with no indexer of deepseek_v32"):
        adapter.patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model is a str"):
        adapter.patch("deepseek-ai/DeepSeek-V3.2")
    model = _model("deepseek_v32", num_hidden_layers=2, mlp_layer_types=["dense"] * 2)
    first, second = (layer.self_attn.indexer for layer in model.model.layers)
    library = pytest.importorskip("deepselect_cupy._adapters.transformers").transformers
    faults = {
        r"5\.18\.0: it knows 5\.17": lambda m: m.setattr(library, "__version__", "5.18.0"),
        r"layers\.1.*no attribute 'softmax_scale'": lambda m: m.delattr(second, "softmax_scale"),
        r"takes \(self, x\)": lambda m: m.setattr(type(second), "forward", lambda self, x: x),
        "has been replaced": lambda m: m.setitem(vars(second), "forward", print),
    }  # fmt: skip
    for message, fault in faults.items():
        with monkeypatch.context() as changes, pytest.raises(RuntimeError, match=message):
            fault(changes)
            adapter.patch(model)
        assert "forward" not in vars(first)
