"""The public `indexer_scores_backward`."""

from typing import Any, NamedTuple

from .._core import checks as check
from .._core.layout import HOST, Layout
from .._runtime import copies
from .._runtime.dispatch import run
from .._runtime.function import Function, Results
from .._runtime.trace import Call
from .._runtime.workspace import LINE
from .._topk.pipeline import in_parts
from . import backward_gpu, backward_host, operands
from .gradients import Gradients, Upstream


class IndexerGrads(NamedTuple):
    """The gradients of the indexer's operands, each of its operand's shape and dtype."""

    q: Any
    k: Any
    weights: Any


IndexerGrads.__module__ = "deepselect_cupy"  # for pickles


def indexer_scores_backward(
    grad: Any,
    q: Any,
    k: Any,
    weights: Any,
    *,
    indices: Any = None,
    begin: Any = None,
    end: Any = None,
    key_mask: Any = None,
    workspace_bytes: int | None = None,
    stream: Any = None,
) -> IndexerGrads:
    """The gradients of `indexer_scores`. The same arguments give the same bits on every run.

    The derivative of the ReLU at 0 is 0. `deepselect_cupy.torch` and `deepselect_cupy.jax` call
    this for you.

    Args:
        grad: float32, of the scores' shape. It is not read where a key is outside its window, or
            masked.
        q, k: As for `indexer_scores`, in bfloat16 or float16; on the host also float32. On a GPU,
            they may have up to 256 dimensions.
        weights, indices, begin, end, key_mask, stream: As for `indexer_scores`.
        workspace_bytes: The most memory to use beyond inputs and outputs. The default is 480 MiB.

    Returns:
        The gradients of `q`, `k` and `weights`. The last is None if `weights` is.

    Example:
        >>> q, k, weights = np.float16([[[2]]]), np.float16([[3], [-5]]), np.float32([[10]])
        >>> grads = ds.indexer_scores_backward(np.float32([[1, 1]]), q, k, weights)
        >>> grads.q.tolist(), grads.k.tolist(), grads.weights.tolist()
        ([[[30.0]]], [[20.0], [0.0]], [[6.0]])
    """
    arrays = {
        "grad": grad, "q": q, "k": k, "weights": weights, "indices": indices, "begin": begin,
        "end": end, "key_mask": key_mask,
    }  # fmt: skip
    result: IndexerGrads = run(_BACKWARD, arrays, {"workspace_bytes": workspace_bytes}, stream)
    return result


def _on_host(call: Call, upstream: Upstream, gradients: Gradients) -> None:
    sums = copies.scratch(call, Layout.contiguous(gradients.grad_k.shape[1:], "float64", HOST))
    call.do(backward_host.backward, upstream, gradients, sums)


def _backward(call: Call, workspace_bytes: Any) -> IndexerGrads:
    given, on_gpu = call.arrays, bool(call.gpu)
    check.array("q", given["q"].layout, check.FLOATS[:2] if on_gpu else check.FLOATS)
    scoring, rows = operands.contiguous(given)
    slots, dimensions = scoring.slots if scoring.indexed else scoring.columns, scoring.q.shape[3]
    if on_gpu and dimensions > backward_gpu.DIMENSIONS[-1]:
        raise ValueError(
            f"q has {dimensions} dimensions; on a GPU, the backward takes up to "
            f"{backward_gpu.DIMENSIONS[-1]}"
        )
    tensors: list[Any] = [check.shaped("grad", given["grad"], ("float32",), *rows, slots)] + [
        (t := given.get(name))
        and call.output(f"grad_{name}", Layout.contiguous(t.shape, t.dtype, call.device))
        for name in IndexerGrads._fields
    ]
    grad, *results = (t and (t if len(rows) == 2 else t.split((1, t.shape[0]))) for t in tensors)
    upstream = Upstream(scoring, grad, scoring.columns)

    each = backward_gpu.key_bytes(dimensions) if on_gpu else 8 * dimensions + 8
    call.workspace.limit(workspace_bytes)
    call.workspace.require(backward_gpu.SPARE_BYTES + each + LINE, scoring.columns)
    most = (call.workspace.free - backward_gpu.SPARE_BYTES) // each
    if scoring.leading[0]:
        step = backward_gpu.backward if on_gpu else _on_host
        in_parts(call, call.workspace.free, most, 1, step, upstream, Gradients(*results))
    return IndexerGrads(*map(call.result, Gradients._fields))


def _results(arrays: dict[str, Any], _: Any) -> Results:
    return {
        f"grad_{name}": (tuple(arrays[name].shape), str(arrays[name].dtype).removeprefix("torch."))
        for name in IndexerGrads._fields
        if name in arrays
    }


_BACKWARD = Function(
    name="indexer_scores_backward",
    operation=_backward,
    results=_results,
    by_row=("grad", "q", "weights", "indices", "begin", "end"),
    shared=("k", "key_mask"),
    outputs=Gradients._fields,
    returns=IndexerGrads,
    numbers=("workspace_bytes",),
    can_batch=lambda *_: False,  # the keys' gradient is a sum over the rows
)
