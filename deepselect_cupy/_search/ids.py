"""The ids of an Index's vectors, kept on the host, where they are checked and looked up."""

from typing import Any

import numpy as np

from .._runtime.libraries import library_of


def on_host(ids: Any) -> np.ndarray:
    """Checks a list or an array of ids, and gives a copy of it in int64, or uint64 if unsigned."""
    is_array = hasattr(type(ids), "__dlpack__")
    found = library_of("ids", ids).download(ids) if is_array else np.asarray(ids)
    if found.size and found.dtype.kind not in "iu":
        raise TypeError(f"ids has dtype {found.dtype}; it must hold integers below 2**63")
    if found.ndim != 1:
        raise ValueError(f"ids has shape {found.shape}; it must be [vectors]")
    return found.astype(np.uint64 if found.dtype.kind == "u" else np.int64)


def _holds(ascending: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return ascending.searchsorted(ids, "right") > ascending.searchsorted(ids)


class Ids:
    """The ids in the order in which they were added.

    They are also kept in sorted runs, each under half as long as the one before. So checking and
    adding new ids takes amortised time in proportion to their number, but for a logarithm.
    """

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = [np.empty(0, np.int64)]
        self._runs: list[np.ndarray] = []

    def in_order(self) -> np.ndarray:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0]

    def checked_new(self, ids: np.ndarray, count: int, most: int) -> np.ndarray:
        """Gives these ids in int64, if they suit `count` more vectors and none exceeds `most`."""
        if len(ids) != count:
            raise ValueError(
                f"ids has {len(ids)} entries; it must have {count}, one for each vector"
            )
        ascending = np.sort(ids)
        if len(found := ascending[(ascending < 0) | (ascending > most)]):
            raise ValueError(f"ids holds {found[0]}; an id must be from 0 to {most}")
        if len(found := ascending[1:][ascending[1:] == ascending[:-1]]):
            raise ValueError(f"ids holds {found[0]} twice")
        for run in self._runs:
            if len(found := ascending[_holds(run, ascending.view(np.int64))]):
                raise ValueError(
                    f"a new vector would get the id {found[0]}, which the index has; pass ids "
                    "that it does not have"
                )
        return ids.view(np.int64)

    def extend(self, ids: np.ndarray) -> None:
        self._parts.append(run := ids)
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
        self._runs.append(np.sort(run, kind="stable"))

    def keep(self, rows: np.ndarray, gone: np.ndarray) -> None:
        """Keeps these rows, which are all but those of the ids that are `gone`."""
        self._parts = [self.in_order()[rows]]
        self._runs = [run[~np.isin(run, gone)] for run in self._runs]
