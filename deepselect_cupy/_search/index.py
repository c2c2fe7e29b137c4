"""`Index`."""

import functools
import os
import sys
from typing import Any, Unpack

import numpy as np

from .._core.checks import choice
from .._runtime.dispatch import is_traced, torch_observes
from .._runtime.libraries import library_of
from .._topk import TopK
from .._topk.options import KnnOptions
from . import index_file, store
from .api import Metric, as_float32, run_search
from .ids import on_host
from .operands import METRICS
from .store import Arrays, Store


class Index:
    """A corpus that is prepared once for many searches, and that can grow and shrink.

    On a GPU, a float32 corpus gets a float16 copy, so that a search reads about half the bytes.

    Args:
        corpus: As for `knn`. It is kept, and not copied, until the first `add` or `remove`. The
            index never writes it, and until then nobody else may.
        metric: As for `knn`.
        ids: One for each vector, in a list or an array: distinct, and from 0 to 2**63 - 1. By
            default, a vector's id is the number of vectors that were added before it.
        stream: As for `topk`.

    Example:
        >>> index = ds.Index(np.float32([[0, 0], [3, 4]]), metric="l2", ids=[70, 80])
        >>> index.add(np.float32([[1, 0]]), ids=[90])
        >>> index.remove([70])
        1
        >>> index.search(np.float32([0, 1]), 2).indices.tolist()
        [90, 80]
    """

    def __init__(
        self, corpus: Any, *, metric: Metric = "ip", ids: Any = None, stream: Any = None
    ) -> None:
        self._metric, corpus = choice("metric", metric, METRICS), as_float32(corpus, stream)
        self._arrays, self._nbytes, self._removed = Arrays(corpus), 0, 0
        self._store: Store | None = None
        self._version: int | None = None
        if not is_traced("corpus", corpus):
            prepared, self._nbytes = store.prepare(corpus, metric, stream)
            self._arrays = Arrays(corpus, prepared)
            self._version = library_of("corpus", corpus).version(corpus)
        elif ids is not None:
            raise TypeError("ids was given for a traced corpus; build the Index outside the trace")
        if ids is not None:
            self._store = Store(self._arrays, metric, on_host(ids))
            self._arrays = self._store.arrays
            self._nbytes += 8 * len(self)
        if type(corpus).__module__.startswith("jax"):
            _register_with_jax()

    def __len__(self) -> int:
        corpus = self._arrays.corpus
        return corpus.shape[0] if hasattr(corpus, "shape") else self._stored().count

    @property
    def nbytes(self) -> int:
        """The memory that it holds beyond its vectors, on their device."""
        return self._nbytes

    @property
    def ids(self) -> Any:
        """The vectors' ids in the order added, as a new array of the corpus's library."""
        return self._stored().to_device(self._stored().ids.in_order())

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
        """`knn(queries, vectors, k, metric=metric, nan_rank="skip")` bit for bit, but with ids.

        The vectors, and so a `mask`, are in the order of `ids`.
        """
        if options.setdefault("nan_rank", "skip") != "skip":
            raise ValueError(f'nan_rank is {options["nan_rank"]!r}; for an Index it must be "skip"')
        if not torch_observes():
            self._check_corpus()
        corpus, prepared, labels = self._arrays
        arrays = {
            "queries": queries, "corpus": corpus, "mask": mask, "prepared": prepared,
            "labels": labels,
        }  # fmt: skip
        return run_search(arrays, k, self._metric, sorted, workspace_bytes, options)

    def add(self, vectors: Any, *, ids: Any = None) -> None:
        """Copies more vectors into the index. It waits for the GPU.

        Args:
            vectors: `[n, D]`, of the corpus's dtype and on its device. float64 counts as float32.
            ids: As for `Index`. None of them may be in the index already.
        """
        stored, vectors = self._stored(), as_float32(vectors, None, "vectors")
        if ids is None:
            ids = self._removed + len(self) + np.arange(stored.count_new(vectors))
        stored.add(vectors, on_host(ids))
        self._follow(stored)

    def remove(self, ids: Any) -> int:
        """Removes the vectors of these ids, and returns how many there were. It waits for the GPU.

        An id that is not in the index is passed over.
        """
        count = (stored := self._stored()).remove(on_host(ids))
        self._removed += count
        self._follow(stored)
        return count

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the vectors, their ids and the metric to a file, which it replaces atomically."""
        ids, corpus = self._stored().ids.in_order(), self._arrays.corpus
        vectors, added = library_of("corpus", corpus).download(corpus), self._removed + len(ids)
        index_file.write(path, index_file.Contents(vectors, ids, self._metric, added))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, like: Any = None) -> "Index":
        """Opens a file that `save` wrote.

        Args:
            path: The file.
            like: An array in whose library and on whose device the vectors are to lie. By default,
                they are NumPy's.

        Raises:
            ValueError: The file is damaged, is no index, or is of a later version.
        """
        library = None if like is None else library_of("like", like)
        try:
            vectors, ids, metric, added = index_file.read(path)
            corpus = library.placed(vectors, like) if library else vectors
            is_plain = np.array_equal(ids, np.arange(len(vectors)))
            index = cls(corpus, metric=metric, ids=None if is_plain else ids)  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{os.fspath(path)} cannot be loaded as an Index: {error}") from error
        index._removed = added - len(vectors)
        return index

    def _check_corpus(self) -> None:
        corpus, version = self._arrays.corpus, self._version
        if version is not None and library_of("corpus", corpus).version(corpus) != version:
            raise RuntimeError(
                "the corpus, or a tensor that shares its memory, has been written since the Index "
                "was built. Change an Index with add and remove, or build it on a clone."
            )

    def _stored(self) -> Store:
        self._check_corpus()
        self._store = self._store or Store(self._arrays, self._metric, None)
        return self._store

    def _follow(self, stored: Store) -> None:
        if stored.arrays is not self._arrays:
            self._arrays, self._nbytes, self._version = stored.arrays, stored.spare_bytes, None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no prepared copy, so that it does not depend on that copy's format."""
        self._check_corpus()
        corpus, _, labels = self._arrays
        settings: dict[str, Any] = {"metric": self._metric}
        if labels is not None:
            settings["ids"] = self._stored().ids.in_order()
        if self._store and self._store.owns_vectors:  # a view would bring its whole buffer
            corpus = self._store.copy_of_vectors()
        return functools.partial(Index, **settings), (corpus,), self._removed or None

    def __setstate__(self, removed: int) -> None:
        self._removed = removed


def _flattened(index: Index) -> tuple[tuple[Any, ...], tuple[str, int, int]]:
    return tuple(index._arrays), (index._metric, index._nbytes, index._removed)


def _unflattened(settings: tuple[str, int, int], arrays: tuple[Any, ...]) -> Index:
    index = object.__new__(Index)
    index._metric, index._nbytes, index._removed = settings
    index._arrays, index._store, index._version = Arrays(*arrays), None, None
    return index


@functools.cache
def _register_with_jax() -> None:
    """So that an Index can be an argument of `jit`. A closure would make its arrays constants."""
    sys.modules["jax"].tree_util.register_pytree_node(Index, _flattened, _unflattened)


Index.__module__ = "deepselect_cupy"  # for pickles
