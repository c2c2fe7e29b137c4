"""Times each of the planners' tuning numbers against another value, on a shape where that matters.

    python -m benchmarks.evidence [NAME...]

Quote a number's line of the output in the comment beside that number.
"""

import argparse
import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import deepselect_cupy as ds
from deepselect_cupy._bench import timing, workloads
from deepselect_cupy._runtime import cuda
from deepselect_cupy._runtime.programs import programs
from deepselect_cupy._topk import planner

_FLOAT8, _NEVER, _PAGE = "float8_e4m3fn", 1 << 60, workloads.PAGE_KEYS
_INDICES: dict[str, Any] = {"return_value": False, "indices_type": "int32"}


class Arrays(NamedTuple):
    """Makes a call's arrays. float8 comes as bytes."""

    normal: Callable[[tuple[int, ...], str], Any]
    of: Callable[[np.ndarray], Any]


def _topk(
    make: Arrays, rows: int, columns: int, k: int, dtype: str = "float32", live: int = 0
) -> Any:
    end = make.of(np.full(rows, live, "int32")) if live else None
    return functools.partial(ds.topk, make.normal((rows, columns), dtype), k, end=end, **_INDICES)


def _ragged(make: Arrays, rows: int, columns: int, live: int, *longest: int) -> Any:
    """Rows are `live` long, but for the `longest`."""
    end = make.of(np.array([*longest] + [live] * (rows - len(longest)), "int32"))
    return functools.partial(_topk(make, rows, columns, 2048), end=end)


def _general(make: Arrays, rows: int, columns: int, k: int, dtype: str = "float32") -> Any:
    return functools.partial(ds.array_api.top_k, make.normal((rows, columns), dtype), k)


def _sample(make: Arrays, rows: int, columns: int, top_k: int) -> Any:
    settings = {"top_k": make.of(np.full(rows, top_k, "int32")), "top_p": 0.95, "seed": 0}
    return functools.partial(ds.sample, make.normal((rows, columns), "float32"), **settings)


def _prefill(make: Arrays, queries: int, keys: int, k: int, live: int = 0) -> Any:
    operands = make.normal((queries, 64, 128), _FLOAT8), make.normal((keys, 128), _FLOAT8)
    end = make.of(np.full(queries, live, "int32")) if live else None
    return functools.partial(ds.indexer_topk, *operands, None, k, end=end, **_INDICES)


def _decode(make: Arrays, sequences: int, keys: int, queries: int = 1) -> Any:
    """The table is 163,840 keys wide."""
    pages = -(-keys // _PAGE)
    table = np.zeros((sequences, 2560), "int32")
    table[:, :pages] = np.arange(sequences * pages).reshape(sequences, pages)
    return functools.partial(
        ds.paged_indexer_topk, make.normal((sequences, queries, 64, 128), _FLOAT8),
        make.normal((sequences * pages, _PAGE, 128), _FLOAT8), None, make.of(table),
        make.of(np.full((sequences, queries), keys, "int32")), 2048, **_INDICES,
    )  # fmt: skip


def _backward(make: Arrays, queries: int, keys: int) -> Any:
    q, k = make.normal((queries, 64, 128), "bfloat16"), make.normal((keys, 128), "bfloat16")
    grad = make.normal((queries, keys), "float32")
    return functools.partial(ds.indexer_scores_backward, grad, q, k, None)


def _knn(make: Arrays, queries: int, points: int, dtype: str = "float32", size: int = 128) -> Any:
    vectors = make.normal((queries, size), dtype), make.normal((points, size), dtype)
    return functools.partial(ds.knn, *vectors, 10)


def _index(make: Arrays, queries: int, points: int) -> Any:
    index = ds.Index(make.normal((points, 128), "float32"))
    return functools.partial(index.search, make.normal((queries, 128), "float32"), 10)


# The module, the number's name, its other value, the call and that call's sizes.
Trial = tuple[str, str, Any, Callable[..., Any], tuple[Any, ...]]
_WIDE = 163840
TRIALS: list[Trial] = [
    ("_topk.ragged", "_BORROWING_COLUMNS", 50000, _ragged, (32, _WIDE, 4000, 140000)),
    ("_topk.ragged", "_OUTLIER_COLUMNS", 131072, _ragged, (128, 1 << 20, 4000, 120000)),
    ("_topk.ragged", "_MOST_OUTLIERS", 1, _ragged, (128, 1 << 20, 4000, *[1 << 20] * 4)),
    ("_topk.ragged", "_MOST_HELPED_ROWS", 1024, _ragged, (2048, 1 << 20, 3000, 1 << 20)),
    ("_topk.ragged", "_MOST_COUNTED_ROWS", 2, _decode, (36, 40000)),
    ("_topk.ragged", "_COUNTED_COLUMNS", 8192, _decode, (8, 8000)),
    ("_topk.tuning", "_SHORT_VECTORS", (), _topk, (256, 2048, 512, "bfloat16")),
    ("_topk.tuning", "_ONE_BLOCK", 2048, _topk, (256, 32768, 512, "bfloat16")),
    ("_topk.tuning", "LEAST_SAMPLE_STRIDE", 8, _topk, (256, 131072, 512, "bfloat16")),
    ("_topk.tuning", "_SHARED_BUDGET", 226 << 10, _topk, (256, 1 << 20, 2048, "float32", 200000)),
    ("_topk.tuning", "PREFETCH_VECTORS", 0, _topk, (256, 131072, 512, "bfloat16")),
    ("_topk.planner", "_FEW_VECTORS", 0, _topk, (4096, 2048, 512, "bfloat16", 2000)),
    ("_topk.tiny", "_COUNTING_THREADS", 128, _topk, (32768, 8, 2)),
    ("_topk.tiny", "_BUSY_THREADS", 1, _topk, (256, 256, 8)),
    ("_topk.general", "_LEAST_SHARE", _NEVER, _general, (4, 131072, 32768)),
    ("_topk.general", "_SPLIT_THREADS", 256, _general, (4, 131072, 32768)),
    ("_topk.general", "_MERGE_THREADS", 128, _general, (4, 131072, 32768)),
    ("_topk.general", "_LEAST_SPREAD_BYTES", _NEVER, _general, (1, 1 << 24, 512)),
    ("_topk.general", "_BUSY_SHARE", 0, _general, (4, 1 << 23, 512)),
    ("_topk.general_filter", "_LEAST_NARROWING", _NEVER, _general, (256, 131072, 5000)),
    ("_topk.general_filter", "_LEAST_ELEMENTS", 0, _general, (4, 30000, 100, "float64")),
    ("_topk.general_filter", "_LEAST_ELEMENTS", 0, _general, (4, 30000, 100, "int8")),
    ("_topk.general_filter", "_MANY_ROWS", _NEVER, _general, (1024, 30000, 100, "float64")),
    ("_topk.general_filter", "_LEAST_PART", 65536, _general, (4, 131072, 5000)),
    ("_topk.general_filter", "_BLOCKS", 2, _general, (256, 131072, 5000)),
    ("_topk.fusion", "_LEAST_KEYS_A_SLOT", 2, _prefill, (2048, 65536, 2048)),
    ("_topk.fusion", "LISTED", 400, _prefill, (2048, 131072, 2048)),
    ("_topk.fusion", "PRODUCT", 0.018, _prefill, (2048, 131072, 2048)),
    ("_score.scorer", "_LEAST_FUSED", 0, _prefill, (256, 131072, 2048)),
    ("_score.scorer", "_FUSION_KEYS", 0, _prefill, (2048, 32768, 512)),
    ("_score.scorer", "_LEAST_SURVEYED", _NEVER, _prefill, (8192, 262144, 2048, 4096)),
    ("_topk.gpu", "_LIST_THREADS", _NEVER, _prefill, (8192, 262144, 2048, 4096)),
    ("_score.scorer", "_LEAST_NARROW", _NEVER, _prefill, (8192, 262144, 2048, 4096)),
    ("_score.plan", "_MOST_COUNTED_QUERIES", 1, _decode, (32, 20000, 2)),
    ("_score.plan", "_MOST_COUNTED_QUERIES", 4, _decode, (8, 40000, 4)),
    ("_score.backward_gpu", "_MOST_ROWS", 64, _backward, (2048, 4096)),
    ("_score.backward_gpu", "_SCANNED_KEYS", _NEVER, _backward, (8, 131072)),
    ("_search.plan", "_STREAMED_QUERIES", 0, _knn, (4, 1 << 21)),
    ("_search.plan", "_LEAST_PRODUCTS", 0, _knn, (16, 131072)),
    ("_search.plan", "_LEAST_PREPARED_BYTES", 0, _index, (1, 200000)),
    ("_search.plan", "_LEAST_EXACT_SCORES", 0, _knn, (8, 262144, "float16")),
    ("_search.plan", "_WGMMA_QUERIES", 65, _index, (64, 1 << 20)),
    ("_search.plan", "_PREPARING_READS", 8, _knn, (1024, 1 << 20)),
    ("_search.plan", "PREPARED_BYTES", 32 << 20, _knn, (1024, 1 << 20)),
    ("_search.plan", "_LEAST_CANDIDATES", 0, _knn, (256, 32768, "float32", 8192)),
    ("_search.plan", "_WARP_QUERIES", _NEVER, _knn, (4096, 8192)),
    ("_search.plan", "_SPLIT_DIMENSIONS", _NEVER, _knn, (256, 32768, "float32", 8192)),
    ("_search.plan", "_LONELY_LISTED", 40, _index, (1, 1 << 20)),
    ("_sample.plan", "_SELECTED_K", 4096, _sample, (256, 129280, 50)),
]  # fmt: skip


@contextlib.contextmanager
def replaced(module: str, values: dict[str, Any]) -> Iterator[None]:
    """Changes some of a planner's numbers, and sets aside the plans that were made before."""
    owner = importlib.import_module(f"deepselect_cupy.{module}")
    with mock.patch.dict(vars(owner), values), mock.patch.dict(programs, clear=True):
        planner.plan.cache_clear()
        yield
    planner.plan.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    names, cupy = parser.parse_args().names, cuda.require_cupy()
    make = Arrays(lambda shape, dtype: workloads.normal(cupy, shape, dtype, shape[0]), cupy.asarray)
    for module, name, other, maker, sizes in TRIALS:
        if name in (names or [name]):
            call, times = maker(make, *sizes), []
            for values in ({}, {name: other}):
                with replaced(module, values):
                    times.append(timing.step_microseconds([call] * 8))
            shape = f"{maker.__name__[1:]}{sizes}"
            print(f"{module}.{name}: {shape} takes {times[0]:.1f}, and {times[1]:.1f} with {other}")


if __name__ == "__main__":
    main()
