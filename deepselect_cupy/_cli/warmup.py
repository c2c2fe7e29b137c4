"""`deepselect warmup`: compiles kernels into a folder, for any architecture."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor

from .._catalog import KERNELS
from .._runtime import compiler, cubins, cuda, sources
from .._topk.plan import ITEM_SIZES
from .progress import progress

_SELECT = "topk/select_rows", "topk/tiny_rows", "topk/general"
_SCORE = "score/", *_SELECT, "topk/list_rows"
# By public function, how the names of its kernels' sources start.
FUNCTIONS = {
    "topk": _SELECT,
    "merge_topk": ("topk/merge_rows", *_SELECT),
    "sample": ("sample/draw",),
    "filter_logits": ("sample/draw", "sample/filter"),
    "logprobs": ("sample/logprobs", *_SELECT),
    "indexer_scores": ("score/",),
    "indexer_scores_backward": ("score/",),
    "indexer_topk": _SCORE,
    "paged_indexer_scores": ("score/",),
    "paged_indexer_topk": _SCORE,
    "knn": ("search/", *_SELECT, "topk/list_rows"),
    "Index": ("search/", *_SELECT, "topk/list_rows"),
}
_SCORING = [name for name, sources in FUNCTIONS.items() if sources[0] in ("score/", "search/")]


def _serves(kernel: sources.Kernel, function: str, dtypes: list[str]) -> bool:
    if not kernel.source.startswith(("common/", *FUNCTIONS[function])):
        return False
    if "backward" in kernel.source or "backward" in function:
        return "backward" in kernel.source and "backward" in function
    if getattr(kernel, "method", "") == "counted_rows":
        return function == "paged_indexer_topk"
    dtypes = ["float32"] if function in _SCORING else dtypes  # that of the scores
    if kernel.source.startswith("topk/general"):
        return kernel.constants()["element_bytes"] not in {2, 4} - {
            ITEM_SIZES[name] for name in dtypes
        }
    selects = kernel.source.startswith(("topk/", "sample/"))
    return not selects or kernel.constants()["dtype"] in dtypes


def _runs(kernel: sources.Kernel, capability: int) -> bool:
    if sources.needs_hopper(kernel) or getattr(kernel, "method", "") == "counted_rows":
        return capability == 90
    return capability >= 90 or not kernel.constants().get("clustered")


def _own_capability() -> int:
    if reason := cuda.why_no_gpu():
        raise ValueError(f"there is no GPU to compile for ({reason}); name one, as --arch sm_90")
    return int(cuda.cupy.cuda.Device().compute_capability)


def run(arguments: argparse.Namespace) -> int:
    capabilities, start = sorted(set(arguments.arch or [_own_capability()])), time.perf_counter()
    cuda.require_cupy()
    scores = "float32" in arguments.dtype
    functions = arguments.only or [name for name in FUNCTIONS if scores or name not in _SCORING]
    kernels = [k for k in KERNELS if any(_serves(k, name, arguments.dtype) for name in functions)]
    jobs = [(k, capability) for capability in capabilities for k in kernels if _runs(k, capability)]
    (folder := arguments.out or cubins.cache_folder()).mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC releases the GIL
        list(
            progress(
                pool.map(lambda job: compiler.ship(job[0], job[1], folder), jobs),
                len(jobs),
                "compiling",
            )
        )
    names, seconds = ", ".join(f"sm_{n}" for n in capabilities), time.perf_counter() - start
    print(f"{len(jobs)} kernels are ready for {names} in {folder}, after {seconds:.1f} s")
    return 0
