"""Finds the indexers in a transformers model, and gives each a `forward` from indexers.py."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from . import indexers
from .hooks import check_signature, parameters

_VERSION = "5.17"


class _Kind(NamedTuple):
    forward: Callable[..., Any]
    attributes: str  # that it reads from the module


def _lightning(rope: str = "apply_rotary_pos_emb", rotates_last: bool = False) -> _Kind:
    layers = "wq_b wk k_norm.weight weights_proj.weight "
    settings = "n_heads head_dim qk_rope_head_dim index_topk softmax_scale layer_idx"
    return _Kind(indexers.lightning(rope, rotates_last), layers + settings)


# By the model type and the name of the indexer's class.
_KINDS = {
    ("deepseek_v32", "DeepseekV32Indexer"): _lightning(),
    ("axk2", "AXK2Indexer"): _lightning(),
    ("glm_moe_dsa", "GlmMoeDsaIndexer"): _lightning("apply_rotary_pos_emb_interleave"),
    ("hy_v4", "HYV4Indexer"): _lightning(rotates_last=True),
    ("deepseek_v4", "DeepseekV4Indexer"): _Kind(
        indexers.compressed,
        "kv_proj gate_proj position_bias kv_norm q_b_proj rotary_emb rope_layer_type head_dim "
        "compress_rate index_topk scorer.weights_proj scorer.weights_scaling scorer.softmax_scale",
    ),
    ("qwen4_exp", "Qwen4ExpTextQSAIndexer"): _Kind(
        indexers.pooled,
        "index_qk_proj q_layernorm k_layernorm index_head_dim compress_ratio block_topk layer_idx",
    ),
}
_BY_CLASS = {
    (f"transformers.models.{model}.modeling_{model}", name): kind
    for (model, name), kind in _KINDS.items()
}


def _kind(module: Any) -> _Kind | None:
    return _BY_CLASS.get((type(module).__module__, type(module).__name__))


class _Forward:
    """Stands in for one module's `forward`. A copy or a pickle of the model gets its own."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, hidden_states: Any, *arguments: Any, **keywords: Any) -> Any:
        module, kind, result = self.module, _kind(self.module), NotImplemented
        is_half = hidden_states.dtype in (torch.bfloat16, torch.float16)
        on_host = hidden_states.is_cpu and (is_half or hidden_states.dtype == torch.float32)
        if kind and (on_host or (hidden_states.is_cuda and is_half)):
            result = kind.forward(module, hidden_states, *arguments, **keywords)
        if result is NotImplemented:
            return type(module).forward(module, hidden_states, *arguments, **keywords)
        return result


def _slot(module: Any) -> str:
    """Where the module keeps what it computes. With a device map, accelerate has moved that."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def _check(name: str, module: Any, kind: _Kind) -> None:
    library = f"transformers {transformers.__version__}"
    if transformers.__version__.split(".")[:2] != _VERSION.split("."):
        raise RuntimeError(f"deepselect_cupy cannot adapt {library}: it knows {_VERSION} only")
    check_signature(library, type(module), "forward", ["self", *parameters(kind.forward)[1:]])
    try:
        operator.attrgetter(*kind.attributes.split())(module)
    except AttributeError as error:
        raise RuntimeError(f"deepselect_cupy cannot adapt {name} in {library}: {error}") from None
    current = getattr(module, _slot(module))
    is_stock = getattr(current, "__func__", None) is type(module).forward
    if not (is_stock or isinstance(current, _Forward)):
        raise RuntimeError(f"deepselect_cupy cannot adapt {name}: its forward has been replaced")


def patch(model: Any) -> list[str]:
    """Makes the model's indexers score and select through this package.

    It changes this model alone, and none of its parameters. A call that the package cannot serve,
    such as one in float32 on a GPU, runs the stock code.

    Returns:
        The names of the modules that it changed.

    Raises:
        ValueError: The model has no indexer of a known kind.
        RuntimeError: The version of transformers, or an indexer, is not as expected. The model is
            then unchanged.

    Example:
        >>> import torch
        >>> from transformers import DeepseekV32Config, DeepseekV32Model
        >>> from deepselect_cupy.transformers import patch
        >>> with torch.device("meta"):
        ...     model = DeepseekV32Model(DeepseekV32Config(num_hidden_layers=1))
        >>> patch(model)
        ['layers.0.self_attn.indexer']
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    found = [(name, each, kind) for name, each in model.named_modules() if (kind := _kind(each))]
    if not found:
        known = ", ".join(model_type for model_type, _ in _KINDS)
        raise ValueError(f"model is a {type(model).__name__}, with no indexer of {known}")
    for indexer in found:
        _check(*indexer)
    for _, module, _ in found:
        setattr(module, _slot(module), _Forward(module))
    return [name for name, _, _ in found]


def unpatch(model: Any) -> None:
    """Gives the model's indexers their stock code back. It does nothing to an unpatched model.

    Example:
        >>> import torch
        >>> from transformers import DeepseekV32Config, DeepseekV32Model
        >>> from deepselect_cupy.transformers import patch, unpatch
        >>> with torch.device("meta"):
        ...     model = DeepseekV32Model(DeepseekV32Config(num_hidden_layers=1))
        >>> names = patch(model)
        >>> unpatch(model)
    """
    for module in model.modules():
        if isinstance(vars(module).get(slot := _slot(module)), _Forward):
            delattr(module, slot)
            if slot != "forward":
                setattr(module, slot, type(module).forward.__get__(module))
