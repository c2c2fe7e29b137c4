"""An indexer's checked operands, as the host's scorer and the GPU's both take them."""

from typing import Any, NamedTuple

from . import _arguments as check
from ._layout import HOST, Layout, Shape

PAGE_KEYS = 64
_FLOAT8 = ("float8_e4m3fn", "uint8")  # CuPy has no float8, so its bytes stand for it


class Tensor(NamedTuple):
    address: int
    layout: Layout

    def rows(self, first: int, count: int, axis: int) -> "Tensor":
        shape = (*self.layout.shape[:axis], count, *self.layout.shape[axis + 1 :])
        address = self.address + first * self.layout.strides[axis]
        return Tensor(address, self.layout._replace(shape=shape))

    def split(self, leading: Shape) -> "Tensor":
        """With its first axis as two."""
        (_, *shape), (stride, *strides) = self.layout.shape, self.layout.strides
        strides = [leading[1] * stride, stride, *strides]
        return Tensor(
            self.address, self.layout._replace(shape=(*leading, *shape), strides=tuple(strides))
        )

    def numpy(self) -> Any:
        return self.layout.numpy(self.address)


class Scoring(NamedTuple):
    """Queries come in sequences, and a sequence's queries share their keys.

    Contiguous keys are one sequence and one page. The order is that of `Params` in scoring.cuh.
    """

    q: Tensor  # [sequence, query, head, dimension]
    weights: Tensor  # [sequence, query, head]
    begin: Tensor | None  # [sequence, query]
    end: Tensor | None  # [sequence, query]
    table: Tensor | None  # [sequence, column // PAGE_KEYS]
    k: Tensor  # [page, key, dimension]
    scale: Tensor | None  # [page, key]

    @property
    def leading(self) -> Shape:
        return self.q.layout.shape[:2]

    @property
    def columns(self) -> int:
        return self.table.layout.shape[1] * PAGE_KEYS if self.table else self.k.layout.shape[1]

    @property
    def axis(self) -> int:
        """The leading axis along which the work can be cut into parts."""
        return 0 if self.table else 1

    def part(self, first: int, count: int) -> "Scoring":
        *by_row, k, scale = self
        return Scoring._make((*(t and t.rows(first, count, self.axis) for t in by_row), k, scale))


def _shaped(name: str, tensor: Tensor, dtypes: tuple[str, ...], *shape: int | str) -> Tensor:
    """A size given as a name may be any."""
    found = check.array(name, tensor.layout, dtypes).shape
    if len(found) != len(shape) or any(
        a != b for a, b in zip(found, shape, strict=True) if isinstance(b, int)
    ):
        raise ValueError(f"{name} has shape {found}; it must be [{', '.join(map(str, shape))}]")
    if tensor.layout.dtype == "uint8":
        return tensor._replace(layout=tensor.layout._replace(dtype=_FLOAT8[0]))
    return tensor


def _checked(scoring: Scoring, keys_name: str) -> Scoring:
    if scoring.columns >= 2**31:
        raise ValueError(f"{keys_name} gives {scoring.columns} keys; they must be under 2**31")
    return scoring


def contiguous(given: dict[str, Tensor]) -> Scoring:
    dtypes: tuple[str, ...] = (*_FLOAT8, "bfloat16")
    if given["q"].layout.device == HOST:
        dtypes += ("float16", "float32")
    q = _shaped("q", given["q"], dtypes, "queries", "heads", "dimension")
    queries, heads, dimension = q.layout.shape
    like_q = _FLOAT8 if q.layout.item_size == 1 else (q.layout.dtype,)
    k = _shaped("k", given["k"], like_q, "keys", dimension)
    keys = k.layout.shape[0]

    def optional(name: str, dtypes: tuple[str, ...], size: int) -> Tensor | None:
        return _shaped(name, given[name], dtypes, size).split((1, size)) if name in given else None

    scoring = Scoring(
        q.split((1, queries)),
        _shaped("weights", given["weights"], ("float32",), queries, heads).split((1, queries)),
        optional("begin", check.INTEGERS, queries),
        optional("end", check.INTEGERS, queries),
        None,
        k.split((1, keys)),
        optional("k_scale", ("float32",), keys),
    )
    return _checked(scoring, "k")


def paged(given: dict[str, Tensor]) -> Scoring:
    q = _shaped("q", given["q"], _FLOAT8, "batch", "next_n", "heads", "dimension")
    batch, next_n, heads, dimension = q.layout.shape
    address, cache = _shaped(
        "kv_cache", given["kv_cache"], ("uint8",), "blocks", PAGE_KEYS, 1, dimension + 4
    )
    blocks, page_stride = cache.shape[0], cache.strides[0]
    if blocks and (
        (cache.strides[1], cache.strides[3]) != (dimension + 4, 1) or (address | page_stride) % 4
    ):
        raise ValueError(
            f"kv_cache has byte strides {cache.strides}; each page must be contiguous, and start "
            "at a multiple of 4 bytes"
        )
    keys = cache._replace(shape=(blocks, PAGE_KEYS, dimension), strides=(page_stride, dimension, 1))
    scales = Layout((blocks, PAGE_KEYS), (page_stride, 4), "float32", 4, cache.device)
    scoring = Scoring(
        q,
        _shaped("weights", given["weights"], ("float32",), batch * next_n, heads).split(
            (batch, next_n)
        ),
        None,
        _shaped("context_lens", given["context_lens"], check.INTEGERS, batch, next_n),
        _shaped("block_table", given["block_table"], ("int32",), batch, "pages"),
        Tensor(address, keys),
        Tensor(address + PAGE_KEYS * dimension, scales),
    )
    return _checked(scoring, "block_table")
