"""`topk` of rows that are split over the ranks of a process group."""

import contextlib
import importlib
import math
from typing import Any

from ._core.checks import integer
from ._core.layout import HOST, Layout, View
from ._runtime import driver as _cuda
from ._runtime import views as _views
from ._runtime.libraries import Library, Part, library_of
from ._topk import TopK
from ._topk import options as _options
from ._topk.api import run
from ._topk.checks import INT32_MAX, NAMES, Role, checked
from ._topk.plan import VECTOR_BYTES, round_up
from ._topk.request import Request

__all__ = ["topk"]
_ABSENT = -1  # the index of a slot that a short shard leaves over
_MERGING = Role("shard", absent_id=_ABSENT)


class _Group:
    """A `cupyx.distributed` communicator or a `torch.distributed` group."""

    def __init__(self, group: Any, device: int) -> None:
        self._group, self._device = group, device
        if hasattr(group, "_n_devices"):  # CuPy has no public name for its size
            if device == HOST:
                raise ValueError("shard is on the host; with a CuPy group it must be on a GPU")
            self._library, self.size = _cuda.require_cupy(), group._n_devices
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

    def all_gather(self, own: Any, everyone: Any, stream: int | None) -> None:
        """Of flat byte arrays, in the order of `stream`."""
        native = type(own).__module__.partition(".")[0] == self._library.__name__
        with contextlib.ExitStack() as scope:
            if not native:
                if stream is not None:
                    theirs = library_of("group", self._library.empty(0))
                    scope.enter_context(theirs.on_stream(self._device, stream))
                own, everyone = map(self._library.from_dlpack, (own, everyone))
            if self._library.__name__ == "cupy":
                self._group.all_gather(own, everyone, own.size)
            else:
                self._library.distributed.all_gather_into_tensor(everyone, own, self._group)


def _checked(
    library: Library, stream: int | None, shard: View, options: _options.Options
) -> Request:
    """Checks the options before anything is sent, as those of a `topk` of the shard."""
    views = [shard] + [
        (0, None, None)
        if array is None
        else _views.other(name, array, library, shard[1].device, stream)[0]
        for name, array in zip(NAMES[1:], options.arrays, strict=True)
    ]
    addresses, layouts, _ = zip(*views, strict=True)
    call = checked(library, layouts, options.scalars)
    call.aliasing.check(addresses)
    return call.request


def _bytes(library: Library, device: int, *shape: int) -> tuple[int, Any]:
    return library.allocator(Layout.contiguous(shape, "uint8", device))()


def topk(
    shard: Any,
    topk: int,
    *,
    first_column: int,
    group: Any = None,
    begin: Any = None,
    end: Any = None,
    **options: Any,
) -> TopK:
    """`topk` of whole rows, of which each rank holds some columns. Every rank gets the same result.

    Every rank of the group must call it, with the same rows, dtype, `topk` and options.

    Args:
        shard: `[..., n]` bfloat16, float16 or float32. `n` may differ between ranks, and be 0.
        topk: How many to select from each whole row.
        first_column: The column of the whole rows at which this shard starts.
        group: A `torch.distributed` group, by default the world, or a `cupyx.distributed`
            communicator.
        begin, end: One integer a row: use only the shard's own columns `[begin, end)`.
        options: Those of `topk`, other than `hint`. Indices are columns of the whole rows.
    """
    merging = _options.gather(_MERGING, topk, options)
    library, stream, source, scope = _views.first("shard", shard, merging.stream)
    device, dtype, leading = source[1].device, source[1].dtype, source[1].shape[:-1]
    role = Role("shard", base=integer("first_column", first_column, 0, 2**63 - 1 - INT32_MAX))
    request = _checked(library, stream, source, merging)
    ranks, rows, k = _Group(group, device), math.prod(leading), request.k

    # One message holds all of a rank's indices, then all of its values.
    planes = {"int64": (0, 8 * k), dtype: (8 * k * rows, source[1].item_size * k)}
    size = round_up(max(1, sum(rows * width for _, width in planes.values())), VECTOR_BYTES)
    with scope or contextlib.nullcontext():
        address, own = _bytes(library, device, size)
        indices, values = (
            Part(address + at, Layout.contiguous((*leading, k), kind, device), own)
            for kind, (at, _) in planes.items()
        )
        # NaN is left for the merge to report, so that no rank fails alone while others wait.
        order = {
            "largest": request.largest,
            "nan_rank": "last" if request.on_nan == "last" else "first",
        }
        places = {"begin": begin, "end": end, "output_idx": indices, "output_val": values}
        local = _options.gather(role, k, order, (), idx_oob_fill_value=_ABSENT, **places)
        run(library, stream, shard, source, local.arrays, local.scalars)

        everyone = _bytes(library, device, ranks.size * size)[1]
        ranks.all_gather(own, everyone, stream)
        joined = []
        for kind, (at, width) in planes.items():
            address, plane = _bytes(library, device, rows, ranks.size, width)
            sent = everyone.reshape(ranks.size, size)[:, at : at + rows * width]
            plane[...] = sent.reshape(ranks.size, rows, width).swapaxes(0, 1)
            joined.append(
                Part(address, Layout.contiguous((*leading, ranks.size * k), kind, device), plane)
            )
        merging = _options.gather(_MERGING, k, options, indices=joined[0])
        return run(library, stream, shard, joined[1], merging.arrays, merging.scalars)
