"""The CUDA sources, and the options that compile each specialisation of them."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from . import _params
from ._plan import HEADER_BYTES, ITEM_SIZES, Kernel

# A wheel holds the sources inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parent
SOURCES = (_PACKAGE if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent) / "cuda_src"
_VECTORS = {"short_rows": (1, 2, 4, 8), "long_rows": (1, 2, 4)}


def digest(folder: Path) -> str:
    """CuPy's disk cache does not look at included headers, so their hash goes in as an option."""
    return hashlib.sha256(
        b"".join(p.read_bytes() for p in sorted(folder.glob("*.cu*")))
    ).hexdigest()[:16]


_DIGEST = digest(SOURCES)
CODE = {family: (SOURCES / f"{family}.cu").read_text() for family in _VECTORS}


def specialisations() -> Iterator[Kernel]:
    for family, counts in _VECTORS.items():
        for dtype, vectors in itertools.product(ITEM_SIZES, counts):
            for clustered, by_rank, nan_last in itertools.product((False, True), repeat=3):
                yield Kernel(family, dtype, vectors, clustered, by_rank, nan_last)


def defines(kernel: Kernel) -> tuple[str, ...]:
    return (
        f"-DDTYPE={kernel.dtype}",
        f"-DVECTORS={kernel.vectors}",
        f"-DCLUSTERED={kernel.clustered:d}",
        f"-DSORTED={kernel.by_rank:d}",
        f"-DNAN_LAST={kernel.nan_last:d}",
        f"-DSORT_ITEMS={kernel.sort_items}",
        f"-DPARAMS_BYTES={_params.SIZE}",
        f"-DHEADER_BYTES={HEADER_BYTES}",
    )


def options(kernel: Kernel) -> tuple[str, ...]:
    return ("-std=c++17", f"-I{SOURCES}", f"-DSOURCES_{_DIGEST}", *defines(kernel))
