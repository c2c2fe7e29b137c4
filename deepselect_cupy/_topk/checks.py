"""Checks a `topk` call as a whole. A call like an earlier one costs a single cache lookup."""

import functools
import inspect
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._core import checks as check
from .._core.aliasing import Aliasing
from .._core.checks import FLOATS, INTEGERS
from .._core.layout import HOST, Layout
from .._runtime.libraries import Allocator, Library
from .request import Operands, Request

INT32_MAX = 2**31 - 1
_INDEX_MAX = {"int32": INT32_MAX, "int64": 2**63 - 1}
NAMES = Operands._fields
NO_VALUE = -math.inf


class Role(NamedTuple):
    """How a function that selects through `topk`'s machinery differs from it."""

    name: str = "input"
    k_name: str = "topk"
    dtypes: tuple[str, ...] = FLOATS
    base: int = 0
    absent_id: int | None = None  # by default, the index fill


@dataclass(frozen=True, eq=False, slots=True)  # compared by identity, as Request is
class Call:
    request: Request
    make_indices: Allocator | None
    make_values: Allocator | None
    copied: tuple[int, ...]  # the places of inputs whose rows a kernel cannot read as they are
    aliasing: Aliasing


def _call(
    library: Library,
    has_int64: bool,
    layouts: tuple[Any, ...],
    _fill_text: str | None,  # -0.0 equals 0.0, so its text has to tell their calls apart
    topk: Any,
    sorted: Any,
    sorted_index: Any,
    indices_type: Any,
    idx_oob_fill_value: Any,
    value_oob_fill_value: Any,
    return_value: Any,
    abort_when_nan_found: Any,
    largest: Any,
    nan_rank: Any,
    page_size: Any,
    role: Role | None,
) -> Call:
    source, indices, values, *per_row, ids, table = layouts
    name, k_name, dtypes, base, absent_id = role or Role()
    check.rows(name, source, dtypes)
    if ids and check.array("indices", ids, INTEGERS).shape != source.shape:
        raise ValueError(
            f"indices has shape {ids.shape}; it must be that of {name}, {source.shape}"
        )
    k = check.integer(k_name, topk, 0, INT32_MAX)
    if check.flag("sorted", sorted) & check.flag("sorted_index", sorted_index):
        raise ValueError("sorted and sorted_index are both true; choose one order")
    check.choice("nan_rank", nan_rank, ("first", "last", None))
    if not check.flag("return_value", return_value) and values:
        raise ValueError("output_val was given, but return_value is false; drop one of them")
    aborts = check.flag("abort_when_nan_found", abort_when_nan_found)

    leading, device = source.shape[:-1], source.device
    shape = (*leading, k)
    index_types = INTEGERS if indices_type is None else (check.index_type(indices_type),)
    make_indices = make_values = None
    if indices:
        check.output("output_idx", indices, index_types, shape)
    elif has_int64 or "int32" in index_types:
        indices = Layout.contiguous(shape, index_types[-1] if has_int64 else "int32", device)
        make_indices = library.allocator(indices)
    else:
        raise ValueError("indices_type is int64; JAX needs jax_enable_x64 for that")
    if values:
        check.output("output_val", values, (source.dtype,), shape)
    elif return_value:
        values = Layout.contiguous(shape, source.dtype, device)
        make_values = library.allocator(values)

    per_row = [
        check.per_row(name, layout, leading)
        for name, layout in zip(NAMES[3:-2], per_row, strict=True)
    ]
    if table is None:
        if page_size is not None or per_row[-1]:
            raise ValueError(
                f"{'page_rows' if page_size is None else 'page_size'} needs a page_table"
            )
    elif len(check.array("page_table", table, ("int32",)).shape) != 2:
        raise ValueError(f"page_table has shape {table.shape}; it must be [tables, pages]")

    operands = [source, indices, values, *per_row, ids, table]
    copied = tuple(
        place
        for place in (0, NAMES.index("indices"))
        if layouts[place] and device != HOST and not layouts[place].has_contiguous_rows()
    )
    for place in copied:
        operands[place] = Layout.contiguous(source.shape, layouts[place].dtype, device)
    most = _INDEX_MAX[indices.dtype]
    fill = check.integer("idx_oob_fill_value", idx_oob_fill_value, -most - 1, most)
    request = Request(
        Operands._make(operands),
        k,
        check.flag("largest", largest),
        bool(sorted),
        nan_rank or ("abort" if aborts else "mark"),
        fill,
        check.float_bits("value_oob_fill_value", value_oob_fill_value, source.dtype),
        check.integer("page_size", page_size, 1, INT32_MAX) if table else 1,
        base=base,
        absent_id=fill if absent_id is None else absent_id,
    )
    return Call(request, make_indices, make_values, copied, Aliasing(NAMES, layouts))


_cached = functools.lru_cache(maxsize=4096, typed=True)(_call)
SCALARS = tuple(inspect.signature(_call).parameters)[4:]
_FILL = SCALARS.index("value_oob_fill_value")


def checked(library: Library, layouts: tuple[Layout | None, ...], scalars: tuple[Any, ...]) -> Call:
    """`scalars` are the arguments named in SCALARS."""
    fill = None if scalars[_FILL] is NO_VALUE else repr(scalars[_FILL])
    try:
        return _cached(library, library.has_int64(), layouts, fill, *scalars)
    except TypeError:
        pass  # perhaps just an unhashable argument, which the checks can name
    return _call(library, library.has_int64(), layouts, fill, *scalars)
