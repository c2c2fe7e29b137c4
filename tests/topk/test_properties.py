"""Random calls against the reference: the same in every run, and many more on a GPU."""

import functools

import inputs
import numpy as np
from backends import GPUS, PATH_COLUMNS, PATHS
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from deepselect_cupy._topk import plan as _plan
from deepselect_cupy._topk import planner as _planner

EXAMPLES = {"host": 150, "emulator": 150, "gpu": 1200}
MOST_ELEMENTS = {"host": 300_000, "emulator": 600_000, "gpu": 3_000_000}


def _steps(choice, low, high):
    """The sizes on both sides of each change in choice(size)."""
    if choice(low) == choice(high) and high < 2 * low:
        return []
    if high - low == 1:
        return [low, high] if choice(low) != choice(high) else []
    return _steps(choice, low, (low + high) // 2) + _steps(choice, (low + high) // 2, high)


def _choice(gpu, dtype, rows, columns, k):
    tuning = _planner.tune(_plan.SelectProblem(dtype, rows, columns, k), GPUS[gpu])
    sampled = _plan.SelectProblem(dtype, rows, columns, k).vectors > 2 * k + 512 * tuning.cluster
    return tuning.method, tuning.vectors, tuning.cluster, tuning.binning, sampled


@functools.cache
def row_steps(gpu, dtype, k):
    return sorted(
        {1}
        | {
            r
            for n in (4096, 65536, 1 << 20)
            for r in _steps(lambda r, n=n: _choice(gpu, dtype, r, n, k), 1, 300)
        }
    )


@functools.cache
def column_steps(gpu, dtype, rows, k):
    return _steps(lambda n: _choice(gpu, dtype, rows, n, k), 1, 1 << 20)


@st.composite
def calls(draw, most_elements):
    how = draw(st.sampled_from([*PATHS, "sm_86", "sm_120", *["sm_90"] * 6]))
    dtype = draw(st.sampled_from(inputs.DTYPES))
    k = draw(st.sampled_from([1, 32, 33, 512, 513, 1024, 2048, 4095, 4096]) | st.integers(0, 700))
    if how in PATHS:
        rows, n = draw(st.integers(1, 4)), draw(st.integers(0, 40) | st.integers(0, PATH_COLUMNS))
    else:
        rows = draw(st.integers(1, 3) | st.sampled_from(row_steps(how, dtype, max(k, 1))))
        steps = [n for n in column_steps(how, dtype, rows, max(k, 1)) if n * rows <= most_elements]
        n = draw(
            st.sampled_from([k, k + 1, *steps, *steps]) | st.integers(0, most_elements // rows)
        )

    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    kinds = draw(st.lists(st.sampled_from(list(inputs.KINDS)), min_size=1, max_size=3))
    x = np.stack(
        [inputs.row(kinds[r % len(kinds)], max(n, 1), dtype, random)[:n] for r in range(rows)]
    )
    for raw in draw(st.lists(st.integers(0, 2 ** (8 * x.itemsize) - 1), max_size=3)):
        x[random.random(x.shape) < draw(st.sampled_from([1e-4, 0.01, 0.5]))] = inputs.from_bits(
            raw, dtype
        )
    x = inputs.placed(
        x, draw(st.sampled_from([0, 0, 1, 2, 7])), draw(st.sampled_from([-n % 8, 0, 3]))
    )

    def per_row(low, high):
        return random.integers(low, high, rows).astype(draw(st.sampled_from(["int32", "int64"])))

    options = {
        "largest": draw(st.booleans()),
        "return_value": draw(st.booleans()),
        "indices_type": draw(st.sampled_from(["int32", "int64"])),
        "idx_oob_fill_value": draw(st.integers(-(2**31), 2**31 - 1)),
        **draw(st.sampled_from([{}, {"sorted": True}, {"sorted_index": True}])),
        **draw(
            st.sampled_from(
                [
                    {"abort_when_nan_found": False},
                    {"nan_rank": "first"},
                    {"nan_rank": "last"},
                    {"nan_rank": "skip"},
                ]
            )
        ),
    }
    if draw(st.booleans()):
        options |= {"begin": per_row(-3, n // 3 + 1), "end": per_row(-3, n + n // 3 + 1)}
        inputs.blank_outside(x, options["begin"], options["end"])
    if draw(st.integers(0, 4)) == 0:
        options["keep_first"] = draw(st.integers(0, k))
        options["keep_last"] = draw(st.integers(0, k - options["keep_first"]))
    if draw(st.integers(0, 4)) == 0 and rows * n <= 100_000:
        options["block_size"] = 1 << draw(st.integers(1, 7))
    if draw(st.booleans()):
        options["output_idx_offset"] = per_row(-100, draw(st.sampled_from([100, 2**31])))
    if draw(st.booleans()):
        size = draw(st.sampled_from([7, 64]))
        table = random.integers(0, 1 << 20, (3, n // size), np.int32)
        options |= {"page_table": table, "page_size": size, "page_rows": per_row(-1, 4)}
    return how, x, k, options


def test_random_calls(backend):
    @settings(
        max_examples=EXAMPLES[backend.name],
        derandomize=True,
        deadline=None,
        database=None,
        print_blob=True,
        suppress_health_check=list(HealthCheck),
    )
    @given(calls(MOST_ELEMENTS[backend.name]))
    def check(call):
        how, x, k, options = call
        with backend.planned(how):
            backend.check(x, k, **options)

    check()
