"""Measures the functions other than topk, each beside what would be used in its place."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy
import torch

import deepselect_cupy as ds
from deepselect_cupy._bench import timing

from .suites import Cell

_ONLY_INDICES: dict[str, Any] = {"return_value": False, "indices_type": torch.int32}
_TOP_P = 0.95
Calls = list[Callable[[], Any]]


class _Contest(NamedTuple):
    ours: Calls
    inputs: list[Any]  # what each call has to read; empty where arithmetic is the bound
    right: bool
    peers: Iterator[tuple[str, Calls]]  # a peer may come several times, and its best counts
    write: timing.Call | None = None  # stands for the kernel that makes the scores


def _peer(module: str) -> Any:
    importlib.import_module("benchmarks.peers")  # unpacks them all
    return importlib.import_module(module)


def _tensor(made: Any) -> Any:
    return made if isinstance(made, torch.Tensor) else torch.from_dlpack(made)


def _random(*shape: int, dtype: str = "float32") -> Any:
    kind = getattr(torch, dtype)
    if kind.is_floating_point:
        return torch.randn(shape, device="cuda", dtype=kind if kind.itemsize > 1 else None).to(kind)
    return torch.randint(min(10**6, torch.iinfo(kind).max), shape, device="cuda", dtype=kind)


def _rotation(x: Any) -> list[Any]:
    copies = timing.rotation(cupy.from_dlpack(x.view(torch.uint8)))
    return [torch.from_dlpack(copy).view(x.dtype) for copy in copies]


def _writer(x: Any) -> timing.Call:
    return timing.writer(cupy.from_dlpack(x.view(torch.uint8)))


def _ranked(scores: Any, k: int) -> Any:
    return scores.sort(descending=True, stable=True).indices[:, :k]


def _then_select(label: str, scorers: Calls, k: int, by_rank: bool) -> Iterator[tuple[str, Calls]]:
    """The scorer, followed by each of the fast top-k kernels."""
    example = _tensor(scorers[0]())
    wanted = ("deepselect", "flashinfer.det") if by_rank else ("deepselect", "sglang_v2.")
    for name, make in _peer("benchmarks.peers").SELECTORS.items():
        if name.startswith(wanted) and (select := make(example, k, by_rank, by_rank, None)):

            def both(scorer: Callable[[], Any], select: Any = select) -> Any:
                return select(_tensor(scorer()))

            yield label, [functools.partial(both, scorer) for scorer in scorers]


def _prefill(cell: Cell) -> _Contest:
    q, k = (
        _random(cell.batch, cell.width, 128, dtype=cell.dtype),
        _random(cell.length, 128, dtype=cell.dtype),
    )
    weights, scale = _random(cell.batch, cell.width), 0.5 + torch.rand(cell.length, device="cuda")
    begin, end = (
        torch.full((cell.batch,), n, dtype=torch.int32, device="cuda") for n in (0, cell.length)
    )
    ours = functools.partial(
        ds.indexer_topk, q, k, weights, cell.k, k_scale=scale, end=end, **_ONLY_INDICES
    )
    wanted = _ranked(ds.indexer_scores(q[::256], k, weights[::256], k_scale=scale), cell.k)
    right = torch.equal(ours().indices[::256].sort().values.long(), wanted.sort().values)
    theirs = functools.partial(
        _peer("deep_gemm").fp8_fp4_mqa_logits,
        (q, None),
        (k, scale),
        weights,
        begin,
        end,
        logits_dtype=torch.float32,
    )
    return _Contest(
        [ours] * 2, [], right, _then_select("DeepGEMM + top-k", [theirs] * 2, cell.k, False)
    )


def _decode(cell: Cell) -> _Contest:
    pages, deep_gemm = cell.batch * cell.length // 64, _peer("deep_gemm")
    k, scale = (
        _random(pages, 64 * 128, dtype=cell.dtype).view(torch.uint8),
        0.5 + torch.rand(pages, 64, device="cuda"),
    )
    caches = _rotation(torch.hstack([k, scale.view(torch.uint8)]).view(pages, 64, 1, -1))[:8]
    table = torch.randperm(pages, device="cuda").int().view(cell.batch, -1)
    q, weights = (
        _random(cell.batch, 1, cell.width, 128, dtype=cell.dtype),
        _random(cell.batch, cell.width),
    )
    lengths = torch.full((cell.batch, 1), cell.length, dtype=torch.int32, device="cuda")
    ours: Calls = [
        functools.partial(
            ds.paged_indexer_topk, q, cache, weights, table, lengths, cell.k, **_ONLY_INDICES
        )
        for cache in caches
    ]
    own = ds.indexer_scores(
        q[0], k[table[0]].view(-1, 128), weights[:1], k_scale=scale[table[0]].ravel()
    )
    right = torch.equal(
        ours[0]().indices[:1].sort().values.long(), _ranked(own, cell.k).sort().values
    )
    schedule = _tensor(
        deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    )
    rest = weights, lengths, table, schedule, cell.length
    theirs: Calls = [
        functools.partial(
            deep_gemm.fp8_fp4_paged_mqa_logits, (q, None), cache, *rest, logits_dtype=torch.float32
        )
        for cache in caches
    ]
    return _Contest(ours, caches, right, _then_select("DeepGEMM + top-k", theirs, cell.k, False))


def _knn(cell: Cell) -> _Contest:
    queries, corpus = (
        torch.nn.functional.normalize(_random(n, cell.width, dtype=cell.dtype))
        for n in (cell.batch, cell.length)
    )
    ours = functools.partial(ds.knn, queries, corpus, cell.k)
    every = ds.knn(queries[:2], corpus, cell.length, sorted=False, sorted_index=True).values

    def multiply(some: Any) -> Any:
        return torch.mm(some, corpus.T, out_dtype=torch.float32)

    right = torch.equal(ours().indices[:2], _ranked(every, cell.k))
    right &= torch.allclose(every, multiply(queries[:2]), atol=1e-5)

    def peers() -> Iterator[tuple[str, Calls]]:
        yield from _then_select(
            "cuBLAS + top-k", [functools.partial(multiply, queries)] * 2, cell.k, True
        )
        if cell.k <= 32:
            search = functools.partial(_peer("flashlib").flash_knn, return_distances=False)
            yield "FlashLib", [functools.partial(search, queries, corpus, cell.k)] * 2

    return _Contest([ours] * 2, [corpus] * 2, right, peers())


def _sampler(cell: Cell) -> _Contest:
    """With no k, top-p alone. `peaked` logits have a deviation of 5."""
    logits = _random(cell.batch, cell.length) * (5 if cell.kind == "peaked" else 1)
    inputs = [logits] * (timing.steps_for(logits.nbytes) if cell.k else 4)
    uniform = torch.rand(cell.batch, device="cuda")
    draw = functools.partial(ds.sample, top_k=cell.k, top_p=_TOP_P)
    on_host = draw(inputs[0][:4].cpu(), uniform=uniform[:4].cpu())
    right = torch.equal(draw(inputs[0], uniform=uniform)[:4].cpu(), on_host)
    flashinfer = _peer("flashinfer.sampling")

    def theirs(x: Any, deterministic: bool) -> Any:
        options = {"deterministic": deterministic, "seed": 1, "offset": 0}
        if cell.k:
            return flashinfer.top_k_top_p_sampling_from_logits(x, cell.k, _TOP_P, **options)
        return flashinfer.top_p_sampling_from_probs(x.softmax(-1), _TOP_P, **options)

    peers: Iterator[tuple[str, Calls]] = (
        ("FlashInfer", [functools.partial(theirs, x, fixed) for x in inputs])
        for fixed in (True, False)
    )
    return _Contest(
        [functools.partial(draw, x, uniform=uniform) for x in inputs],
        inputs,
        right,
        peers,
        _writer(inputs[0]),
    )


def _general(cell: Cell) -> _Contest:
    inputs, by_rank = (
        [_random(cell.batch, cell.length, dtype=cell.dtype)] * 2,
        bool(cell.option),
    )
    ours: Calls = [functools.partial(ds.array_api.top_k, x, cell.k, sorted=by_rank) for x in inputs]
    got, wanted = ours[0]().indices[:16], _ranked(inputs[0][:16], cell.k)
    right = (
        torch.equal(got, wanted)
        if by_rank
        else torch.equal(got.sort().values, wanted.sort().values)
    )
    theirs: Calls = [functools.partial(torch.topk, x, cell.k, sorted=by_rank) for x in inputs]
    return _Contest(ours, inputs, right, iter([("torch", theirs)]), _writer(inputs[0]))


_CONTESTS = {
    "prefill": _prefill,
    "decode": _decode,
    "knn": _knn,
    "sampler": _sampler,
    "nucleus": _sampler,
    "general": _general,
}


def _peak_bytes(call: Callable[[], Any]) -> int:
    """Beyond the inputs and outputs."""
    torch.cuda.reset_peak_memory_stats()
    _outputs = call()
    return int(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())


def measure(suite: str, cell: Cell) -> dict[str, Any]:
    ours, inputs, right, peers, write = _CONTESTS[suite](cell)
    reads = [
        functools.partial(timing.read_all, cupy.from_dlpack(x.view(torch.uint8))) for x in inputs
    ]
    timed = functools.partial(timing.step_microseconds, write=write, torch=True)
    times: dict[str, float] = {}
    figures = {
        "right": right,
        "peak_bytes": _peak_bytes(ours[0]),
        "ours": timed(ours),
        "floor": timed(reads) if reads else None,
        "peers": times,
    }
    for name, calls in peers:
        times[name] = min(timed(calls), times.get(name, float("inf")))
    return cell._asdict() | figures
