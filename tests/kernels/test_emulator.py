"""The emulator catches what it is there for: each fault planted in the kernels fails a check."""

import shutil

import backends
import emulator
import inputs
import numpy as np
import pytest
from conftest import NEEDS_COMPILER

from deepselect_cupy._runtime.sources import FOLDER

pytestmark = NEEDS_COMPILER

# The file, its text, the faulty text, the path that shows it, and what is reported.
FAULTS = {
    "no barrier before the bins are read": (
        "topk/radix_select.cuh",
        "ptx::sync_block();\n  if (ptx::thread() < 32)",
        "if (ptx::thread() < 32)",
        "registers",
        "",
    ),
    "no barrier after the compaction": (
        "topk/compact.cuh",
        "ptx::sync_block();",
        "",
        "streamed",
        "",
    ),
    "no barrier after the codes": (
        "topk/registers.cuh",
        "ptx::sync_block();\n    return",
        "return",
        "registers",
        "",
    ),
    "a barrier for some threads only": (
        "topk/compact.cuh",
        "ptx::sync_block();",
        "if (warp()) ptx::sync_block();",
        "registers",
        "deadlock",
    ),
    "no wait for the cluster": (
        "topk/cluster.cuh",
        "ptx::cluster_wait();",
        "{}",
        "binned-cluster-3",
        "mbarrier",
    ),
    "no wait for the previous kernel": (
        "common/start.cuh",
        "  ptx::pdl_wait();",
        "",
        "registers",
        "previous kernel",
    ),
    "ties go to the highest column": (
        "topk/compact.cuh",
        "tied ^= 1u << ptx::highest_bit(tied);",
        "tied &= tied - 1;",
        "registers",
        "output_idx",
    ),
    "a load past the row": (
        "topk/row.cuh",
        "whole_first < whole_last",
        "whole_first <= whole_last",
        "streamed",
        "out of bounds",
    ),
    "a store past k": (
        "topk/slots.cuh",
        "slot < p_.k",
        "slot <= p_.k",
        "registers",
        "out of bounds",
    ),
    "an outlier that neither launch takes": (
        "topk/outliers.cuh",
        "if (number >= all.sums_.total)",
        "if (number + 1 >= all.sums_.total)",
        "ragged",
        "output_idx",
    ),
    "a group for a row that its first block takes alone": (
        "topk/ragged_rows.cuh",
        "Row row(p, {group.row, 0}, window);",
        "Row row(p, group, window);",
        "ragged-cluster",
        "not there|deadlock",
    ),
    "a share beyond the bins": (
        "topk/ragged_rows.cuh",
        "<= p.plan.binned)",
        "<= 4 * p.plan.binned)",
        "ragged",
        "",
    ),
    "no barrier between clearing and counting": (
        "topk/binned_share.cuh",
        "centre.share();\n      ptx::sync_block();",
        "centre.share();",
        "binned",
        "",
    ),
    "no barrier before the finalists' keys are read": (
        "topk/finalists.cuh",
        "ptx::sync_block();\n    count_ =",
        "count_ =",
        "binned-small",
        "",
    ),
    "ties among finalists go to the highest column": (
        "topk/finalists.cuh",
        "kFirst + j),\n" + 36 * " " + "make_item(key, tie_rank))",
        "~(kFirst + j)), make_item(key, ~tie_rank))",
        "binned-small",
        "output_idx",
    ),
    "the last finite bin is taken for one number": (
        "topk/histogram.cuh",
        "< kInfiniteBin - 1 - kLeastNormalBin",
        "< kInfiniteBin - kLeastNormalBin",
        "binned",
        "output_idx",
    ),
    "a candidate past the buffer": (
        "topk/candidates.cuh",
        "> p_.plan.capacity",
        "> p_.plan.capacity + 64",
        "streamed-tight",
        "",
    ),
}


def exercise(sources, how):
    backend = backends.Emulator(emulator.Device(backends.H100, sources))
    x = inputs.placed(inputs.every_kind(backends.PATH_COLUMNS + 1, "bfloat16"), 0, 7)
    lengths = (
        [x.shape[1], *[backends.BINNED_COLUMNS + 1, 1000] * len(x)]
        if "ragged" in how
        else [x.shape[1]]
    )
    with backend.planned(how):
        backend.check(x, 301, end=np.append(np.resize(lengths, len(x) - 1), 100))


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_caught(fault, tmp_path):
    name, right, wrong, how, report = FAULTS[fault]
    exercise(FOLDER, how)
    sources = shutil.copytree(FOLDER, tmp_path / "cuda_src")
    text = (sources / name).read_text()
    assert text.count(right) == 1
    (sources / name).write_text(text.replace(right, wrong))
    with pytest.raises((AssertionError, emulator.KernelError), match=report or None):
        exercise(sources, how)


@pytest.mark.parametrize("how", backends.PATHS)
def test_nan_aborts_by_default_and_names_its_row(how):
    x = inputs.normal((2, 3, backends.PATH_COLUMNS), "float32")[:, :2]
    x[1, 1, -1] = np.nan
    backend = backends.Emulator(emulator.Device(backends.H100))
    with backend.planned(how), pytest.raises(emulator.KernelError, match="NaN in row 3"):
        backend.topk(x, 8)
