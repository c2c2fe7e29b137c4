"""Runs the calls that compute their own scores: the indexer's and the vector search's."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._core.checks import integer
from .._core.layout import Layout
from .._runtime import driver as _cuda
from .._runtime.call import Context, Signature, present, tensors_of
from .._runtime.libraries import Allocator, Library
from .._runtime.program import Program, Step, Tensor, resolve, symbol
from .._topk import TopK
from .._topk import gpu as _gpu
from .._topk import host as _host
from .._topk.checks import NAMES, Call, checked
from .._topk.options import Options
from .._topk.plan import Limits
from . import gpu as _gpu_scores
from . import host as _host_scores
from .operands import Scoring, Target
from .pipeline import Pipeline
from .tasks import Measure, Score, Select, Task, Wanted

WORKSPACE_BYTES = 480 << 20  # under 512 MB, even once an allocator has rounded it up
Check = Callable[[dict[str, Tensor]], Scoring]


def _steps(task: Task, limits: Limits) -> Iterator[Step]:
    if isinstance(task, Score):
        return _gpu_scores.score(*task, limits)
    if isinstance(task, Measure):
        return _gpu_scores.measure(*task)
    return _gpu.steps(*task, limits)


class _Job:
    """A planned call. The arrays that it makes are numbered after those that it is given."""

    def __init__(
        self,
        tasks: Sequence[Task],
        size: int,
        makers: dict[str, Allocator],
        device: int,
        limits: Limits | None,
    ) -> None:
        self._tasks, self._size, self._makers = tasks, size, makers
        steps = (step for task in tasks if limits for step in _steps(task, limits))
        self._program = Program(steps, size, device)

    def run(self, context: Context) -> dict[str, Any]:
        with context.running():
            made = {name: make() for name, make in self._makers.items()}
            bases = context.bases + [address for address, _ in made.values()]
            if context.stream is None:
                with context.library.scratch(self._size, context.device, None) as scratch:
                    self._on_host([scratch, *bases])
            else:
                self._program.run(bases, context.library, _cuda.gpu(context.device), context.stream)
            return {name: context.result(array) for name, (_, array) in made.items()}

    def _on_host(self, bases: list[int]) -> None:
        for task in self._tasks:
            if isinstance(task, Score):
                _host_scores.score(task.scoring, task.target.scores, bases)
            elif isinstance(task, Select):
                _host.select(task.request, [resolve(address, bases) for address in task.addresses])


def _limits(context: Context) -> Limits | None:
    return None if context.stream is None else _cuda.gpu(context.device).limits


@functools.lru_cache(maxsize=256)
def _scores_job(
    check: Check, signature: Signature, library: Library, limits: Limits | None
) -> _Job:
    scoring, device = check(tensors_of(signature)), signature[0][1].device
    layout = Layout.contiguous((scoring.leading[1], scoring.columns), "float32", device)
    scores = Tensor(symbol(len(signature) + 1), layout).split(scoring.leading)
    task = Score(scoring, Target(scores, masks=True))
    return _Job([task], 0, {"scores": library.allocator(layout)}, device, limits)


def scores(check: Check, arrays: dict[str, Any], stream: Any) -> Any:
    context = Context(arrays, stream)
    job = _scores_job(check, context.signature, context.library, _limits(context))
    return job.run(context)["scores"]


@functools.lru_cache(maxsize=256)
def _checked(check: Check, signature: Signature) -> tuple[Scoring, tuple[Layout | None, ...]]:
    """The operands, and the layouts of a `topk` of the whole score matrix, which never exists."""
    given = tensors_of(signature)
    scoring = check(given)
    shape = math.prod(scoring.leading), scoring.columns
    matrix = Layout.contiguous(shape, "float32", scoring.q.layout.device)
    outputs = {name: given[name].layout for name in given.keys() - {"begin", "end"}}
    return scoring, (matrix, *map(outputs.get, NAMES[1:]))


@functools.lru_cache(maxsize=256)
def _top_job(
    check: Check, signature: Signature, call: Call, room: int, limits: Limits | None
) -> _Job:
    (scoring, layouts), given = _checked(check, signature), tensors_of(signature)
    arrays = {
        name: given[name] for name, layout in zip(NAMES[1:], layouts[1:], strict=True) if layout
    }
    offered = {"output_val": call.make_values, "output_idx": call.make_indices}
    makers = {name: make for name, make in offered.items() if make}
    for number, name in enumerate(makers, len(signature) + 1):
        arrays[name] = Tensor(symbol(number), getattr(call.request.operands, name))
    by_row = {name: t.split(scoring.leading) for name, t in arrays.items() if name != "page_table"}
    pipeline = Pipeline(scoring, Wanted(call.request, arrays | by_row), room, limits)
    return _Job(pipeline.tasks, pipeline.memory.peak, makers, scoring.q.layout.device, limits)


def top(check: Check, arrays: dict[str, Any], options: Options, workspace_bytes: Any) -> TopK:
    outputs = dict(zip(NAMES[1:], options.arrays, strict=True))
    context = Context(arrays | present(outputs), options.stream)
    signature = context.signature
    call = checked(context.library, _checked(check, signature)[1], options.scalars)
    if outputs["output_idx"] is not None or outputs["output_val"] is not None:
        context.check_aliasing()
    room = WORKSPACE_BYTES if workspace_bytes is None else workspace_bytes
    job = _top_job(
        check, signature, call, integer("workspace_bytes", room, 0, 2**63), _limits(context)
    )
    outputs |= job.run(context)
    return TopK(outputs["output_val"], outputs["output_idx"])
