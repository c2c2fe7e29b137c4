"""The CUDA sources, and the options that compile each specialisation of them."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from ._score.plan import scorers, shared_bytes
from ._topk.plan import (
    HEADER_BYTES,
    ITEM_SIZES,
    PARAMS_BYTES,
    AnyKernel,
    GeneralKernel,
    Kernel,
    ScoreKernel,
)

# A wheel holds the sources inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parent
SOURCES = (_PACKAGE if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent) / "cuda_src"
_VECTORS = {"short_rows": (1, 2, 4, 8), "long_rows": (1, 2, 4)}


def digest(folder: Path) -> str:
    """CuPy's disk cache does not look at included headers, so their hash goes in as an option."""
    return hashlib.sha256(
        b"".join(p.read_bytes() for p in sorted(folder.rglob("*.cu*")))
    ).hexdigest()[:16]


_DIGEST = digest(SOURCES)
PATHS = {path.stem: path.relative_to(SOURCES) for path in sorted(SOURCES.rglob("*.cu"))}
CODE = {family: (SOURCES / path).read_text() for family, path in PATHS.items()}


def specialisations() -> Iterator[Kernel]:
    for family, counts in _VECTORS.items():
        for dtype, vectors, clustered in itertools.product(ITEM_SIZES, counts, (False, True)):
            for by_rank, nan_last in itertools.product((False, True), repeat=2):
                yield Kernel(family, dtype, vectors, clustered, by_rank, nan_last)
            yield Kernel(family, dtype, vectors, clustered, True, False, draws=True)
    for vectors, by_rank, nan_last in itertools.product((1, 4), (False, True), (False, True)):
        yield Kernel("list_rows", "float32", vectors, False, by_rank, nan_last)


def generals() -> Iterator[GeneralKernel]:
    for family in ("general_rows", "general_sort"):
        yield from (GeneralKernel(family, size, False) for size in (1, 2, 4, 8))
        yield from (GeneralKernel(family, size, True) for size in (2, 4))


def every_kernel() -> list[AnyKernel]:
    return [*specialisations(), *generals(), *scorers()]


def _constants(kernel: AnyKernel) -> dict[str, int | str]:
    if isinstance(kernel, ScoreKernel):
        sizes = {"PARAMS_BYTES": PARAMS_BYTES["scoring"], "SHARED_BYTES": shared_bytes(kernel)}
        return {name.upper(): value for name, value in kernel._asdict().items()} | sizes
    if isinstance(kernel, GeneralKernel):  # its radix select and sort work on 32-bit words
        return _constants(Kernel(kernel.family, "float32", 1, False, True, False)) | {
            "ELEMENT_BYTES": kernel.element_bytes,
            "LISTED": kernel.listed,
            "PARAMS_BYTES": PARAMS_BYTES["general"],
        }
    return {
        "DTYPE": kernel.dtype,
        "VECTORS": kernel.vectors,
        "CLUSTERED": kernel.clustered,
        "SORTED": kernel.by_rank,
        "NAN_LAST": kernel.nan_last,
        "DRAWS": kernel.draws,
        "SORT_ITEMS": kernel.sort_items,
        "PARAMS_BYTES": PARAMS_BYTES["draw" if kernel.draws else "select"],
        "HEADER_BYTES": HEADER_BYTES,
    }


def defines(kernel: AnyKernel) -> tuple[str, ...]:
    return tuple(
        f"-D{name}={value if isinstance(value, str) else int(value)}"
        for name, value in _constants(kernel).items()
    )


def needs_hopper(kernel: AnyKernel) -> bool:
    return kernel.family.startswith("sm90_")


def options(kernel: AnyKernel) -> tuple[str, ...]:
    target = ("-arch=sm_90a",) if needs_hopper(kernel) else ()
    return ("-std=c++17", f"-I{SOURCES}", f"-DSOURCES_{_DIGEST}", *defines(kernel), *target)
