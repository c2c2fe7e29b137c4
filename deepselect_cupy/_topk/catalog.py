"""Every specialisation of the selection kernels that the planner can choose."""

from collections.abc import Iterator
from itertools import product

from .plan import (
    COUNTED,
    ITEM_SIZES,
    LARGE,
    LISTS,
    MERGES,
    ROOMY,
    SLOTS,
    SMALL,
    SelectKernel,
    paired,
)

_BOTH = False, True
_OPTIONS = (False, False), (True, False), (True, True)  # extended, and blocks


def _with_plain(kernel: SelectKernel) -> list[SelectKernel]:
    return [kernel, kernel._replace(plain=True)] if kernel.gains_from_plain else [kernel]


def for_whole_rows(
    source: str, by_rank: tuple[bool, ...], nan_last: tuple[bool, ...]
) -> Iterator[SelectKernel]:
    for dtype, *modes in product(ITEM_SIZES, by_rank, nan_last):
        kernel = SelectKernel(source, "short_rows", dtype, 1, False, modes[0], modes[1])
        yield from (kernel._replace(vectors=vectors) for vectors in (1, 2, 4, 8))
        for vectors, clustered in (1, False), (2, False), (2, True):
            yield kernel._replace(method="long_rows", vectors=vectors, clustered=clustered)
        for clustered in _BOTH:
            binned = kernel._replace(method="binned_rows", clustered=clustered)
            for binning in (ROOMY, LARGE) if clustered else (SMALL, paired(dtype), LARGE):
                yield from _with_plain(binned._replace(binning=binning))


def _for_ragged_rows() -> Iterator[SelectKernel]:
    """The kernels for ragged rows, which also serve the extended options."""
    for dtype, by_rank, nan_last, options in product(ITEM_SIZES, _BOTH, _BOTH, _OPTIONS):
        modes = by_rank, nan_last, *options
        alone = SelectKernel(SLOTS.source, "ragged_rows", dtype, 2, False, *modes)
        alone = alone._replace(binning=paired(dtype))
        clustered = alone._replace(clustered=True)
        for kernel in (
            alone,
            alone._replace(binning=SMALL),
            alone._replace(binning=SMALL, vectors=1),
            clustered._replace(binning=ROOMY, vectors=4),
            clustered._replace(helps=True),
        ):
            yield from _with_plain(kernel)
        if alone.extended:
            yield SelectKernel(SLOTS.source, "short_rows", dtype, 4, False, *modes)


def kernels() -> Iterator[SelectKernel]:
    yield from for_whole_rows(SLOTS.source, _BOTH, _BOTH)
    yield from _for_ragged_rows()
    for clustered, by_rank, nan_last in product(_BOTH, _BOTH, _BOTH):
        modes = clustered, by_rank, nan_last
        yield from _with_plain(
            SelectKernel(SLOTS.source, "counted_rows", "float32", 2, *modes, binning=COUNTED)
        )
    for vectors, by_rank, nan_last in product((1, 4), _BOTH, _BOTH):
        yield SelectKernel(LISTS.source, "short_rows", "float32", vectors, False, by_rank, nan_last)
    for dtype, vectors, nan_last in product(ITEM_SIZES, (1, 4), _BOTH):
        yield SelectKernel(MERGES.source, "short_rows", dtype, vectors, False, False, nan_last)
