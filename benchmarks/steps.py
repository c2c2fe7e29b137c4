"""Times the changes of one argument that cost much more than the input grows.

    python -m benchmarks.steps

It prints the costs for "Steps in cost" in docs/performance.md, and for "Speed" in docs/knn.md.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import deepselect_cupy as ds
from deepselect_cupy._bench import timing

_COLUMNS, _POINTS = 1 << 17, 1 << 19
Call = Callable[[], Any]
# A change's name, the call before it, the call after it, and how much the input grows.
Step = tuple[str, Call, Call, float]


def _changed(name: str, call: "functools.partial[Any]", **options: Any) -> Step:
    return name, call, functools.partial(call, **options), 1


def _selections() -> Iterator[Step]:
    topk = functools.partial(functools.partial, ds.topk)
    for rows in (4, 256):
        yield _changed(
            "topk: k above 4096", topk(torch.randn(rows, _COLUMNS), topk=4096), topk=4097
        )
    x = torch.randn(256, 2 * _COLUMNS)[:, ::2]
    yield "topk: a strided last axis", topk(x.contiguous(), 512), topk(x, 512), 1
    tiny, end = topk(torch.randn(16384, 256), 8), torch.full((16384,), 256)
    for options in {"end": end}, {"output_idx_offset": end}, {"nan_rank": "skip"}:
        yield _changed("topk: tiny rows with an option", tiny, **options)
    for n in (256, 1024):
        calls = (topk(torch.randn(16384, columns), 8) for columns in (n, n + 4))
        yield "topk: past 256 or 1024 columns", next(calls), next(calls), 1
    x = 1000 * torch.randn(64, _COLUMNS)
    top_k = functools.partial(functools.partial, ds.array_api.top_k)
    for dtype in (torch.int32, torch.int64, torch.float64):
        yield "top_k: other dtypes", top_k(x, 512), top_k(x.to(dtype), 512), 1
    for rows in (4, 256):
        shapes = ((rows, columns) for columns in (16384, 16388))
        arrays = ((torch.randn(s), torch.arange(s[1]).repeat(rows, 1)) for s in shapes)
        merges = (functools.partial(ds.merge_topk, *each, 512) for each in arrays)
        yield "merge_topk: above 64 KiB", next(merges), next(merges), 1


def _draws() -> Iterator[Step]:
    for rows in (4, 256):
        logits, seeds = torch.randn(rows, _COLUMNS), torch.arange(rows)
        sample = functools.partial(functools.partial, ds.sample, logits, seed=seeds)
        yield _changed("sample: top_k above 1", sample(top_k=1), top_k=2)
        yield _changed("sample: a large top_k", sample(top_k=4096), top_k=4097)
        top_k = torch.full((rows,), 2048)
        yield _changed("sample: a large top_k", sample(top_k=top_k), top_k=top_k + 1)
        for options in {"top_p": 0.9}, {"min_p": 0.05}:
            yield _changed("sample: top_p or min_p alone", sample(), **options)
        logprobs = functools.partial(ds.logprobs, logits, seeds, n=4096)
        yield _changed("logprobs: n above 4096", logprobs, n=4097)


def _indexer(heads: int, dimensions: int, skip: int = 0) -> Call:
    q, k = torch.randn(128, heads, dimensions), torch.randn(32768, skip + dimensions)
    return functools.partial(ds.indexer_topk, q.bfloat16(), k.bfloat16()[:, skip:], None, 2048)


def _indexers() -> Iterator[Step]:
    yield "indexer: keys that are not aligned", _indexer(64, 128), _indexer(64, 128, 1), 1
    yield "indexer: no tensor cores", _indexer(64, 256), _indexer(64, 264), 264 / 256
    yield "indexer: no tensor cores", _indexer(128, 128), _indexer(129, 128), 1


def _searches() -> Iterator[Step]:
    knn = functools.partial(functools.partial, ds.knn, k=10)
    queries, corpus = torch.randn(129, 128).half(), torch.randn(_POINTS, 129).half()[:, 1:]
    usual = knn(queries[:64], aligned := corpus.contiguous())
    for options in {"mask": torch.rand(_POINTS) < 0.9}, {"metric": "l2"}, {"metric": "cosine"}:
        yield _changed("knn: a 16-bit corpus that needs the filter", usual, **options)
    yield "knn: a 16-bit corpus that needs the filter", usual, knn(queries[:64], corpus), 1
    yield "knn: above 128 queries", knn(queries[:128], aligned), knn(queries, aligned), 1
    long = (knn(torch.randn(64, n), torch.randn(_POINTS // 8, n)) for n in (1600, 4096))
    yield "knn: from 1600 to 4096 dimensions", next(long), next(long), 4096 / 1600


def _microseconds(call: Call) -> float:
    return timing.step_microseconds([call] * 2, torch=True)


def _hard_searches() -> Iterator[str]:
    x = torch.randn(2 * _POINTS + 1024, 128)
    kinds = {
        "Normal": x,
        "Offset by 1000": 1000 + x,
        "64 groups of near-duplicates": x[torch.randint(64, (len(x),))] * (1 + 1e-4 * x),
    }
    for kind, vectors in kinds.items():
        for metric in ("ip", "cosine", "l2"):
            knn = functools.partial(ds.knn, corpus=vectors[1024:], k=10, metric=metric)
            times = (_microseconds(functools.partial(knn, vectors[:n])) for n in (16, 64, 1024))
            yield f'| {kind}, `"{metric}"` | {" | ".join(f"{t / 1e3:.2f}" for t in times)} |'


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        for steps in (_selections, _draws, _indexers, _searches):
            for name, before, after, growth in steps():
                print(f"{name}: {_microseconds(after) / _microseconds(before) / growth:.1f}x")
        print(*_hard_searches(), sep="\n")


if __name__ == "__main__":
    main()
