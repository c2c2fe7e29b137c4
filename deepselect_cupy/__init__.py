"""Exact top-k on NVIDIA GPUs for CuPy, torch and JAX arrays, and on the host for NumPy's."""

import inspect as _inspect

from . import _catalog, array_api, distributed
from ._runtime import compiler as _compiler
from ._runtime.warmup import warmup
from ._sample.api import Logprobs, filter_logits, logprobs, sample
from ._score.backward import IndexerGrads, indexer_scores_backward
from ._score.indexer import indexer_scores, indexer_topk, paged_indexer_scores, paged_indexer_topk
from ._search.api import knn
from ._search.index import Index
from ._topk import TopK
from ._topk.api import get_stride_requirement, topk
from ._topk.merge import merge_topk

_compiler.load(_catalog.KERNELS)

__version__ = "0.3.0"
__all__ = [
    "Index",
    "IndexerGrads",
    "Logprobs",
    "TopK",
    "array_api",
    "distributed",
    "filter_logits",
    "get_stride_requirement",
    "indexer_scores",
    "indexer_scores_backward",
    "indexer_topk",
    "knn",
    "logprobs",
    "merge_topk",
    "paged_indexer_scores",
    "paged_indexer_topk",
    "sample",
    "topk",
    "warmup",
]

for _public in filter(_inspect.isfunction, map(globals().get, __all__)):
    _public.__module__ = __name__  # so that pickles name no private module
