"""Times adds to an Index of 1M x 768 float32, a removal, and a search against a fresh index's.

    python -m benchmarks.changing_index

The added vectors are like the first ones, or else a thousand times as large and far off centre.
"""

import functools
import time

import torch

import deepselect_cupy as ds
from deepselect_cupy._bench import timing

_VECTORS, _DIMENSIONS, _ADDS, _EACH, _QUERIES = 1 << 20, 768, 600, 1000, 16


def _search_microseconds(index: ds.Index, queries: torch.Tensor) -> float:
    return timing.step_microseconds([functools.partial(index.search, queries, 10)] * 2, torch=True)


def _row(scale: float, offset: float) -> str:
    def vectors(count: int, seed: int) -> torch.Tensor:
        torch.manual_seed(seed)
        made = torch.randn(count, _DIMENSIONS)
        return made.mul_(scale).add_(offset) if seed else made

    for _ in range(2):  # the first round compiles
        index, adding = ds.Index(vectors(_VECTORS, 0), metric="l2"), 0.0
        torch.cuda.reset_peak_memory_stats()
        for seed in range(1, _ADDS + 1):
            more = vectors(_EACH, seed)
            torch.cuda.synchronize()
            start = time.perf_counter()
            index.add(more)
            adding += time.perf_counter() - start
        start = time.perf_counter()
        index.remove(list(range(0, _VECTORS, 1000)))
        removing, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated()

    every = torch.cat([vectors(_EACH if n else _VECTORS, n) for n in range(_ADDS + 1)])[index.ids]
    queries, fresh = every[:: len(every) // _QUERIES][:_QUERIES], ds.Index(every, metric="l2")
    assert torch.equal(index.search(queries, 10).values, fresh.search(queries, 10).values)
    searches = " | ".join(f"{_search_microseconds(each, queries):.0f}" for each in (index, fresh))
    sizes = f"{(every.nbytes + index.nbytes) / 1e9:.1f} | {peak / 1e9:.1f}"
    return f"{1e6 * adding / _ADDS:.0f} | {1e6 * removing:.0f} | {searches} | {sizes}"


def main() -> None:
    print("| Added | Add | Remove | Search | Fresh search | Held, GB | Peak, GB |")
    print("|---" * 7 + "|")
    with torch.device("cuda"):
        print(f"| Alike | {_row(1, 0)} |\n| Far away | {_row(1000, 5000)} |")


if __name__ == "__main__":
    main()
