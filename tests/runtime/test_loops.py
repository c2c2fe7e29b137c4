"""Large calls: their parts are a loop at run time, and stay within the workspace."""

import random
import re
from unittest import mock

import pytest
from backends import GPUS
from random_calls import CALLS
from recorder import Recorder, array

import deepselect_cupy as ds
from deepselect_cupy._runtime.programs import programs
from deepselect_cupy._runtime.workspace import Workspace


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (ds.knn, array(0, (n, 128), "float32"), array(1, (10**7, 128), "float32"), 10),
        lambda n: (
            ds.indexer_topk,
            *(array(0, (2 * n, 32, 128), "uint8"), array(1, (1000 * n, 128), "uint8"), None, 2048),
        ),
    ],
    ids=["knn", "indexer_topk"],
)
def test_a_few_programs_serve_any_number_of_parts(make):
    with Recorder(GPUS["sm_90"]).installed() as recorder, mock.patch.dict(programs, clear=True):
        launches = {len(recorder.call(*make(n))) for n in range(400, 1000, 7)}
        assert len(launches) >= 12 and sum(map(len, programs.values())) <= 6


@pytest.mark.parametrize("gpu", ["sm_90", "sm_86"])
@pytest.mark.parametrize("name", ["knn", "indexer_topk", "paged_indexer_topk"])
def test_any_workspace_from_the_least_up_is_enough_and_is_kept_to(name, gpu):
    with Recorder(GPUS[gpu]).installed() as recorder:
        for seed in range(80):
            function, arguments, options = CALLS[name](choices := random.Random(seed))
            if arguments[0].shape[0] > 300:
                continue
            with pytest.raises(ValueError, match="must be at least") as refusal:
                recorder.call(function, *arguments, **options | {"workspace_bytes": 0})
            least = int(re.search(r"\d+$", str(refusal.value))[0])
            for room in least, least + 129, int(least * choices.uniform(1, 9)):
                recorder.call(function, *arguments, **options | {"workspace_bytes": room})
                assert recorder.allocations[0].shape[0] <= room


def test_a_workspace_refuses_what_its_limit_does_not_hold():
    (workspace := Workspace(0, 0)).limit(1000)
    assert (workspace.take(896), workspace.free) == (0, 0)
    with pytest.raises(AssertionError, match="needs 1024 bytes of a workspace of 1000"):
        workspace.take(1)


def test_a_loop_over_sequences_takes_no_more_than_one_needs():
    """A limit may be far above the GPU's memory."""
    q, keys = array(0, (5, 512, 64, 128), "uint8"), array(1, (5, 1 << 17, 128), "uint8")
    with Recorder(GPUS["sm_90"]).installed() as recorder:
        records = recorder.call(ds.indexer_topk, q, keys, None, 2048, workspace_bytes=1 << 50)
    assert sum(record.name == "list_rows" for record in records) == 5
    assert recorder.allocations[0].shape[0] <= 2 * (512 * 4 << 17)
