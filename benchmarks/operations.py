"""Measures the functions other than topk, each beside what would be used in its place."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy
import torch

import deepselect_cupy as ds
from deepselect_cupy._bench import timing, workloads

from .suites import Cell

_FLOAT8 = torch.float8_e4m3fn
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
        return torch.randn(shape, device="cuda", dtype=kind)
    return torch.randint(min(10**6, torch.iinfo(kind).max), shape, device="cuda", dtype=kind)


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


def _in_torch(array: Any) -> Any:
    """A CuPy array's memory as a tensor. The workloads hold float8 as bytes."""
    if not isinstance(array, cupy.ndarray):
        return array
    kind = getattr(torch, array.dtype.name)
    return torch.from_dlpack(array.view(f"i{array.itemsize}")).view(kind)


def _workload(make: Callable[..., workloads.Job], cell: Cell) -> tuple[workloads.Job, list[Any]]:
    """A workload of `deepselect bench`, and its calls on tensors, as the peers are called."""
    metric = "ip" if cell.kind == "normal" else cell.kind
    job = make(cupy, workloads.Shape(*cell[:4], cell.width, cell.width, cell.live, metric))
    calls: list[Any] = job.calls
    return job, [
        functools.partial(
            call.func, *map(_in_torch, call.args),
            **{name: _in_torch(value) for name, value in call.keywords.items()},
        )
        for call in calls
    ]  # fmt: skip


def _checked(job: workloads.Job, calls: Calls, peers: Iterator[tuple[str, Calls]]) -> _Contest:
    calls[0]()
    return _Contest(calls, list(map(_in_torch, job.inputs)), job.is_right(), peers)


def _prefill(cell: Cell) -> _Contest:
    job, calls = _workload(workloads.prefill, cell)
    (q, k, weights, _), options = calls[0].args, calls[0].keywords
    begin = options.get("begin", torch.zeros(cell.batch, dtype=torch.int32, device="cuda"))
    theirs = functools.partial(
        _peer("deep_gemm").fp8_fp4_mqa_logits, (q.view(_FLOAT8), None),
        (k.view(_FLOAT8), options["k_scale"]), weights, begin, begin + (cell.live or cell.length),
        max_seqlen_k=cell.live, logits_dtype=torch.float32,
    )  # fmt: skip
    peers = _then_select("DeepGEMM + top-k", [theirs] * 2, cell.k, False)
    return _checked(job, calls, peers)._replace(inputs=[])


def _decode(cell: Cell) -> _Contest:
    (job, calls), deep_gemm = _workload(workloads.decode, cell), _peer("deep_gemm")
    q, _, weights, table, lengths, _ = calls[0].args
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    rest = weights, lengths, table, _tensor(schedule), cell.length
    theirs: Calls = [
        functools.partial(
            deep_gemm.fp8_fp4_paged_mqa_logits, (q.view(_FLOAT8), None), call.args[1], *rest,
            logits_dtype=torch.float32,
        )
        for call in calls
    ]  # fmt: skip
    peers = _then_select("DeepGEMM + top-k", theirs, cell.k, False, lengths[:, 0])
    return _checked(job, calls, peers)


def _knn(cell: Cell) -> _Contest:
    """The peers rank by inner product, whatever our metric."""
    job, calls = _workload(workloads.search, cell)
    (queries, corpus, _), options = calls[0].args, calls[0].keywords.copy()
    if cell.option:
        index = ds.Index(corpus, metric=options.pop("metric"))
        calls = [functools.partial(index.search, queries, cell.k, **options)] * 2
    wider = {} if corpus.dtype == torch.float32 else {"out_dtype": torch.float32}
    torch.backends.cuda.matmul.allow_tf32 = True

    def peers() -> Iterator[tuple[str, Calls]]:
        multiply = functools.partial(torch.mm, queries, corpus.T, **wider)
        yield from _then_select("cuBLAS + top-k", [multiply] * 2, cell.k, True)
        if cell.k <= 32 and wider:
            search = functools.partial(_peer("flashlib").flash_knn, return_distances=False)
            yield "FlashLib", [functools.partial(search, queries, corpus, cell.k)] * 2

    return _checked(job, calls, peers())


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
