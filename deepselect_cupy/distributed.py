"""`topk` of rows that are split over the ranks of a process group."""

import contextlib
import functools
import importlib
import math
import weakref
from typing import Any, Unpack

from ._core.checks import integer
from ._core.layout import HOST, Layout, contiguous_strides
from ._core.sizes import INT32_MAX, round_up
from ._runtime import cuda
from ._runtime.call import eager, first
from ._runtime.dispatch import is_traced, run
from ._runtime.launch import VECTOR_BYTES
from ._runtime.libraries import Library, RawArray, library_of
from ._runtime.trace import Call
from ._topk import TopK, api
from ._topk.api import SCALARS, selection, split
from ._topk.checks import Role, checked
from ._topk.merge import merge
from ._topk.options import Options
from ._topk.request import Request
from ._topk.select import select_given, with_outputs

__all__ = ["topk"]
_ABSENT = -1  # the index of a slot that a short shard leaves over
_ROLE = Role("shard")
_MERGE = selection(
    api.rows,
    None,
    name="merge_shards",
    operation=functools.partial(merge, absent_id=_ABSENT),
    by_row=("values", "indices"),
)
_sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _size(communicator: Any, device: int) -> int:
    """CuPy has no public name for it, so the ranks count themselves on first use."""
    if communicator not in _sizes:
        cupy = cuda.require_cupy()
        with cupy.cuda.Device(device):
            communicator.all_reduce(one := cupy.ones(1, "int32"), one)
            _sizes[communicator] = int(one[0])
    return _sizes[communicator]


class _Group:
    """A `cupyx.distributed` communicator or a `torch.distributed` group."""

    def __init__(self, group: Any, device: int) -> None:
        self._group, self._device = group, device
        if any(kind.__module__.startswith("cupyx.") for kind in type(group).__mro__):
            if device == HOST:
                raise ValueError("shard is on the host; with a CuPy group it must be on a GPU")
            self._library, self.size = cuda.require_cupy(), _size(group, device)
            return
        if group is None or type(group).__module__.startswith("torch."):
            self._library = importlib.import_module("torch")
            if not self._library.distributed.is_initialized():
                raise ValueError(
                    "group is None; pass one, or call torch.distributed.init_process_group"
                )
            self.size = self._library.distributed.get_world_size(group)
            return
        raise TypeError(
            f"group is a {type(group).__name__}; it must be a torch.distributed group that this "
            "rank is in, or a cupyx.distributed communicator"
        )

    def all_gather(self, message: Any, everyone: Any, stream: int | None) -> None:
        """Gathers every rank's flat byte array, in the order of `stream`."""
        native = type(message).__module__.partition(".")[0] == self._library.__name__
        with contextlib.ExitStack() as scope:
            if not native:
                if stream is not None:
                    theirs = library_of("group", self._library.empty(0))
                    scope.enter_context(theirs.on_stream(self._device, stream))
                message, everyone = map(self._library.from_dlpack, (message, everyone))
            if self._library.__name__ == "cupy":
                self._group.all_gather(message, everyone, message.size)
            else:
                _newest(self._library.distributed, "all_gather_into_tensor")(
                    everyone, message, self._group
                )


def _newest(module: Any, name: str) -> Any:
    """torch renamed its all-gathers, and warns of the old names."""
    return getattr(module, "all_gather_single" if hasattr(module, "all_gather_single") else name)


def _traced(shard: Any, k: int, base: Any, group: Any, windows: Any, options: Any) -> TopK:
    """Takes `topk`'s steps by calls that torch or JAX can trace."""
    arrays, scalars, stream = split(options, Options)
    nan_rank = "last" if scalars["nan_rank"] in ("last", "skip") else "first"
    order = {"largest": scalars["largest"], "nan_rank": nan_rank, "idx_oob_fill_value": _ABSENT}
    values, indices = api.topk(shard, k, stream=stream, **windows | order)
    best = {"values": values, "indices": indices + (indices >= 0) * base}
    if isinstance(group, str | tuple):  # of JAX's axes
        from jax import lax

        joined = {n: lax.all_gather(a, group, axis=a.ndim - 1, tiled=True) for n, a in best.items()}
    elif hasattr(shard, "new_empty"):
        from torch.distributed import _functional_collectives as collectives
        from torch.distributed import group as groups

        gather, ranks = _newest(collectives, "all_gather_tensor"), group or groups.WORLD
        joined = {
            n: gather(a.movedim(-1, 0).contiguous(), 0, ranks).movedim(0, -1)
            for n, a in best.items()
        }
    else:
        raise TypeError(f"group is {group!r}; under JAX, it must name an axis of the mesh")
    result: TopK = run(_MERGE, joined | arrays, scalars | {"topk": k}, stream)
    return result


def _check(call: Call, topk: Any, **options: Any) -> Request:
    """Checks the options before anything is sent, as those of a `topk` of the shard."""
    return checked(call, _ROLE, call.arrays, topk, options)


def _shard_top(call: Call, topk: int, base: int, **order: Any) -> TopK:
    request = checked(call, _ROLE, call.arrays, topk, SCALARS | order)
    return with_outputs(call, request._replace(base=base, index_fill=_ABSENT), select_given)


def _bytes(library: Library, device: int, *shape: int) -> tuple[int, Any]:
    return library.allocator("uint8", device)(shape, contiguous_strides(shape, 1))


def topk(
    shard: Any,
    topk: int,
    *,
    first_column: int,
    group: Any = None,
    begin: Any = None,
    end: Any = None,
    **options: Unpack[Options],
) -> TopK:
    """`topk` of whole rows, of which each rank holds some columns. Every rank gets the same result.

    Every rank of the group must call it, with the same rows, dtype, `topk` and options.

    Args:
        shard: `[..., n]` bfloat16, float16 or float32. `n` may differ between ranks, and be 0.
            It must be on a device that the group serves: a GPU for NCCL.
        topk: How many to select from each whole row.
        first_column: The column of the whole rows at which this shard starts. Shards may be in any
            order, but must not overlap.
        group: A `torch.distributed` group, by default the world, or a `cupyx.distributed`
            communicator, whose first use waits for its ranks to count themselves. Inside JAX's
            `shard_map`, it is the name of the axis.
        begin, end: One integer a row: use only the shard's own columns `[begin, end)`.
        options: Those of `topk`, other than `hint`, `keep_*` and `block_size`. Indices are columns
            of the whole rows.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> ds.distributed.topk(np.float32([1, 9, 4]), 2, first_column=100).indices.tolist()
        [101, 102]
        >>> dist.destroy_process_group()
    """
    if is_traced("shard", shard):
        return _traced(shard, topk, first_column, group, {"begin": begin, "end": end}, options)
    arrays, scalars, given_stream = split(options, Options)
    scalars["topk"] = topk
    library, _, stream, _, scope, _ = first("shard", shard, given_stream)
    base = integer("first_column", first_column, 0, 2**63 - 1 - INT32_MAX)
    request = eager(_check, {"shard": shard} | arrays, scalars, stream)
    layout = request.operands.input.layout
    device, dtype, leading = layout.device, layout.dtype, layout.shape[:-1]
    ranks, rows, k = _Group(group, device), math.prod(leading), request.k

    # One message holds all of a rank's indices, then all of its values.
    planes = {"int64": (0, 8 * k), dtype: (8 * k * rows, layout.item_size * k)}
    size = round_up(max(1, sum(rows * width for _, width in planes.values())), VECTOR_BYTES)
    with scope or contextlib.nullcontext():
        address, message = _bytes(library, device, size)
        indices, values = (
            RawArray(address + at, Layout.contiguous((*leading, k), kind, device), message)
            for kind, (at, _) in planes.items()
        )
        # NaN is left for the merge to report, so that no rank fails alone while others wait.
        nan_rank = "last" if request.nan_last else "first"
        order = {"topk": k, "base": base, "largest": request.largest, "nan_rank": nan_rank}
        places = {"begin": begin, "end": end, "output_idx": indices, "output_val": values}
        eager(_shard_top, {"shard": shard} | places, order, stream)

        everyone = _bytes(library, device, ranks.size * size)[1]
        ranks.all_gather(message, everyone, stream)
        joined = []
        for kind, (at, width) in planes.items():
            address, plane = _bytes(library, device, rows, ranks.size, width)
            sent = everyone.reshape(ranks.size, size)[:, at : at + rows * width]
            plane[...] = sent.reshape(ranks.size, rows, width).swapaxes(0, 1)
            joined.append(
                RawArray(
                    address, Layout.contiguous((*leading, ranks.size * k), kind, device), plane
                )
            )
        candidates = {"shard": shard, "indices": joined[0], "values": joined[1]}
        result: TopK = eager(_MERGE.operation, candidates | arrays, scalars, stream)
        return result
