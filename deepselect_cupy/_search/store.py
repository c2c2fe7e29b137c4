"""The memory of an Index, and how it changes.

An index starts on the caller's corpus. Its first change moves the vectors into buffers of its own,
with room to spare. They stay contiguous and in order there, so a search is that of a new index.
"""

from typing import Any, NamedTuple

import numpy as np

from .._core import checks as check
from .._core.layout import HOST, Layout, contiguous_strides
from .._core.sizes import INT32_MAX, round_up
from .._runtime import copies, cuda
from .._runtime.call import eager
from .._runtime.libraries import library_of
from .._runtime.trace import Call
from . import operands, plan
from .api import captured
from .gpu import Launches
from .ids import Ids
from .operands import CAPACITY_STEP, Prepared, Search

_MOVED_BYTES = 32 << 20  # at a time, when the vectors close up after a removal


class Arrays(NamedTuple):
    """What a search reads."""

    corpus: Any
    prepared: Any = None
    labels: Any = None  # the ids as int32 [vectors, 2], since JAX may have no int64


class Form(NamedTuple):
    address: int
    rows: int
    dimensions: int
    dtype: str
    device: int


def _form(call: Call) -> tuple[Any, ...]:
    corpus = operands.checked_corpus(call.arrays["corpus"])
    return corpus.address, *corpus.shape, corpus.dtype, call.device


def _count_new(call: Call) -> int:
    corpus = call.arrays["corpus"]
    vectors = check.shaped("vectors", call.arrays["vectors"], (corpus.dtype,), "n", corpus.shape[1])
    return vectors.shape[0]


def _copy(call: Call) -> Any:
    copies.copy(call, call.arrays["source"], call.arrays["target"])
    return call.result("target")


def _prepared_bytes(call: Call, capacity: int) -> int:
    """0 where a prepared copy would not help."""
    corpus = operands.checked_corpus(call.arrays["corpus"])
    dimensions = corpus.shape[1]
    size = Prepared.size(capacity, dimensions)
    helps = call.gpu and corpus.dtype == "float32" and plan.can_bound(dimensions, call.gpu.limits)
    return size if helps and size <= capacity * (2.4 * dimensions + 16) else 0


def _prepare(call: Call, metric: str, first: int) -> tuple[Any, int]:
    """Prepares the vectors from `first` on, in the array "prepared" or else in a new one.

    From 0, it chooses a new frame. It gives that array and its bytes, or None and 0.
    """
    corpus, given = operands.checked_corpus(call.arrays["corpus"]), call.arrays.get("prepared")
    if not (size := given.shape[0] if given else _prepared_bytes(call, corpus.shape[0])):
        return None, 0
    packed = call.output("prepared", Layout.contiguous((size,), "uint8", call.device))
    prepared = Prepared.within(packed, corpus)
    if prepared.halves and first < corpus.shape[0]:
        launches = Launches(call, Search(corpus, corpus, metric, None, prepared), "skip")
        if first == 0:
            launches.frame()
        launches.prepare_points(first, prepared.halves.rows(first, corpus.shape[0] - first, 0))
    return call.result("prepared"), size


def prepare(corpus: Any, metric: str, stream: Any) -> tuple[Any, int]:
    made: tuple[Any, int] = eager(
        _prepare, {"corpus": corpus}, {"metric": metric, "first": 0}, stream
    )
    return made


def _as_labels(ids: np.ndarray) -> np.ndarray:
    return ids.view(np.int32).reshape(-1, 2)


class Store:
    """Every step that can be refused, or run out of memory, comes before the first that changes."""

    def __init__(self, arrays: Arrays, metric: str, ids: np.ndarray | None) -> None:
        """Without `ids`, they are in `arrays` or else are the rows' numbers."""
        self.arrays, self._metric, self._like = arrays, metric, arrays.corpus
        self._library = library_of("corpus", arrays.corpus)
        self._form = Form(*eager(_form, {"corpus": arrays.corpus}, {}, None))
        self.count, self.ids = self._form.rows, Ids()
        self._buffers: Arrays | None = None
        self._retired: list[Arrays] = []  # what a graph may still read
        self._changed = 0  # vectors, since the frame was chosen
        self._most_id = 2**63 - 1 if self._library.has_int64() else INT32_MAX
        if ids is not None:
            ids = self.ids.checked_new(ids, self.count, self._most_id)
            self.arrays = arrays._replace(labels=self.to_device(_as_labels(ids)))
        elif arrays.labels is not None:
            ids = self._library.download(arrays.labels).view(np.int64)[:, 0]
        self.ids.extend(np.arange(self.count) if ids is None else ids)

    @property
    def spare_bytes(self) -> int:
        """What the buffers hold beyond the vectors."""
        assert self._buffers
        held = sum(array.nbytes for array in self._buffers if array is not None)
        return int(held - self._buffers.corpus[: self.count].nbytes)

    @property
    def owns_vectors(self) -> bool:
        return self._buffers is not None

    def copy_of_vectors(self) -> Any:
        made = self._empty((self.count, self._form.dimensions), self._form.dtype)
        eager(_copy, {"target": made, "source": self.arrays.corpus}, {}, None)
        return self._library.result(made, self._like)

    def to_device(self, array: np.ndarray) -> Any:
        return self._library.placed(array, self._like)

    def count_new(self, vectors: Any) -> int:
        """Checks vectors that are to be added."""
        return int(eager(_count_new, {"corpus": self.arrays.corpus, "vectors": vectors}, {}, None))

    def add(self, vectors: Any, ids: np.ndarray) -> None:
        first, stop = self.count, self.count + (count := self.count_new(vectors))
        ids = self.ids.checked_new(ids, count, self._most_id)
        if stop > INT32_MAX:
            raise ValueError(f"vectors would bring the index to {stop}; it must stay under 2**31")
        if not count:
            return
        # A frame that has grown stale would leave the filter blunt, though no result wrong.
        refits = 8 * (self._changed + count) > first
        buffers = self._room(stop, overwrites=refits)
        eager(_copy, {"target": buffers.corpus[first:stop], "source": vectors}, {}, None)
        self._library.upload(buffers.labels[first:stop], _as_labels(ids))
        self.ids.extend(ids)
        is_labelled = self.arrays.labels is not None or (ids != np.arange(first, stop)).any()
        self._publish(buffers, stop, 0 if refits else first, is_labelled)

    def remove(self, ids: np.ndarray) -> int:
        ids = ids.view(np.int64)  # an id of 2**63 or more turns negative, and so stays unknown
        is_gone = np.isin(self.ids.in_order(), ids)
        if not is_gone.any():
            return 0
        rows, count = np.flatnonzero(~is_gone), self.count
        buffers, places = self._room(count, overwrites=True), self._empty(rows.shape, "int64")
        self._library.upload(places, rows)
        step = max(1, _MOVED_BYTES // max(1, buffers.corpus[:1].nbytes))
        for first in range(int(is_gone.argmax()), len(rows), step):
            self._library.move_rows(buffers.corpus, first, places[first : first + step])
        self.ids.keep(rows, ids)
        self._library.upload(buffers.labels[: len(rows)], _as_labels(self.ids.in_order()))
        self._publish(buffers, len(rows), 0, True)
        return count - len(rows)

    def _empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._library.allocator(dtype, self._form.device)(
            shape, contiguous_strides(shape, 1)
        )[1]

    def _synchronize(self) -> None:
        if self._form.device != HOST:
            cuda.require_cupy().cuda.Device(self._form.device).synchronize()

    def _room(self, count: int, overwrites: bool) -> Arrays:
        """Buffers that hold the present vectors and ids, and have room for `count`.

        JAX takes its arrays never to change, so what it has seen is not overwritten.
        """
        self._synchronize()  # a search on any stream may still be reading
        buffers = self._buffers
        fits = buffers and count <= len(buffers.corpus) <= 4 * count + CAPACITY_STEP
        if buffers and fits and not (overwrites and self._library.converts_results):
            return buffers
        capacity, source = round_up(count + count // 4, CAPACITY_STEP), self.arrays.corpus
        size = eager(_prepared_bytes, {"corpus": source}, {"capacity": capacity}, None)
        buffers = Arrays(
            self._empty((capacity, self._form.dimensions), self._form.dtype),
            self._empty((size,), "uint8") if size else None,
            self._empty((capacity, 2), "int32"),
        )
        eager(_copy, {"target": buffers.corpus[: self.count], "source": source}, {}, None)
        self._library.upload(buffers.labels[: self.count], _as_labels(self.ids.in_order()))
        return buffers

    def _publish(self, buffers: Arrays, count: int, first: int, is_labelled: bool) -> None:
        """Makes the buffers' first `count` vectors the index's. Those from `first` on are new."""
        corpus, is_moved = buffers.corpus[:count], buffers is not self._buffers
        first = 0 if is_moved else first
        if buffers.prepared is not None:
            scalars = {"metric": self._metric, "first": first}
            eager(_prepare, {"corpus": corpus, "prepared": buffers.prepared}, scalars, None)
        self._synchronize()  # so that a search may follow on any stream
        if is_moved and self._form.address in captured:
            captured.remove(self._form.address)
            self._retired.append(self.arrays)
        made = corpus, buffers.prepared, buffers.labels[:count] if is_labelled else None
        self.arrays = Arrays(
            *(a if a is None else self._library.result(a, self._like) for a in made)
        )
        self._like = self.arrays.corpus
        self._form = Form(*eager(_form, {"corpus": self._like}, {}, None))
        self._changed = self._changed + count - first if first else 0
        self._buffers, self.count = buffers, count
