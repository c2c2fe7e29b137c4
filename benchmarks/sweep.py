"""Times every plausible tuning of some shapes, to set the planner's tables.

python -m benchmarks.sweep --dtype bfloat16 --batch 6 64 --length 16384 131072 -k 512
"""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Iterator
from unittest import mock

import cupy

import deepselect_cupy as ds
from deepselect_cupy._bench import scores, timing
from deepselect_cupy._catalog import KERNELS
from deepselect_cupy._runtime import driver
from deepselect_cupy._runtime.launch import Limits
from deepselect_cupy._runtime.programs import programs
from deepselect_cupy._topk import plan as _plan
from deepselect_cupy._topk import planner, ragged
from deepselect_cupy._topk import tuning as whole
from deepselect_cupy._topk.plan import SelectPlan, SelectProblem, Tuning


def _tunings(problem: SelectProblem, limits: Limits) -> Iterator[Tuning]:
    """The planner's own first."""
    yield planner.tune(problem, limits)
    yield from (whole.short_tuning(problem, vectors) for vectors in (1, 2, 4, 8))
    two = _plan.paired(problem.dtype)
    for cluster in (c for c in (1, 2, 3, 4, 6, 8, 12, 16) if c <= limits.max_cluster):
        if cluster == 1 or problem.rows * cluster <= 10 * limits.multiprocessors:
            for threads in (256, 512, 1024):
                yield whole.long_tuning(problem, limits, cluster, threads, 2)
            for binning in (_plan.SMALL, two, _plan.ROOMY, _plan.LARGE):
                yield whole.binned_tuning(problem, cluster, binning)
            for shape in ((_plan.SMALL, 2), (two, 2), (_plan.ROOMY, 4)) * problem.windowed:
                yield ragged.ragged_tuning(problem, limits, *shape, cluster)


def _plans(problem: SelectProblem, limits: Limits) -> Iterator[tuple[Tuning, SelectPlan]]:
    for tuning in dict.fromkeys(_tunings(problem, limits)):
        with contextlib.suppress(AssertionError):
            plan = _plan.build(problem, tuning)
            if plan.shared_bytes <= limits.shared_bytes and plan.kernel in KERNELS:
                yield tuning, plan


def _sweep(problem: SelectProblem, live: int | None) -> list[tuple[float, Tuning]]:
    rows = scores.make("normal", problem.rows, problem.columns, problem.dtype)
    x = scores.repeated(cupy, rows, problem.rows)
    end = None if live is None else cupy.full(problem.rows, live, "int32")
    select = functools.partial(
        ds.topk, x, problem.k, problem.by_rank, end=end, indices_type="int32", return_value=False
    )
    want, write = select().indices, timing.writer(x, None if end is None else end * x.itemsize)
    times = []
    for tuning, plan in _plans(problem, driver.current_gpu().limits):
        got = cupy.zeros_like(want)
        steps = [functools.partial(select, output_idx=got)] * timing.steps_for(x.nbytes)
        programs.clear()
        with mock.patch.object(planner, "plan", return_value=plan):
            span = timing.step_microseconds(steps, write)
        if not (got == want).all():
            raise AssertionError(f"{tuning} selects differently on {problem}")
        times.append((span, tuning))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--dtype", choices=list(_plan.ITEM_SIZES), default="bfloat16")
    for flag in ("--batch", "--length", "-k"):
        parser.add_argument(flag, type=int, nargs="+", required=True)
    parser.add_argument("--sorted", action="store_true")
    parser.add_argument("--live", type=int, help="each row's length, given as `end`")
    arguments = parser.parse_args()
    print("batch length k: the planner's choice | the fastest, as")
    print("us method threads vectors cluster bits")
    for shape in itertools.product(arguments.batch, arguments.length, arguments.k):
        windowed = arguments.live is not None
        problem = SelectProblem(
            arguments.dtype, *shape, arguments.sorted, windowed=windowed, plain=True
        )
        times = _sweep(problem, arguments.live)
        cells = (
            "{:.1f} {} {} {} {} {}".format(span, *t[:4], t.binning.bits)
            for span, t in [times[0], *sorted(times, key=lambda each: each[0])[:3]]
        )
        print(*shape, end=": ")
        print(*cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
