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


def _then_select(
    label: str, scorers: Calls, k: int, by_rank: bool, end: Any = None
) -> Iterator[tuple[str, Calls]]:
    """The scorer, followed by each of the fast top-k kernels."""
    example = _tensor(scorers[0]())
    wanted = ("deepselect", "flashinfer.det") if by_rank else ("deepselect", "sglang_v2.")
    for name, make in _peer("benchmarks.peers").SELECTORS.items():
        if name.startswith(wanted) and (select := make(example, k, by_rank, by_rank, end)):

            def both(scorer: Callable[[], Any], select: Any = select) -> Any:
                return select(_tensor(scorer()))

            yield label, [functools.partial(both, scorer) for scorer in scorers]


def _selects(indices: Any, scores: Any) -> Any:
    return torch.equal(
        indices.sort().values.long(), _ranked(scores, indices.shape[1]).sort().values
    )


def _prefill(cell: Cell) -> _Contest:
    """With `live`, requests of so many keys are packed end to end, and share the queries evenly."""
    q, k = (
        _random(cell.batch, cell.width, 128, dtype=cell.dtype),
        _random(cell.length, 128, dtype=cell.dtype),
    )
    weights, scale = _random(cell.batch, cell.width), 0.5 + torch.rand(cell.length, device="cuda")
    each, rows = cell.live or cell.length, torch.arange(cell.batch, device="cuda")
    begin = (rows * (cell.length // each) // cell.batch * each).int()
    end = begin + each
    window = {"k_scale": scale, "begin": begin if cell.live else None, "end": end}
    ours = functools.partial(ds.indexer_topk, q, k, weights, cell.k, **window, **_ONLY_INDICES)
    some = {"k_scale": scale, "begin": begin[::256], "end": end[::256]}
    right = _selects(ours().indices[::256], ds.indexer_scores(q[::256], k, weights[::256], **some))
    theirs = functools.partial(
        _peer("deep_gemm").fp8_fp4_mqa_logits,
        (q, None),
        (k, scale),
        weights,
        begin,
        end,
        max_seqlen_k=cell.live,
        logits_dtype=torch.float32,
    )
    return _Contest(
        [ours] * 2, [], right, _then_select("DeepGEMM + top-k", [theirs] * 2, cell.k, False)
    )


def ragged_lengths(cell: Cell) -> Any:
    """Evenly spread from half the mean to one and a half times it, in no order."""
    shares = 0.5 + (torch.randperm(cell.batch, device="cuda") + 0.5) / cell.batch
    end = (shares * cell.live).int()
    if cell.kind == "one full":
        end[cell.batch // 2] = cell.length
    return end


def _decode(cell: Cell) -> _Contest:
    deep_gemm = _peer("deep_gemm")
    full = torch.full((cell.batch,), cell.length, dtype=torch.int32, device="cuda")
    lengths = (ragged_lengths(cell) if cell.live else full)[:, None]
    used = torch.arange(0, cell.length, 64, device="cuda") < lengths
    pages, table = int(used.sum()), torch.zeros_like(used, dtype=torch.int32)
    table[used] = torch.randperm(pages, device="cuda").int()
    k, scale = (
        _random(pages, 64 * 128, dtype=cell.dtype).view(torch.uint8),
        0.5 + torch.rand(pages, 64, device="cuda"),
    )
    caches = _rotation(torch.hstack([k, scale.view(torch.uint8)]).view(pages, 64, 1, -1))[:8]
    q, weights = (
        _random(cell.batch, 1, cell.width, 128, dtype=cell.dtype),
        _random(cell.batch, cell.width),
    )
    ours: Calls = [
        functools.partial(
            ds.paged_indexer_topk, q, cache, weights, table, lengths, cell.k, **_ONLY_INDICES
        )
        for cache in caches
    ]
    own = ds.paged_indexer_scores(q[:1], caches[0], weights[:1], table[:1], lengths[:1])
    right = _selects(ours[0]().indices[:1], own)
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
    peers = _then_select("DeepGEMM + top-k", theirs, cell.k, False, lengths[:, 0])
    return _Contest(ours, caches, right, peers)


def _knn(cell: Cell) -> _Contest:
    queries, corpus = (
        torch.nn.functional.normalize(_random(n, cell.width, dtype=cell.dtype))
        for n in (cell.batch, cell.length)
    )
    metric: Any = "ip" if cell.kind == "normal" else cell.kind
    ours: Callable[[], Any] = functools.partial(ds.knn, queries, corpus, cell.k, metric=metric)
    if cell.option:
        ours = functools.partial(ds.Index(corpus, metric=metric).search, queries, cell.k)
    every: Any = ds.knn(
        queries[:2], corpus, cell.length, metric=metric, sorted=False, sorted_index=True
    ).values
    wider = {} if corpus.dtype == torch.float32 else {"out_dtype": torch.float32}
    torch.backends.cuda.matmul.allow_tf32 = True

    def multiply(some: Any) -> Any:
        """On unit vectors, all metrics rank alike."""
        return torch.mm(some, corpus.T, **wider)

    right = torch.equal(ours().indices[:2], _ranked(-every if metric == "l2" else every, cell.k))
    products = (1 - every / 2 if metric == "l2" else every).double()
    right &= torch.allclose(products, queries[:2].double() @ corpus.double().T, atol=1e-5)

    def peers() -> Iterator[tuple[str, Calls]]:
        yield from _then_select(
            "cuBLAS + top-k", [functools.partial(multiply, queries)] * 2, cell.k, True
        )
        if cell.k <= 32 and wider:
            search = functools.partial(_peer("flashlib").flash_knn, return_distances=False)
            yield "FlashLib", [functools.partial(search, queries, corpus, cell.k)] * 2

    return _Contest([ours] * 2, [corpus] * 2, right, peers())


def _agree(got: Any, wanted: Any) -> Any:
    """Tokens and ranks exactly. Two logarithms may differ in their last bit."""
    if got.is_floating_point():
        return torch.allclose(got, wanted, rtol=2e-7, atol=0)
    return torch.equal(got, wanted)


def _on_logits(cell: Cell, ours: Any, label: str, *theirs: Any) -> _Contest:
    """Each function takes the logits, and ours also the rows' numbers. It is held to the host."""
    logits = _random(cell.batch, cell.length) * (5 if cell.kind == "peaked" else 1)
    rows, steps = torch.arange(cell.batch, device="cuda"), timing.steps_for(logits.nbytes)
    got, wanted = ours(logits, rows)(), ours(logits[:4].cpu(), rows[:4].cpu())()
    pairs = zip(got, wanted, strict=True) if isinstance(got, tuple) else [(got, wanted)]
    right = all(_agree(a[:4].cpu(), b) for a, b in pairs)
    peers: Iterator[tuple[str, Calls]] = (
        (label, [functools.partial(each, logits)] * steps) for each in theirs
    )
    return _Contest([ours(logits, rows)] * steps, [logits] * steps, right, peers, _writer(logits))


def _sampler(cell: Cell) -> _Contest:
    """Settings, seeds and positions are arrays, as in an engine. Without a k, top-p alone."""
    flashinfer, top_p = _peer("flashinfer.sampling"), 1.0 if cell.option else _TOP_P

    def ours(x: Any, rows: Any) -> Any:
        own = {"top_k": cell.k, "top_p": top_p, "temperature": 1.0, "position": 7}
        arrays = {name: torch.full(rows.shape, v, device=x.device) for name, v in own.items()}
        return functools.partial(ds.sample, x, seed=rows, **arrays)

    def theirs(x: Any, deterministic: bool) -> Any:
        options = {"deterministic": deterministic, "seed": 1, "offset": 0}
        if cell.k:
            return flashinfer.top_k_top_p_sampling_from_logits(x, cell.k, top_p, **options)
        if top_p == 1:
            return flashinfer.sampling_from_logits(x, **options)
        return flashinfer.top_p_sampling_from_probs(x.softmax(-1), top_p, **options)

    both = (functools.partial(theirs, deterministic=fixed) for fixed in (True, False))
    return _on_logits(cell, ours, "FlashInfer", *both)


def _filter(cell: Cell) -> _Contest:
    flashinfer = _peer("flashinfer.sampling")

    def ours(x: Any, _: Any) -> Any:
        return functools.partial(ds.filter_logits, x, top_k=cell.k, top_p=_TOP_P, probs=True)

    def theirs(x: Any) -> Any:
        probs = flashinfer.softmax(x)
        top = flashinfer.top_k_renorm_probs(probs, cell.k) if cell.k else probs
        return flashinfer.top_p_renorm_probs(top, _TOP_P)

    return _on_logits(cell, ours, "FlashInfer", theirs)


def _logprobs(cell: Cell) -> _Contest:
    def ours(x: Any, rows: Any) -> Any:
        return functools.partial(ds.logprobs, x, rows, cell.k)

    def theirs(x: Any) -> Any:
        every = x.log_softmax(1)
        return (every > every[:, :1]).sum(1), every.topk(cell.k)

    return _on_logits(cell, ours, "torch", theirs)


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
    "knn32": _knn,
    "index": _knn,
    "sampler": _sampler,
    "nucleus": _sampler,
    "filter": _filter,
    "logprobs": _logprobs,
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
