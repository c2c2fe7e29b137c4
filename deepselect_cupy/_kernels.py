"""The CUDA sources, and the options that compile each specialisation of them."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from . import _gpu_scores, _params, _score_plan
from ._plan import HEADER_BYTES, ITEM_SIZES, Kernel, ScoreKernel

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
CODE = {path.stem: path.read_text() for path in sorted(SOURCES.glob("*.cu"))}
MOST_PARAMS_BYTES = max(_params.SIZE, _gpu_scores.PARAMS.size)


def specialisations() -> Iterator[Kernel]:
    for family, counts in _VECTORS.items():
        for dtype, vectors in itertools.product(ITEM_SIZES, counts):
            for clustered, by_rank, nan_last in itertools.product((False, True), repeat=3):
                yield Kernel(family, dtype, vectors, clustered, by_rank, nan_last)


def scorers() -> Iterator[ScoreKernel]:
    for operand_bytes in (1, 2):
        yield ScoreKernel("plain_scores", operand_bytes)
        for heads, groups in itertools.product(_score_plan.TENSOR_HEADS, (1, 3)):
            yield ScoreKernel("tensor_scores", operand_bytes, heads, groups)


def every_kernel() -> list[Kernel | ScoreKernel]:
    return [*specialisations(), *scorers()]


def defines(kernel: Kernel | ScoreKernel) -> tuple[str, ...]:
    if isinstance(kernel, ScoreKernel):
        return (
            f"-DOPERAND_BYTES={kernel.operand_bytes}",
            f"-DHEADS={kernel.heads}",
            f"-DGROUPS={kernel.groups}",
            f"-DPARAMS_BYTES={_gpu_scores.PARAMS.size}",
            f"-DSHARED_BYTES={_score_plan.tensor_shared_bytes(kernel)}",
        )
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


def options(kernel: Kernel | ScoreKernel) -> tuple[str, ...]:
    target = ("-arch=sm_90a",) if kernel.family == "tensor_scores" else ()
    return ("-std=c++17", f"-I{SOURCES}", f"-DSOURCES_{_DIGEST}", *defines(kernel), *target)
