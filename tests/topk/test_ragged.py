"""Rows whose lengths only the device knows, on both sides of each threshold of their dispatch."""

from unittest import mock

import backends
import emulator
import inputs
import numpy as np
import pytest
import reference
from conftest import NEEDS_COMPILER

import deepselect_cupy as ds
from deepselect_cupy._topk.plan import OUTLIER_UNIT, ROOMY

RAGGED = [how for how in backends.PATHS if how.startswith("ragged")]
K = 100
ENGINE = {
    "return_value": False,
    "indices_type": "int32",
    "idx_oob_fill_value": -1,
    "nan_rank": "last",
}


@pytest.mark.parametrize("how", RAGGED)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("options", [ENGINE, {"sorted": True}], ids=["engine", "sorted"])
def test_both_sides_of_each_threshold(kernels, how, dtype, options):
    # One block bins a row or streams it, and so does a group of three.
    binned, solo = backends.BINNED_COLUMNS, backends.SOLO_COLUMNS
    edges = np.array([0, K, solo, binned - 16 // np.dtype(dtype).itemsize, binned, 3 * binned])
    end = np.random.default_rng(0).permutation((edges[:, None] + [-1, 0, 1]).ravel())
    x = np.stack(
        [
            inputs.row(kind, end.max(), dtype)
            for kind in np.resize(["normal", "few values"], len(end))
        ]
    )
    inputs.blank_outside(x, 0 * end, end)
    with kernels.planned(how):
        kernels.check(x, K, end=end, **options)


# The rows that a cluster of 16 serves, and the batch's lengths.
CLUSTERS = {
    "short rows": (4, [1200, 5, 0, 700]),
    "groups": (4, [1201, 1200, 4000, 20_000]),
    "a borrower": (4, [1300, 20_000, 900, 0]),
    "a neighbour that one block cannot bin": (4, [30_000, 4700, 10, 10]),
    "too little to save": (4, [9000, 1400, 10, 10]),
    "rows without partners": (16, [4000, 100] * 8),
    "a borrower in the last cluster": (16, [1300] * 18 + [25_000]),
    "eight blocks and sixteen": (1, [1200, 1201, 10_000, 10_001]),
}


@pytest.mark.parametrize("batch", CLUSTERS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_cluster_shares_out_its_blocks(kernels, batch, dtype):
    rows, end = CLUSTERS[batch]
    x, end = inputs.normal((len(end), 30_000), dtype), np.int32(end)
    inputs.blank_outside(x, 0 * end, end)
    path = {"sixteen": backends.ragged(ROOMY, 4, 16, rows)}
    with mock.patch.dict(backends.PATHS, path), kernels.planned("sixteen"):
        kernels.check(x, K, end=end, **ENGINE)
        kernels.check(x, K, end=end, begin=end * 0, sorted=True)


LEAST_OUTLIER = (backends.OUTLIER_WEIGHT + 1) * OUTLIER_UNIT
# The long rows of a batch, and how many of them are outliers.
BATCHES = {
    "just too short": ([LEAST_OUTLIER - 1], 0),
    "just long enough": ([LEAST_OUTLIER], 1),
    "one for each cluster": ([LEAST_OUTLIER, 30_000], 2),
    "too many": ([LEAST_OUTLIER] * 3, 0),
    "too many but for the longest": ([LEAST_OUTLIER, 30_000, LEAST_OUTLIER], 1),
    "near the mean": ([LEAST_OUTLIER] * 68 + [3 * OUTLIER_UNIT + 5], 0),
}


def ragged_batch(long):
    random = np.random.default_rng(1)
    end = random.permutation([*long, *random.choice([-5, 40, 150, 1300], 70 - len(long))])
    return inputs.placed(inputs.normal((70, 30_000), "bfloat16"), 1, 2), end


@pytest.mark.parametrize("how", RAGGED)
@pytest.mark.parametrize("batch", BATCHES)
def test_outliers_and_the_rest(kernels, how, batch):
    x, end = ragged_batch(BATCHES[batch][0])
    with kernels.planned(how):
        kernels.check(x, K, end=end, sorted=how == "ragged", output_idx_offset=-end)


@NEEDS_COMPILER
@pytest.mark.parametrize("batch", BATCHES)
def test_the_second_launch_takes_just_the_outliers(batch):
    (long, count), device = BATCHES[batch], emulator.Device(backends.H100)
    (x, end), launch, out = ragged_batch(long), device.launch, np.full((70, K), -7, np.int32)
    device.launch = lambda plan, *rest: plan.cluster > 1 and launch(plan, *rest)
    with backends.Emulator(device).planned("ragged") as backend:
        backend.topk(x, K, end=end, output_idx=out, **ENGINE)
    assert sorted(end[out[:, 0] != -7]) == sorted(long)[len(long) - count :]


@NEEDS_COMPILER
def test_only_the_live_part_of_a_wide_buffer_is_read():
    backend, end = backends.Emulator(emulator.Device(backends.H100)), np.int32([8000, 2048, 0])
    backend.check(inputs.normal((3, 1 << 20), "float32"), 2048, end=end, **ENGINE)
    assert 4 * 8000 <= backend.device.bytes_read < 2 * 4 * 8000 + 3 * 16 * 512 * 4


def mixes(rows, width):
    random = np.random.default_rng(rows)
    short, one_full = random.integers(-10, 9000, (2, rows))
    one_full[rows // 3] = width
    return short, np.full(rows, width), one_full, random.integers(0, width, rows), 0 * short - 1


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 9, 64, 130, 200, 700])
@pytest.mark.parametrize("captured", [0, 1], ids=["captured short", "captured long"])
def test_a_graph_serves_any_later_lengths_on_two_streams(rows, captured):
    import cupy

    width, k = 150_001, 2048
    host, lengths = inputs.normal((rows, width), "float32"), mixes(rows, width)
    x, runs = cupy.asarray(host), []
    for _ in range(2):
        end, out = cupy.asarray(lengths[captured]), cupy.empty((rows, k), "int32")
        ds.topk(x, k, end=end, output_idx=out, **ENGINE)
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            ds.topk(x, k, end=end, output_idx=out, **ENGINE)
            runs.append((stream, stream.end_capture(), end, out))
    some = sorted({*range(0, rows, -(-rows // 40)), rows // 3, rows - 1})
    for pair in zip(lengths, (*lengths[1:], lengths[0]), strict=True):
        for (_, _, end, _), now in zip(runs, pair, strict=True):
            end.set(now)
        cupy.cuda.Device().synchronize()
        for stream, graph, _, _ in runs * 3:
            graph.launch(stream)
        cupy.cuda.Device().synchronize()
        for (*_, out), now in zip(runs, pair, strict=True):
            want = reference.topk(host[some], k, end=now[some], **ENGINE)[1]
            np.testing.assert_array_equal(out.get()[some], want)
