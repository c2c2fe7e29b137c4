"""`knn`."""

import contextlib
import math
from typing import Any, Literal, Unpack

from .._core.checks import choice, shaped
from .._core.layout import Layout, Tensor
from .._runtime.call import first
from .._runtime.trace import Call
from .._topk import TopK
from .._topk.api import rows, run_selection, selection
from .._topk.checks import Role, checked
from .._topk.options import ARRAYS, KnnOptions
from .._topk.request import Operands, Request
from .._topk.select import with_outputs
from . import operands
from .operands import METRICS, Search
from .scorer import find_nearest

Metric = Literal["ip", "cosine", "l2"]


# The addresses of the corpora that CUDA graphs have captured. An Index does not free those.
captured: set[int] = set()


def _note_capture(gpu: Any, stream: int, address: int) -> None:
    if gpu.is_capturing(stream):
        captured.add(address)


def _labelled(call: Call, search: Search, request: Request) -> Request:
    """An Index's ids are a page table with pages of one column, which all queries share."""
    for name in ("output_idx_offset", "page_table"):
        if name in call.arrays:
            raise ValueError(
                f"{name} was given, but this Index returns ids, which are not its rows"
            )
    labels = shaped("labels", call.arrays["labels"], ("int32",), search.columns, 2)
    ids = Layout((search.rows, search.columns), (0, 8), "int64", 8, call.device)
    return request._replace(page_table=Tensor(labels.address, ids), page_size=1)


def _knn(call: Call, topk: Any, workspace_bytes: Any, metric: str, **options: Any) -> TopK:
    """Options are checked as those of a `topk` of the whole score matrix, which never exists."""
    search, leading = operands.checked(call.arrays, metric), call.arrays["queries"].shape[:-1]
    arrays = {name: call.arrays[name] for name in ARRAYS if name in call.arrays}
    arrays["input"] = Tensor(
        0, Layout.contiguous((*leading, search.columns), "float32", call.device)
    )
    request = checked(call, Role(k_name="k"), arrays, topk, options)
    call.workspace.limit(workspace_bytes)
    if "labels" in call.arrays:
        request = _labelled(call, search, request)
    if call.gpu:
        call.do(_note_capture, call.gpu, call.stream, search.corpus.address)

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
    shared=("corpus", "mask", "prepared", "labels"),
    added=("labels",),
    numbers=("workspace_bytes",),
    strings=("metric",),
    can_batch=lambda arrays, _: "mask" not in arrays or len(arrays["mask"].shape) == 1,
)


def as_float32(array: Any, stream: Any, name: str = "corpus") -> Any:
    """Has an array's own library round float64, on the call's stream."""
    dtype = getattr(array, "dtype", None)
    if getattr(dtype, "itemsize", 0) != 8 or not str(dtype).endswith("float64"):
        return array
    scope = None if stream is None else first(name, array, stream)[4]
    with scope or contextlib.nullcontext():
        return array.astype("float32") if hasattr(array, "astype") else array.float()


def run_search(
    arrays: dict[str, Any], k: int, metric: str, sorted: bool, workspace_bytes: Any, options: Any
) -> TopK:
    largest = choice("metric", metric, METRICS) != "l2"
    options = options if largest else {"value_oob_fill_value": math.inf, **options}
    rounded = {n: as_float32(arrays[n], options.get("stream"), n) for n in ("queries", "corpus")}
    return run_selection(
        _KNN, arrays | rounded, options, KnnOptions, topk=k, sorted=sorted, largest=largest,
        metric=metric, workspace_bytes=workspace_bytes,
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
        corpus: `[N, D]` float32, float16, bfloat16, int8 or uint8, with any strides. Either array
            may be float64, which is rounded to float32 in a copy outside the workspace.
        k: How many to find for each query.
        metric: "ip" (inner product) and "cosine" are largest first; "l2" is the squared distance,
            smallest first. The cosine with a vector of zeros is 0.
        mask: `[N]` or `[Q, N]` bool. A vector is not found where it is false. If fewer than `k`
            remain, the rest is fill.
        sorted: Return them nearest first. It must be false to pass `sorted_index`.
        workspace_bytes: The most memory to use beyond inputs and outputs. The default is 480 MiB.
        options: Those of `topk`, other than `begin`, `end`, `hint`, `largest`, `keep_*` and
            `block_size`. For "l2", the default `value_oob_fill_value` is +inf.

    Returns:
        float32 scores and rows of `corpus`, both `[Q, k]` or `[k]`.

    Example:
        >>> corpus = np.float32([[0, 0], [3, 4], [1, 0]])
        >>> distances, rows = ds.knn(np.float32([[0, 1]]), corpus, 2, metric="l2")
        >>> distances.tolist(), rows.tolist()
        ([[1.0, 2.0]], [[0, 2]])
    """
    arrays = {"queries": queries, "corpus": corpus, "mask": mask}
    return run_search(arrays, k, metric, sorted, workspace_bytes, options)
