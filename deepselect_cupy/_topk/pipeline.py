"""Selects among scores that a scorer computes, in parts that fit the workspace.

Dense: the scorer stores all scores of some queries, and a selection reads them.

Fused: the scorer stores the scores of a sample of the keys, and a selection takes a threshold from
those. The scorer then lists the scores that pass it, and a selection reads the lists. A dense pass
follows for the queries whose lists fell short or overflowed. For the others it has nothing to do.

The requests here have a placeholder for their input, until the scores have a place.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol, Self

from .._core.layout import Shape, Tensor
from .._core.sizes import divide_up
from .._core.symbols import apply
from .._runtime.loops import loop
from .._runtime.trace import Call
from .._runtime.workspace import LINE, Buffers, buffer_bytes, row_bytes
from .fusion import PASSED, Fusion
from .general import scratch_bytes
from .request import Request
from .select import select


class Scorer(Protocol):
    """The indexer or the vector search, for some queries. It is a tuple, so a loop can take it."""

    @property
    def leading(self) -> Shape:
        """The axes that number its queries."""

    @property
    def columns(self) -> int: ...

    def cut(self, first: int, count: int, axis: int) -> Self:
        """The scorer of only some queries along one of the leading axes."""

    def unit(self, call: Call) -> int:
        """With a multiple of so many queries, `store` leaves no block partly idle."""

    def buffers(self, call: Call, wanted: Request) -> Buffers:
        """What `store` needs: the "scores", any "ids" of theirs, and whatever else."""

    def store(self, call: Call, wanted: Request, buffers: dict[str, Tensor]) -> Request:
        """Stores all scores, and gives the request that selects among them."""

    def list(self, call: Call, wanted: Request, how: Fusion, buffers: dict[str, Tensor]) -> None:
        """Finds a `threshold`, and lists what passes it. It gets `list_buffers` and "counters"."""

    def unfinished(self, counters: Tensor) -> Self:
        """The scorer that passes over each query whose counters say that it has its result."""


def in_parts(
    call: Call, room: int, most: int, unit: int, step: Callable[..., None], queries: Any,
    results: Any, *more: Any,
) -> None:  # fmt: skip
    """Calls `step(call, queries, results, *more)` on parts of at most `most` queries.

    A part is some whole sequences, or some queries of one sequence, in a multiple of `unit`. It may
    take `room` bytes of the workspace. Both `queries` and `results` must have a `cut`.
    """
    if math.prod(leading := queries.leading) <= most:
        with call.workspace.borrowed():
            return step(call, queries, results, *more)
    arguments = most, unit, step, queries, results, *more
    if len(leading) == 2 and leading[0] > 1:
        loop(call, room, leading[0], apply(max, 1, most // leading[1]), 1, _part, 0, *arguments)
    else:
        loop(call, room, leading[-1], most, unit, _part, len(leading) - 1, *arguments)


def _part(
    call: Call, first: int, count: int, axis: int, most: int, unit: int, step: Callable[..., None],
    queries: Any, results: Any, *more: Any,
) -> None:  # fmt: skip
    cuts = queries.cut(first, count, axis), results.cut(first, count, axis)
    in_parts(call, call.workspace.free, most, unit, step, *cuts, *more)


def dense_bytes(call: Call, scorer: Scorer, wanted: Request) -> int:
    """The workspace that `dense` needs for each query."""
    buffers = scorer.buffers(call, wanted)
    scratch = scratch_bytes(call, wanted, buffers["scores"][0], "ids" in buffers)
    return buffer_bytes(buffers) + scratch


def dense(call: Call, scorer: Scorer, wanted: Request) -> None:
    room, each = call.workspace.free, dense_bytes(call, scorer, wanted)
    most = room // each if each else math.prod(scorer.leading)
    in_parts(call, room, most, scorer.unit(call), _dense_part, scorer, wanted)


def _dense_part(call: Call, scorer: Scorer, wanted: Request) -> None:
    buffers = call.workspace.allocate(scorer.leading, scorer.buffers(call, wanted))
    select(call, scorer.store(call, wanted, buffers))


def list_buffers(capacity: int, rank: int) -> Buffers:
    """A list of scores with their columns, and the best of a sample with their places in it."""
    lists = {"scores": (capacity, "float32"), "ids": (capacity, "int32")}
    return lists | {"best": (rank, "float32"), "places": (rank, "int32")}


def fused_parts(
    call: Call, scorer: Scorer, wanted: Request, how: Fusion, more: Buffers, shared_bytes: int = 0
) -> tuple[int, int] | None:
    """The `room` and `most` of `in_parts` for `fused`, or None if not even one query fits.

    `scorer.list` takes `more` for each query, and `shared_bytes` for all of a part's.
    """
    sampled, free = divide_up(scorer.columns, how.step), call.workspace.free
    sampling = row_bytes(sampled) + scratch_bytes(call, wanted._replace(k=how.rank), sampled)
    each = LINE + buffer_bytes(list_buffers(how.capacity, how.rank)) + buffer_bytes(more)
    each += apply(max, sampling, scratch_bytes(call, wanted, how.capacity))
    # The counters last through the dense pass, which needs room for one query at least.
    redo = dense_bytes(call, scorer, wanted)
    # A part has at most one sequence, since the kernels list for only one.
    most = apply(min, (free - shared_bytes) // each, (free - redo) // LINE, scorer.leading[-1])
    return (apply(min, free, shared_bytes + most * (each + redo)), most) if most > 0 else None


def fused(call: Call, scorer: Scorer, wanted: Request, how: Fusion) -> None:
    """Serves one part: see `fused_parts`."""
    # Each query's counters have a cache line to themselves, or else their atomics would queue.
    counters = call.workspace.rows(scorer.leading, LINE // 4, "int32")
    with call.workspace.borrowed():
        buffers = call.workspace.allocate(scorer.leading, list_buffers(how.capacity, how.rank))
        scorer.list(call, wanted, how, buffers | {"counters": counters})
        lists = wanted.on(input=buffers["scores"], ids=buffers["ids"], counters=counters)
        select(call, lists.on(end=counters.column(PASSED))._replace(absent_id=-1))
    dense(call, scorer.unfinished(counters), wanted._replace(skips_empty=True))


def threshold(
    call: Call, columns: int, how: Fusion, buffers: dict[str, Tensor], ranking: Request,
    sample: Callable[[Tensor, Request], Request],
) -> dict[str, Any]:  # fmt: skip
    """Ranks a sample into `buffers`, and gives the fields that tell a scorer of its threshold.

    `sample(scores, ranking)` stores the sample's scores, and gives the request that ranks them.
    """
    best, places = buffers["best"], buffers["places"]
    ranking = ranking._replace(k=best.shape[-1], by_rank=True)
    with call.workspace.borrowed():
        scores = call.workspace.rows(best.shape[:-1], divide_up(columns, how.step))
        select(call, sample(scores, ranking.on(input=scores, output_val=best, output_idx=places)))
    fields = {
        "threshold": best.column(how.rank - 1),
        "threshold_place": places.column(how.rank - 1),
    }
    return fields | {"sample_step": how.step}
