"""Describes a function that takes `topk`'s options, and returns a `TopK`."""

from collections.abc import Callable
from typing import Any

from .._core.checks import index_type
from .._core.layout import Shape
from .._runtime.function import Function, Results
from . import TopK
from .options import SCALARS

_WORDS = ("indices_type", "nan_rank")
_NUMBERS = ("topk", *(name for name in SCALARS if name not in _WORDS))


def selection(
    leading: Callable[[Shape], Shape], dtype: str | None, *, by_row: tuple[str, ...],
    tables: tuple[str, ...] = (), numbers: tuple[str, ...] = (), words: tuple[str, ...] = (),
    **rest: Any,
) -> Function:  # fmt: skip
    """`leading` gives the results' leading axes from the first array's shape."""

    def results(arrays: dict[str, Any], scalars: dict[str, Any]) -> Results:
        shape = *leading(tuple(arrays[by_row[0]].shape)), scalars["topk"]
        made: Results = {"output_idx": (shape, index_type(scalars["indices_type"] or "int64"))}
        return made | {"output_val": (shape, dtype)} if scalars["return_value"] else made

    return Function(
        results=results,
        by_row=(*by_row, "output_idx_offset"),
        tables=(*tables, "page_rows", "page_table"),
        outputs=("output_val", "output_idx", "output_raw_idx"),
        returns=TopK,
        numbers=_NUMBERS + numbers,
        words=_WORDS + words,
        **rest,
    )


def rows(shape: Shape) -> Shape:
    return shape[:-1]
