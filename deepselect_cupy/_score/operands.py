"""The checked operands of an indexer or a vector search, as the host and the GPU both take them."""

from typing import NamedTuple

from .._core import checks as check
from .._core.layout import HOST, Layout, Shape
from .._runtime.program import Tensor
from .._topk.plan import PAGE_KEYS

_FLOAT8 = ("float8_e4m3fn", "uint8")  # CuPy has no float8, so its bytes stand for it


class Scoring(NamedTuple):
    """Queries come in sequences, and a sequence's queries share their keys.

    Contiguous keys are one sequence and one page. The order is that of the kernels.
    A vector search has one head, and on a GPU its metric's terms in `weights` and `scale`.
    """

    q: Tensor  # [sequence, query, head, dimension]
    weights: Tensor | None  # [sequence, query, head]
    begin: Tensor | None  # [sequence, query]
    end: Tensor | None  # [sequence, query]
    table: Tensor | None  # [sequence, column // PAGE_KEYS]
    k: Tensor  # [page, key, dimension]
    scale: Tensor | None  # [page, key]
    metric: str = ""  # empty for the indexer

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

    @property
    def query_vectors(self) -> Tensor:
        """A vector search's queries, shaped like its keys."""
        address, layout = self.q
        shape, strides = ((*axes[:2], axes[3]) for axes in layout[:2])
        return Tensor(address, layout._replace(shape=shape, strides=strides))

    def part(self, first: int, count: int) -> "Scoring":
        by_row = (t and t.rows(first, count, self.axis) for t in self[:5])
        return Scoring._make((*by_row, *self[5:]))

    def slab(self, first: int, count: int, step: int = 1) -> "Scoring":
        """With only some of its contiguous keys."""
        scale = self.scale and self.scale.rows(first, count, 1, step)
        return self._replace(k=self.k.rows(first, count, 1, step), scale=scale)


class Target(NamedTuple):
    """Where a launch's scores go: see `Params` in score/scoring.cuh."""

    scores: Tensor
    counters: Tensor | None = None
    listed: Tensor | None = None
    threshold: Tensor | None = None
    threshold_place: Tensor | None = None
    sample_step: int = 0
    step: int = 1
    masks: bool = False
    largest: bool = True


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


def search(metric: str, given: dict[str, Tensor]) -> Scoring:
    q = _shaped("queries", given["queries"], check.FLOATS, "queries", "dimension")
    queries, dimension = q.layout.shape
    k = _shaped("corpus", given["corpus"], (q.layout.dtype,), "vectors", dimension)
    heads, keys = q.split((queries, 1)).split((1, queries)), k.split((1, k.layout.shape[0]))
    return _checked(Scoring(heads, None, None, None, None, keys, None, metric), "corpus")
