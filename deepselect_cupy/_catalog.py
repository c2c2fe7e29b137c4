"""Every specialisation that a planner can choose: for loading, `warmup` and the compile tests."""

from ._runtime import copies
from ._runtime.sources import Kernel
from ._sample import plan as sample
from ._score import plan as score
from ._search import plan as search
from ._topk import general, plan, tiny

KERNELS: tuple[Kernel, ...] = (
    *copies.KERNELS,
    *plan.kernels(),
    *tiny.kernels(),
    *general.kernels(),
    *sample.kernels(),
    *score.kernels(),
    *search.kernels(),
)
