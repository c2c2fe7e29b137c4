"""Checks the operands of an indexer.

Each check gives a Scoring, and the leading axes of the results.
"""

from typing import Any

from .._core import checks as check
from .._core.layout import HOST, Layout, Shape, Tensor
from . import formats
from .formats import SCALE_BLOCK, Format
from .scoring import Scoring

Given = dict[str, Tensor]
Checked = tuple[Scoring, Shape]
_CACHE_BYTES = ("uint8", "int8", "float8_e4m3fn")


def _bits(tensor: Tensor, item_size: int) -> Tensor:
    """A view as unsigned integers, a dtype that NumPy is sure to have."""
    layout = tensor.layout._replace(dtype=f"uint{8 * item_size}", item_size=item_size)
    return tensor._replace(layout=layout)


def _queries(given: Given, name: Any, *leading: str) -> tuple[Tensor, Format]:
    q, named = given["q"], check.choice("format", name, (*formats.BY_NAME, None))
    dtypes = formats.BY_NAME[named].dtypes if named else tuple(formats.BY_DTYPE)
    if q.layout.device != HOST:
        dtypes = tuple(dtype for dtype in dtypes if dtype != "float32")
    if not named and ("q_scale" in given or q.dtype in ("int8", "float4_e2m1fn_x2")):
        cause = "q_scale was given" if "q_scale" in given else f"q has dtype {q.dtype}"
        raise ValueError(f'{cause}, which needs format="mxfp4" or "mxfp8"')
    check.shaped("q", q, dtypes, *leading, "heads", "dimension")
    format = formats.BY_NAME[named] if named else formats.BY_DTYPE[q.dtype]
    q = _bits(q, format.item_size)
    if named and (dimension := q.shape[-1] * format.per_item) % SCALE_BLOCK:
        raise ValueError(
            f"q has shape {q.shape}, so a dimension of {dimension}; for {named} that must be a "
            f"multiple of {SCALE_BLOCK}"
        )
    return q, format


def _block_scales(given: Given, name: str, format: Format, vectors: Tensor) -> Tensor | None:
    """Checks MX scales, and views them as bytes. An int32 array may leave out a last axis of 1."""
    is_optional = name == "q_scale" and format.per_item == 1
    if not format.block_scaled or (is_optional and name not in given):
        return None
    *leading, items = vectors.shape
    count = format.scale_bytes(items)
    if not (scales := given.get(name)):
        raise ValueError(f"{name} is None; an MX format needs UE8M0 bytes, {[*leading, count]}")
    if scales.dtype != "int32" or count % 4:
        dtypes = formats.SCALE_DTYPES[: 2 if count % 4 else 3]
        return _bits(check.shaped(name, scales, dtypes, *leading, count), 1)
    if count != 4 or len(scales.shape) != len(leading):
        check.shaped(name, scales, ("int32",), *leading, count // 4)
        if not scales.layout.has_contiguous_rows():
            raise ValueError(
                f"{name} has byte strides {scales.strides}; as int32, its last axis must be "
                "contiguous"
            )
        scales = scales.column(0)
    check.shaped(name, scales, ("int32",), *leading)
    return _bits(scales.viewed((*leading, count), (*scales.strides, 1)), 1)


def _by_query(
    given: Given, name: str, dtypes: tuple[str, ...], leading: Shape, rows: Shape, *rest: int | str
) -> Tensor | None:
    """An array that starts with the results' leading axes, `rows`, or with both of `leading`."""
    if not (tensor := given.get(name)):
        return None
    if len(rows) == 2 or (len(given["q"].shape) == 4 and len(tensor.shape) == 2 + len(rest)):
        return check.shaped(name, tensor, dtypes, *leading, *rest)
    return check.shaped(name, tensor, dtypes, *rows, *rest).split(leading)


def _bound(given: Given, name: str, leading: Shape, rows: Shape) -> Tensor | None:
    """Checks `begin` or `end`, and broadcasts it against the rows."""
    if not (tensor := given.get(name)):
        return None
    shape = check.array(name, tensor.layout, check.INTEGERS).shape
    axes = list(zip(shape[::-1], tensor.strides[::-1], leading[::-1], strict=False))
    if len(shape) > len(rows) or any(size not in (wanted, 1) for size, _, wanted in axes):
        raise ValueError(f"{name} has shape {shape}; it must be {list(rows)}, or broadcast to that")
    strides = [stride if size == wanted else 0 for size, stride, wanted in axes] + [0, 0]
    return tensor.viewed(leading, strides[1::-1])


def _completed(scoring: Scoring, rows: Shape, given: Given, keys_name: str, size: Any) -> Checked:
    """Checks and adds the operands that contiguous and paged keys have in common."""
    if scoring.columns >= 2**31:
        raise ValueError(f"{keys_name} gives {scoring.columns} keys; they must be under 2**31")
    shapes = scoring.leading, rows
    if (indexed := "indices" in given) and "candidate_blocks" in given:
        raise ValueError("indices and candidate_blocks were both given; drop one of them")
    name, dtypes = ("indices", check.INTEGERS) if indexed else ("candidate_blocks", ("int32",))
    size = check.block_size("candidate_block_size", size)
    scoring = scoring._replace(
        weights=_by_query(given, "weights", check.FLOATS, *shapes, scoring.q.shape[2]),
        candidates=_by_query(given, name, dtypes, *shapes, "keys" if indexed else "blocks"),
        candidate_size=1 if indexed else size,
        indexed=indexed,
    )
    if scoring.slots >= 2**31:
        raise ValueError(f"{name} gives {scoring.slots} keys; they must be under 2**31")
    return scoring, rows


def contiguous(given: Given, format: Any = None, candidate_block_size: Any = 1) -> Checked:
    batched = len(given["q"].shape) > 3
    q, kind = _queries(given, format, *["batch"] * batched, "queries")
    rows = q.shape[:-2]
    k = check.shaped("k", given["k"], kind.dtypes, *rows[:-1], "keys", q.shape[-1])
    k = _bits(k, kind.item_size)
    q_scale, scale = (_block_scales(given, f"{n}_scale", kind, t) for n, t in (("q", q), ("k", k)))
    if not kind.block_scaled and "k_scale" in given:
        scale = check.shaped("k_scale", given["k_scale"], ("float32",), *k.shape[:-1])
    if mask := given.get("key_mask"):
        check.shaped("key_mask", mask, ("bool",), *k.shape[:-1])
    if not batched:
        q, k = q.split((1, *rows)), k.split((1, k.shape[0]))
        q_scale, scale, mask = (t and t.split((1, t.shape[0])) for t in (q_scale, scale, mask))
    begin, end = (_bound(given, name, q.shape[:2], rows) for name in ("begin", "end"))
    scoring = Scoring(kind, q, k, q_scale=q_scale, scale=scale, begin=begin, end=end, key_mask=mask)
    return _completed(scoring, rows, given, "k", candidate_block_size)


def _pages(cache: Tensor, q: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
    """The keys, and their scales if they have any."""
    dtypes = tuple(dict.fromkeys((*format.dtypes, *_CACHE_BYTES)))
    shape, items = check.array("kv_cache", cache.layout, dtypes).shape, q.shape[-1]
    if len(shape) == 4 and shape[2] == 1:
        cache = cache.viewed((*shape[:2], shape[3]), (*cache.strides[:2], cache.strides[3]))
    key_bytes, scale_bytes = items * format.item_size, format.scale_bytes(items)
    fits = len(cache.shape) == 3 and 0 < shape[1] < 2**31
    if fits and not format.block_scaled and cache.dtype in format.dtypes and shape[-1] == items:
        return _bits(cache, format.item_size), None
    if not (fits and cache.item_size == 1 and shape[-1] == key_bytes + scale_bytes):
        scales = "UE8M0 scales" if format.block_scaled else "a float32 scale"
        unscaled = "" if format.block_scaled else f", or without scales, {items} of q's dtype"
        raise ValueError(
            f"kv_cache is {cache.dtype} {shape}; it must be [blocks, page, 1, n] or [blocks, page, "
            f"n], with at least one key a page. For this q and format, n is "
            f"{key_bytes + scale_bytes} bytes ({key_bytes} of {format.element}, and {scales})"
            f"{unscaled}"
        )
    (blocks, page, _), (page_stride, *strides) = cache.shape, cache.strides
    offsets = 0 if format.block_scaled else cache.address | page_stride | page * key_bytes
    if blocks and (strides[1] != 1 or (page > 1 and strides[0] != shape[-1]) or offsets % 4):
        raise ValueError(
            f"kv_cache has byte strides {cache.strides}; each page must be contiguous, and it and "
            "its float32 scales must start at a multiple of 4 bytes"
        )
    keys = cache.viewed((blocks, page, items), (page_stride, key_bytes, format.item_size))
    at, device = cache.address + page * key_bytes, cache.layout.device
    if format.block_scaled:
        scales_layout = Layout(
            (blocks, page, scale_bytes), (page_stride, scale_bytes, 1), "uint8", 1, device
        )
    else:
        scales_layout = Layout((blocks, page), (page_stride, 4), "float32", 4, device)
    return _bits(keys, format.item_size), Tensor(at, scales_layout)


def _lengths(lengths: Tensor, leading: Shape) -> tuple[Tensor, int | None]:
    """`Scoring.end` and `Scoring.lag`."""
    batch, next_n = leading
    shape = check.array("context_lens", lengths.layout, check.INTEGERS).shape
    if len(shape) == 2 and shape == leading:
        return lengths, None
    if shape == (batch * next_n,):
        return lengths.split(leading), None
    if shape == (batch,):
        return lengths.viewed(leading, (*lengths.strides, 0)), next_n - 1
    raise ValueError(f"context_lens has shape {shape}; it must be [{batch}, {next_n}] or [{batch}]")


def paged(given: Given, format: Any, candidate_block_size: Any) -> Checked:
    flat = len(given["q"].shape) == 3
    q, kind = _queries(given, format, *(["tokens"] if flat else ["batch", "next_n"]))
    q_scale = _block_scales(given, "q_scale", kind, q)
    if flat:
        q, q_scale = q.split((q.shape[0], 1)), q_scale and q_scale.split((q.shape[0], 1))
    batch, next_n = q.shape[:2]
    keys, scale = _pages(given["kv_cache"], q, kind)
    end, lag = _lengths(given["context_lens"], (batch, next_n))
    if rows := given.get("sequences"):
        check.shaped("sequences", rows, check.INTEGERS, batch)
    tables = "sequences" if rows else batch
    table = check.shaped("block_table", given["block_table"], ("int32",), tables, "pages")
    scoring = Scoring(
        kind, q, keys, None, q_scale, scale, end=end, lag=lag, table=table, table_rows=rows
    )
    return _completed(scoring, (batch * next_n,), given, "block_table", candidate_block_size)
