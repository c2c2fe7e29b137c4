"""After `warmup`, no call in its ranges needs another kernel."""

import random
from unittest import mock

import backends
import numpy as np
import pytest

import deepselect_cupy as ds
from deepselect_cupy._runtime import call, driver
from deepselect_cupy._runtime.programs import programs


def ones(*shape, dtype="bfloat16"):
    return np.lib.stride_tricks.as_strided(np.ones(1, dtype), shape, (2 * shape[1], 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ds.topk(x, 512, nan_rank="last"),
        lambda x: ds.sample(x, top_k=50, seed=0),
    ],
    ids=["topk", "sample"],
)
def test_every_size_is_covered(function):
    ready = set()
    gpu = driver.Gpu("H100", backends.H100, 0)
    gpu.function = ready.add
    first = call.first

    def on_the_gpu(*given):
        library, *_, view = first(*given)
        return library, gpu, 0, None, None, view

    def step(rows, n):
        function(ones(rows, n))

    with mock.patch.object(call, "first", on_the_gpu), mock.patch.dict(programs):
        assert ds.warmup(step, rows=range(1, 300), n=range(2000, 150_000)) == len(ready) > 4
        choose = random.Random(0).randrange
        with driver.rehearsal() as needed:
            for _ in range(3000):
                step(choose(1, 300), choose(2000, 150_000))
    assert {kernel for _, kernel in needed} <= ready


@pytest.mark.gpu
def test_it_compiles_and_writes_nothing():
    cupy = pytest.importorskip("cupy")
    x, out = cupy.ones((4, 9000), "float16"), cupy.full((4, 3), -1)
    assert ds.warmup(lambda rows: ds.topk(x[:rows], 3, output_idx=out[:rows]), rows=[1, 4]) > 0
    assert (out == -1).all()
    with mock.patch.object(driver.compiler, "function", side_effect=AssertionError):
        assert ds.topk(x, 3, output_idx=out).indices.tolist() == [[0, 1, 2]] * 4


def test_bad_arguments():
    for step, sizes, message in (
        (3, {}, "call is a int"),
        (print, {"rows": 4}, "rows is 4; it must be a range"),
        (print, {"rows": range(0)}, "rows is empty"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ds.warmup(step, **sizes)
