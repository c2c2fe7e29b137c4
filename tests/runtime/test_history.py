"""No call depends on the programs that earlier calls have left."""

import random
from unittest import mock

import inputs
import numpy as np
import pytest
import reference
from backends import GPUS
from random_calls import CALLS
from recorder import Recorder, array

import deepselect_cupy as ds
from deepselect_cupy._runtime.programs import programs


def launches(recorder, function, arguments, options):
    try:
        return recorder.call(function, *arguments, **options)
    except ValueError as error:
        return str(error)


class Resizing(random.Random):
    """Makes the choices of one seed, but for the sizes, so that programs are found and tried."""

    def __init__(self, seed, sizes):
        super().__init__(seed)
        self.uniform = sizes.uniform


@pytest.mark.parametrize("gpu", ["sm_90", "sm_86"])
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_launches_what_a_fresh_trace_and_an_untraced_call_do(name, gpu):
    sizes, replays = random.Random(0), 0
    with Recorder(GPUS[gpu]).installed() as recorder, mock.patch.dict(programs, clear=True):
        for turn in range(120):
            call = CALLS[name](Resizing(turn % 6, sizes))
            known = sum(map(len, programs.values()))
            replayed = launches(recorder, *call)
            replays += known == sum(map(len, programs.values()))
            for switch in ("", "1") if turn % 2 == turn // 6 % 2 else ("",):
                with (
                    mock.patch.dict(programs, clear=True),
                    mock.patch.dict("os.environ", DEEPSELECT_UNTRACED=switch),
                ):
                    assert launches(recorder, *call) == replayed, (turn, switch)
    assert replays >= 20


def test_an_untraced_call_gives_the_same_result(monkeypatch):
    monkeypatch.setenv("DEEPSELECT_UNTRACED", "1")
    x, out = inputs.normal((3, 40), "float32"), np.zeros((3, 4), np.int64)
    with mock.patch.dict(programs, clear=True):
        assert ds.topk(x, 4, output_idx=out).indices is out
        np.testing.assert_array_equal(out, reference.topk(x, 4)[1])
        assert ds.knn(x, x, 1, metric="l2").indices.tolist() == [[0], [1], [2]]
        with pytest.raises(ValueError, match="topk is -1"):
            ds.topk(x, -1)


def test_each_new_program_is_printed_with_the_branch_that_asked_for_it(monkeypatch, capsys):
    monkeypatch.setenv("DEEPSELECT_PRINT_TRACES", "1")
    with Recorder(GPUS["sm_90"]).installed() as recorder, mock.patch.dict(programs, clear=True):
        for columns in (9000, 9004, 64):
            recorder.call(ds.topk, array(0, (5, columns), "float32"), 8)
    first, second = capsys.readouterr().err.split("deepselect_cupy: traced ")[1:]
    assert "first such call" in first and "def traced(" in first
    assert "tiny.py:" in second.splitlines()[0]
