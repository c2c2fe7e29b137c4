"""Checks a selection's arguments as a whole."""

from typing import Any, NamedTuple

from .._core import checks as check
from .._core.checks import FLOATS, INTEGERS
from .._core.layout import Layout, Tensor
from .._core.sizes import INT32_MAX
from .._runtime.trace import Call
from .options import OUTPUTS
from .request import Operands, Request

_INDEX_MAX = {"int32": INT32_MAX, "int64": 2**63 - 1}
_PER_ROW = ("begin", "end", "output_idx_offset", "page_rows")


class Role(NamedTuple):
    """What a function calls its main array and its k, and the dtypes that it takes."""

    name: str = "input"
    k_name: str = "topk"
    dtypes: tuple[str, ...] = FLOATS


def _outputs(
    call: Call, arrays: dict[str, Tensor], shape: tuple[int, ...], dtype: str, options: Any
) -> tuple[Tensor, Tensor | None]:
    """The indices and the values. One that is yet to be made has the address 0."""
    indices, values = arrays.get("output_idx"), arrays.get("output_val")
    wanted = options["indices_type"]
    index_types = INTEGERS if wanted is None else (check.index_type(wanted),)
    if indices:
        check.output("output_idx", indices.layout, index_types, shape)
    else:
        narrow = index_types == ("int32",) or not call.current(call.library.has_int64)
        if narrow and "int32" not in index_types:
            raise ValueError("indices_type is int64; JAX needs jax_enable_x64 for that")
        indices = Tensor(0, Layout.contiguous(shape, "int32" if narrow else "int64", call.device))
    if not check.flag("return_value", options["return_value"]):
        if values:
            raise ValueError("output_val was given, but return_value is false; drop one of them")
    elif values:
        check.output("output_val", values.layout, (dtype,), shape)
    else:
        values = Tensor(0, Layout.contiguous(shape, dtype, call.device))
    return indices, values


def _page_size(arrays: dict[str, Tensor], page_size: Any) -> int:
    if not (table := arrays.get("page_table")):
        if page_size is not None or "page_rows" in arrays:
            name = "page_rows" if page_size is None else "page_size"
            raise ValueError(f"{name} needs a page_table")
        return 1
    if len(check.array("page_table", table.layout, ("int32",)).shape) != 2:
        raise ValueError(f"page_table has shape {table.shape}; it must be [tables, pages]")
    return check.integer("page_size", page_size, 1, INT32_MAX)


def _kept(k: int, options: Any) -> tuple[int, int]:
    first, last = (check.integer(n, options[n], 0, INT32_MAX) for n in ("keep_first", "keep_last"))
    if first + last > k:
        raise ValueError(
            f"keep_first is {first} and keep_last is {last}; their sum must be at most topk, {k}"
        )
    return first, last


def checked(call: Call, role: Role, arrays: dict[str, Tensor], topk: Any, options: Any) -> Request:
    """`arrays` are named as `topk`'s are, but for the role's. `options` has all of SCALARS."""
    source = arrays[role.name]
    check.rows(role.name, source.layout, role.dtypes)
    k, leading = check.integer(role.k_name, topk, 0, INT32_MAX), source.shape[:-1]
    by_rank = check.flag("sorted", options["sorted"])
    if check.flag("sorted_index", options["sorted_index"]) and by_rank:
        raise ValueError("sorted and sorted_index are both true; choose one order")
    nan_rank = check.choice("nan_rank", options["nan_rank"], ("first", "last", "skip", None))
    aborts = check.flag("abort_when_nan_found", options["abort_when_nan_found"])

    indices, values = _outputs(call, arrays, (*leading, k), source.dtype, options)
    per_row = {
        name: check.per_row(name, arrays[name], leading) for name in _PER_ROW if name in arrays
    }
    if lengths := arrays.get("lengths"):
        if "end" in arrays:
            raise ValueError("end and lengths were both given; drop one of them")
        per_row["end"] = check.per_row("lengths", lengths, leading)
    if raw := arrays.get("output_raw_idx"):
        check.output("output_raw_idx", raw.layout, INTEGERS, indices.shape)
    most = min(_INDEX_MAX[each.dtype] for each in (indices, raw or indices))
    keep_first, keep_last = _kept(k, options)
    index_fill, value_fill = options["idx_oob_fill_value"], options["value_oob_fill_value"]
    request = Request(
        Operands(
            input=source, output_idx=indices, output_val=values, output_raw_idx=raw, **per_row
        ),
        k=k,
        largest=check.flag("largest", options["largest"]),
        by_rank=by_rank,
        on_nan=nan_rank or ("abort" if aborts else "mark"),
        index_fill=check.integer("idx_oob_fill_value", index_fill, -most - 1, most),
        value_fill=check.float_bits("value_oob_fill_value", value_fill, source.dtype),
        page_table=arrays.get("page_table"),
        page_size=_page_size(arrays, options["page_size"]),
        keep_first=keep_first,
        keep_last=keep_last,
        block_size=check.block_size("block_size", options["block_size"]),
        end_is_length=bool(lengths),
    )
    call.will_write(OUTPUTS)
    relative = check.flag("relative", options["relative"]) and request.block_size == 1
    return request.on(origin=per_row.get("begin")) if relative else request
