"""The checked operands of an indexer or a vector search, as the host and the GPU both take them."""

from typing import NamedTuple

from .._core import checks as check
from .._core.layout import HOST, Layout, Shape, Tensor
from .plan import PAGE_KEYS

_FLOAT8 = ("float8_e4m3fn", "uint8")  # CuPy has no float8, so its bytes stand for it


class Scoring(NamedTuple):
    """Queries come in sequences, and a sequence's queries share their keys.

    Contiguous keys are one sequence and one page. A vector search has one head.
    """

    q: Tensor  # [sequence, query, head, dimension]
    k: Tensor  # [page, key, dimension]
    weights: Tensor | None = None  # [sequence, query, head]
    scale: Tensor | None = None  # [page, key]
    begin: Tensor | None = None  # [sequence, query]
    end: Tensor | None = None  # [sequence, query]
    table: Tensor | None = None  # [sequence, column // PAGE_KEYS]
    metric: str = ""  # empty for the indexer
    query_terms: Tensor | None = None  # [1, query]: on a GPU, what the metric needs of a vector
    key_terms: Tensor | None = None  # [1, key]

    @property
    def leading(self) -> Shape:
        return self.q.shape[:2]

    @property
    def columns(self) -> int:
        return self.table.shape[1] * PAGE_KEYS if self.table else self.k.shape[1]

    @property
    def axis(self) -> int:
        """The leading axis along which the work can be cut into parts."""
        return 0 if self.table else 1

    @property
    def query_vectors(self) -> Tensor:
        """A vector search's queries, shaped like its keys."""
        shape, strides = ((*axes[:2], axes[3]) for axes in (self.q.shape, self.q.strides))
        return self.q.viewed(shape, strides)

    def _cut(self, names: tuple[str, ...], *rows: int) -> "Scoring":
        tensors = {name: getattr(self, name) for name in names}
        return self._replace(**{name: t and t.rows(*rows) for name, t in tensors.items()})

    def part(self, first: int, count: int) -> "Scoring":
        by_query = "q", "weights", "begin", "end", "table", "query_terms"
        return self._cut(by_query, first, count, self.axis)

    def slab(self, first: int, count: int, step: int = 1) -> "Scoring":
        """With only some of its contiguous keys."""
        return self._cut(("k", "scale", "key_terms"), first, count, 1, step)


class Target(NamedTuple):
    """Where a launch's scores go: see `ScoreParams` in score/scoring.cuh."""

    scores: Tensor
    counters: Tensor | None = None
    listed: Tensor | None = None
    threshold: Tensor | None = None
    threshold_place: Tensor | None = None
    sample_step: int = 0
    step: int | None = None  # only every step-th key is scored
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
    queries, heads, dimension = q.shape
    like_q = _FLOAT8 if q.layout.item_size == 1 else (q.layout.dtype,)
    k = _shaped("k", given["k"], like_q, "keys", dimension)
    keys = k.shape[0]

    def optional(name: str, dtypes: tuple[str, ...], size: int) -> Tensor | None:
        return _shaped(name, given[name], dtypes, size).split((1, size)) if name in given else None

    scoring = Scoring(
        q.split((1, queries)),
        k.split((1, keys)),
        _shaped("weights", given["weights"], ("float32",), queries, heads).split((1, queries)),
        optional("k_scale", ("float32",), keys),
        optional("begin", check.INTEGERS, queries),
        optional("end", check.INTEGERS, queries),
    )
    return _checked(scoring, "k")


def paged(given: dict[str, Tensor]) -> Scoring:
    q = _shaped("q", given["q"], _FLOAT8, "batch", "next_n", "heads", "dimension")
    batch, next_n, heads, dimension = q.shape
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
    weights = _shaped("weights", given["weights"], ("float32",), batch * next_n, heads)
    scoring = Scoring(
        q,
        Tensor(address, keys),
        weights.split((batch, next_n)),
        Tensor(address + PAGE_KEYS * dimension, scales),
        end=_shaped("context_lens", given["context_lens"], check.INTEGERS, batch, next_n),
        table=_shaped("block_table", given["block_table"], ("int32",), batch, "pages"),
    )
    return _checked(scoring, "block_table")


def search(metric: str, given: dict[str, Tensor]) -> Scoring:
    q = _shaped("queries", given["queries"], check.FLOATS, "queries", "dimension")
    queries, dimension = q.shape
    k = _shaped("corpus", given["corpus"], (q.layout.dtype,), "vectors", dimension)
    heads, keys = q.split((queries, 1)).split((1, queries)), k.split((1, k.shape[0]))
    return _checked(Scoring(heads, keys, metric=metric), "corpus")
