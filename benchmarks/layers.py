"""Times one layer of each model that `deepselect_cupy.transformers` knows, stock and patched.

    python -m benchmarks.layers [FAMILY...]

The layers have their configurations' own widths, random weights and a small feed-forward part.
"""

import argparse
import time
from typing import Any

import torch
import transformers

from deepselect_cupy.transformers import patch

_DENSE = {"mlp_layer_types": ["dense"]}
# What makes a model's one layer a sparse one. Qwen's configuration has no indexer by default.
FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v32": _DENSE,
    "glm_moe_dsa": _DENSE,
    "hy_v4": _DENSE,
    "axk2": _DENSE,
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention"],
        "mlp_layer_types": ["moe"],
        "n_routed_experts": 8,
    },
    "qwen4_exp_text": {
        "layer_types": ["full_attention"],
        "num_experts": 16,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_compress_ratio": 4,
        "indexer_budget": 2048,
        "rope_parameters": {"rope_theta": 10000.0, "partial_rotary_factor": 0.25},
    },
}
VOCABULARY, _SHORTEST = 256, 8192


def build(family: str, dtype: Any, kind: Any = transformers.AutoModel, **settings: Any) -> Any:
    """A model of one layer, on torch's default device."""
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, **{"num_hidden_layers": 1} | tokens | FAMILIES[family] | settings
    )
    torch.manual_seed(0)
    return kind.from_config(config, dtype=dtype).eval()


def _prefill(model: Any, length: int) -> tuple[float, float] | None:
    """Milliseconds, and the peak in GB beyond the weights. None if that does not fit."""
    tokens, spans = torch.randint(3, VOCABULARY, (1, length)), list[float]()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    try:
        while len(spans) < 5 and sum(spans[1:]) < 0.2:  # the first may wait for the compiler
            start = time.perf_counter()
            model(tokens, use_cache=True)
            torch.cuda.synchronize()
            spans.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        return None
    return 1e3 * min(spans), (torch.cuda.max_memory_allocated() - held) / 1e9


def _cells(model: Any, most: int) -> str:
    """The shortest prompt's figures, and those of the longest power of two that fits."""
    cells, length = [], _SHORTEST
    while length <= most and (figures := _prefill(model, length)):
        cells.append("{}K: {:.0f} ms, {:.1f} GB".format(length >> 10, *figures))
        length *= 2
    return f"{cells[0]} | {cells[-1]}" if cells else "- | -"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, metavar="FAMILY")
    families = parser.parse_args().families
    print("| Model | Stock | Stock, longest | Patched | Patched, longest |\n|---|---|---|---|---|")
    with torch.device("cuda"), torch.no_grad():
        for family in families:
            model = build(family, torch.bfloat16)
            # Qwen's stock indexer loops over the queries in Python, so time is what it runs out of.
            stock = _cells(model, _SHORTEST if family == "qwen4_exp_text" else 1 << 20)
            patch(model)
            print(f"| `{family}` | {stock} | {_cells(model, 1 << 20)} |", flush=True)


if __name__ == "__main__":
    main()
