"""The checked operands of a vector search, as the host and the GPU both take them."""

from typing import NamedTuple, Self

from .._core import checks as check
from .._core.layout import Layout, Tensor
from .._core.sizes import round_up
from .._runtime.params import constant
from .._runtime.workspace import LINE, row_bytes

METRICS = ("ip", "cosine", "l2")
DTYPES = (*check.FLOATS, "int8", "uint8")
PADDING = constant("search/params.cuh", "kPadding")
CAPACITY_STEP = LINE // 4  # vectors whose terms fill a line


def frame_bytes(dimensions: int) -> int:
    """`Frame` in search/bound.cuh."""
    return row_bytes(4 + round_up(dimensions, PADDING))


def half_row_bytes(dimensions: int) -> int:
    return 2 * round_up(dimensions, 8)


def halves_at(address: int, count: int, dimensions: int, device: int) -> Tensor:
    """Room for vectors as search/prepare_points.cu writes them."""
    stride = half_row_bytes(dimensions)
    return Tensor(address, Layout((count, stride // 2), (stride, 2), "float16", 2, device))


class Prepared(NamedTuple):
    """What the filter needs of a corpus. See search/bound.cuh."""

    frame: int  # addresses
    terms: int
    halves: Tensor | None = None  # the vectors in the frame. With them, the terms are complete.

    @staticmethod
    def size(count: int, dimensions: int) -> int:
        """The bytes of all three, one after another."""
        return frame_bytes(dimensions) + row_bytes(count) + count * half_row_bytes(dimensions)

    @classmethod
    def within(cls, packed: Tensor, corpus: Tensor) -> "Prepared":
        """`packed` has room for just the corpus, or for a greater multiple of CAPACITY_STEP."""
        capacity, dimensions = count, _ = corpus.shape
        (size,) = check.shaped("prepared", packed, ("uint8",), "bytes").shape
        if size > cls.size(count, dimensions):
            capacity = (size - frame_bytes(dimensions)) // (4 + half_row_bytes(dimensions))
        check.shaped("prepared", packed, ("uint8",), cls.size(capacity, dimensions))
        terms = packed.address + frame_bytes(dimensions)
        halves = halves_at(terms + row_bytes(capacity), count, dimensions, corpus.layout.device)
        return cls(packed.address, terms, halves)


class Search(NamedTuple):
    queries: Tensor  # [query, dimension]
    corpus: Tensor  # [vector, dimension]
    metric: str
    mask: Tensor | None = None  # [query, vector]
    prepared: Prepared | None = None
    is_exact: bool = False  # tensor cores give the scores themselves
    notes: Tensor | None = None  # with them, only the queries that have no result yet are scored

    @property
    def rows(self) -> int:
        return self.queries.shape[0]

    @property
    def columns(self) -> int:
        return self.corpus.shape[0]

    @property
    def dimensions(self) -> int:
        return self.corpus.shape[1]

    @property
    def halves(self) -> Tensor | None:
        return self.prepared and self.prepared.halves

    def cut(self, first: int, count: int, axis: int) -> Self:
        """The search for only some of the queries."""
        mask, notes = (t and t.rows(first, count, axis) for t in (self.mask, self.notes))
        return self._replace(queries=self.queries.rows(first, count, axis), mask=mask, notes=notes)

    def slab(self, first: int, count: int) -> Self:
        """The search in only some of the corpus."""
        prepared = self.prepared and self.prepared._replace(
            terms=self.prepared.terms + 4 * first,
            halves=self.halves and self.halves.rows(first, count, 0),
        )
        corpus, mask = (
            self.corpus.rows(first, count, 0),
            self.mask and self.mask.rows(first, count, 1),
        )
        return self._replace(corpus=corpus, mask=mask, prepared=prepared)


def checked_corpus(corpus: Tensor) -> Tensor:
    if max(check.shaped("corpus", corpus, DTYPES, "vectors", "dimension").shape) >= 2**31:
        raise ValueError(f"corpus has shape {corpus.shape}; both sizes must be under 2**31")
    return corpus


def _mask(mask: Tensor, rows: int, columns: int) -> Tensor:
    """Checks a mask, and views it with a row for each query. A shared one has a row stride of 0."""
    shape = check.array("mask", mask.layout, ("bool",)).shape
    if shape not in ((columns,), (rows, columns)):
        raise ValueError(f"mask has shape {shape}; it must be [{columns}] or [{rows}, {columns}]")
    stride = mask.strides[0] if len(shape) == 2 and rows > 1 else 0
    return mask.viewed((rows, columns), (stride, mask.strides[-1]))


def checked(given: dict[str, Tensor], metric: str) -> Search:
    queries, corpus = given["queries"], given["corpus"]
    if len(queries.shape) == 1:
        queries = queries.viewed((1, *queries.shape), (0, *queries.strides))
    rows, dimensions = check.shaped("queries", queries, DTYPES, "queries", "dimension").shape
    columns, _ = checked_corpus(check.shaped("corpus", corpus, DTYPES, "vectors", dimensions)).shape
    if queries.dtype not in (corpus.dtype, "float32"):
        raise TypeError(
            f"queries has dtype {queries.dtype}, and corpus {corpus.dtype}; "
            "queries must have the corpus's dtype, or float32"
        )
    mask, packed = given.get("mask"), given.get("prepared")
    prepared = packed and Prepared.within(packed, corpus)
    return Search(queries, corpus, metric, mask and _mask(mask, rows, columns), prepared)
