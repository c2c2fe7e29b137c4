"""`Index`."""

import functools
import sys
from typing import Any, Unpack

from .._core.checks import choice
from .._core.layout import Layout
from .._runtime.call import eager
from .._runtime.dispatch import is_traced
from .._runtime.trace import Call
from .._topk import TopK
from .._topk.options import KnnOptions
from . import operands, plan
from .api import Metric, run_search
from .gpu import Launches
from .operands import METRICS, Prepared, Search


def _prepare(call: Call, metric: str) -> tuple[Any, int]:
    """The prepared corpus as bytes, and their number; or None and 0 where it would not help."""
    corpus = operands.checked_corpus(call.arrays["corpus"])
    count, dimensions = corpus.shape
    size = Prepared.size(count, dimensions)
    helps = call.gpu and corpus.dtype == "float32" and plan.can_bound(dimensions, call.gpu.limits)
    if not helps or size > count * (2.4 * dimensions + 16):
        return None, 0
    packed = call.output("prepared", Layout.contiguous((size,), "uint8", call.device))
    prepared = Prepared.at(packed.address, corpus)
    assert prepared.halves
    launches = Launches(call, Search(corpus, corpus, metric, None, prepared), "skip")
    launches.frame()
    launches.prepare_points(0, prepared.halves)
    return call.result("prepared"), size


class Index:
    """A corpus that is prepared once, for many searches. It must not change afterwards.

    On a GPU, a float32 corpus gets a float16 copy, so that a search reads about half the bytes.

    Args:
        corpus: As for `knn`. It is kept, and not copied.
        metric: As for `knn`.
        stream: As for `topk`.
    """

    def __init__(self, corpus: Any, *, metric: Metric = "ip", stream: Any = None) -> None:
        self._corpus, self._metric = corpus, choice("metric", metric, METRICS)
        self._prepared, self._nbytes = None, 0
        if not is_traced("corpus", corpus):
            made = eager(_prepare, {"corpus": corpus}, {"metric": metric}, stream)
            self._prepared, self._nbytes = made
        if type(corpus).__module__.startswith("jax"):
            _register_with_jax()

    @property
    def nbytes(self) -> int:
        """The memory that it holds beyond the corpus."""
        return self._nbytes

    def search(
        self,
        queries: Any,
        k: int,
        *,
        mask: Any = None,
        sorted: bool = True,
        workspace_bytes: int | None = None,
        **options: Unpack[KnnOptions],
    ) -> TopK:
        """`knn(queries, corpus, k, metric=metric, nan_rank="skip")`, bit for bit."""
        if options.setdefault("nan_rank", "skip") != "skip":
            raise ValueError(f'nan_rank is {options["nan_rank"]!r}; for an Index it must be "skip"')
        arrays = {
            "queries": queries,
            "corpus": self._corpus,
            "mask": mask,
            "prepared": self._prepared,
        }
        return run_search(arrays, k, self._metric, sorted, workspace_bytes, options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds only the corpus, so that it does not depend on the prepared format."""
        return functools.partial(Index, metric=self._metric), (self._corpus,)


def _flattened(index: Index) -> tuple[tuple[Any, Any], tuple[str, int]]:
    return (index._corpus, index._prepared), (index._metric, index._nbytes)


def _unflattened(settings: tuple[str, int], arrays: tuple[Any, Any]) -> Index:
    index = object.__new__(Index)
    (index._metric, index._nbytes), (index._corpus, index._prepared) = settings, arrays
    return index


@functools.cache
def _register_with_jax() -> None:
    """So that an Index can be an argument of `jit`. A closure would make its arrays constants."""
    sys.modules["jax"].tree_util.register_pytree_node(Index, _flattened, _unflattened)


Index.__module__ = "deepselect_cupy"  # for pickles
