"""`knn` and `Index`."""

import functools
import math
import sys
from typing import Any, Literal, Unpack

from .._core.checks import choice
from .._core.layout import Layout, Tensor
from .._runtime.call import eager
from .._runtime.dispatch import is_traced
from .._runtime.trace import Call
from .._topk import TopK
from .._topk.api import rows, run_selection, selection
from .._topk.checks import Role, checked
from .._topk.options import ARRAYS, KnnOptions
from .._topk.request import Operands, Request
from .._topk.select import with_outputs
from . import operands, plan
from .gpu import Launches
from .operands import METRICS, Prepared, Search
from .scorer import find_nearest

Metric = Literal["ip", "cosine", "l2"]


def _knn(call: Call, topk: Any, workspace_bytes: Any, metric: str, **options: Any) -> TopK:
    """Options are checked as those of a `topk` of the whole score matrix, which never exists."""
    search, leading = operands.checked(call.arrays, metric), call.arrays["queries"].shape[:-1]
    arrays = {name: call.arrays[name] for name in ARRAYS if name in call.arrays}
    arrays["input"] = Tensor(
        0, Layout.contiguous((*leading, search.columns), "float32", call.device)
    )
    request = checked(call, Role(k_name="k"), arrays, topk, options)
    call.workspace.limit(workspace_bytes)

    def fill(_: Call, request: Request) -> None:
        outputs = request.operands
        if not leading:
            outputs = Operands._make(
                t and t.viewed((1, *t.shape), (0, *t.strides)) for t in outputs
            )
        find_nearest(call, search, request._replace(operands=outputs, of_search=True))

    return with_outputs(call, request, fill)


_KNN = selection(
    rows,
    "float32",
    name="knn",
    operation=_knn,
    by_row=("queries",),
    shared=("corpus", "mask", "prepared"),
    numbers=("workspace_bytes",),
    strings=("metric",),
    can_batch=lambda arrays, _: "mask" not in arrays or len(arrays["mask"].shape) == 1,
)


def _search(
    arrays: dict[str, Any], k: int, metric: str, sorted: bool, workspace_bytes: Any, options: Any
) -> TopK:
    largest = choice("metric", metric, METRICS) != "l2"
    options = options if largest else {"value_oob_fill_value": math.inf, **options}
    return run_selection(
        _KNN, arrays, options, KnnOptions, topk=k, sorted=sorted, largest=largest, metric=metric,
        workspace_bytes=workspace_bytes,
    )  # fmt: skip


def knn(
    queries: Any,
    corpus: Any,
    k: int,
    *,
    metric: Metric = "ip",
    mask: Any = None,
    sorted: bool = True,
    workspace_bytes: int | None = None,
    **options: Unpack[KnnOptions],
) -> TopK:
    """The `k` vectors of `corpus` nearest to each query. Equal scores rank by lowest index.

    Args:
        queries: `[Q, D]`, or `[D]` for one; float32, or of the corpus's dtype.
        corpus: `[N, D]` float32, float16, bfloat16, int8 or uint8.
        k: How many to find for each query.
        metric: "ip" (inner product) and "cosine" are largest first; "l2" is the squared distance,
            smallest first. The cosine with a vector of zeros is 0.
        mask: `[N]` or `[Q, N]` bool. A vector is not found where it is false.
        sorted: Return them nearest first. It must be false to pass `sorted_index`.
        workspace_bytes: The most memory to use beyond inputs and outputs. The default is 480 MiB.
        options: Those of `topk`, other than `begin`, `end`, `hint`, `largest`, `keep_*` and
            `block_size`. For "l2", the default `value_oob_fill_value` is +inf.

    Returns:
        float32 scores and rows of `corpus`, both `[Q, k]` or `[k]`.
    """
    arrays = {"queries": queries, "corpus": corpus, "mask": mask}
    return _search(arrays, k, metric, sorted, workspace_bytes, options)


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
        return _search(arrays, k, self._metric, sorted, workspace_bytes, options)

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
