"""benchmarks/evidence.py compares two different sets of launches in every trial."""

import itertools

import pytest
from recorder import Recorder, array

from benchmarks import evidence
from deepselect_cupy._runtime.launch import H100


def recorded(module, values, maker, sizes):
    numbers = itertools.count()
    make = evidence.Arrays(
        lambda shape, dtype: array(next(numbers), shape, dtype.replace("float8_e4m3fn", "uint8")),
        lambda given: array(next(numbers), given.shape, given.dtype.name),
    )
    with Recorder(H100).installed() as h100, evidence.replaced(module, values):
        call = maker(make, *sizes)
        held = vars(getattr(call.func, "__self__", evidence)).values()  # an Index's own arrays
        return h100.call(lambda *_: call(), *call.args, *call.keywords.values(), *held)


@pytest.mark.parametrize("trial", evidence.TRIALS, ids=lambda trial: trial[1])
def test_the_other_value_changes_the_launches(trial):
    module, name, other, *call = trial
    assert (
        recorded(module, {}, *call)
        == recorded(module, {}, *call)
        != recorded(module, {name: other}, *call)
    )
