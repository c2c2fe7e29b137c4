"""Every specialisation that a planner can choose: for loading, `warmup` and the compile tests."""

from ._runtime import copies
from ._runtime.sources import Kernel
from ._sample import plan as sample
from ._score import backward_gpu
from ._score import plan as score
from ._search import plan as search
from ._topk import catalog, general, tiny

KERNELS: tuple[Kernel, ...] = (
    *copies.KERNELS,
    *catalog.kernels(),
    *tiny.kernels(),
    *general.kernels(),
    *sample.kernels(),
    *score.kernels(),
    *backward_gpu.kernels(),
    *search.kernels(),
)
