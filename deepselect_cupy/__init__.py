"""Exact top-k on NVIDIA GPUs for CuPy, torch and JAX arrays, and on the host for NumPy's."""

from ._indexer import indexer_scores, indexer_topk, paged_indexer_topk
from ._topk import TopK, get_stride_requirement, topk

__version__ = "0.1.0"
__all__ = [
    "TopK",
    "get_stride_requirement",
    "indexer_scores",
    "indexer_topk",
    "paged_indexer_topk",
    "topk",
]
