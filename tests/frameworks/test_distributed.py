"""`distributed.topk` in real processes: over gloo on the host, and with one rank over NCCL."""

import os
import socket
import subprocess
import sys
import warnings

import inputs
import numpy as np
import pytest
import reference
from producers import to_torch
from reference import assert_same

import deepselect_cupy as ds

CUTS = [(3000, 5000), (0, 70), (70, 70), (70, 3000)]  # by rank: unordered, short and empty


def check_dtensor(whole):
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    from deepselect_cupy.torch import topk

    mesh = init_device_mesh("cpu", (2, 2))
    spread = distribute_tensor(whole, mesh, [Shard(0), Shard(1)]).requires_grad_()
    values, indices = topk(spread, 7)
    assert values.placements == torch.topk(spread, 7).values.placements
    assert torch.equal(indices.full_tensor(), topk(whole, 7).indices)
    values.sum().backward()
    assert spread.grad.full_tensor().gather(1, indices.full_tensor()).sum() == 21
    with pytest.raises(TypeError, match=r"input is a DTensor; pass its to_local"):
        ds.topk(spread, 7)


def rank_main(rank, store):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=len(CUTS))
    low, high = CUTS[rank]
    for dtype, k, options in (
        ("bfloat16", 301, {"sorted": True}),
        ("float32", 6000, {"largest": False, "idx_oob_fill_value": 0, "indices_type": "int32"}),
        ("float16", 0, {}),
    ):
        x = inputs.every_kind(5000, dtype).reshape(2, -1, 5000)
        got = ds.distributed.topk(x[..., low:high], k, first_column=low, **options)
        assert_same(got, reference.topk(x, k, **options))

    x, end = inputs.normal((3, 5000), "float32"), np.array([5000, 40, 3100])
    x[0, 4000] = np.nan
    shard, where = to_torch(x[:, low:high].copy(), False), {"first_column": low, "end": end - low}
    got = ds.distributed.topk(shard, 50, abort_when_nan_found=False, **where)
    wanted = reference.topk(x, 50, end=end, abort_when_nan_found=False)
    assert_same(ds.TopK(*(tensor.numpy() for tensor in got)), wanted)
    with pytest.raises(ValueError, match="NaN in row 0"):  # on every rank, so that none hangs
        ds.distributed.topk(shard, 50, **where)

    whole = to_torch(inputs.normal((3, 5000), "float32").round(), False)
    compiled = torch.compile(ds.distributed.topk, fullgraph=True, backend="aot_eager")
    got = compiled(whole[:, low:high], 99, first_column=low, sorted=True)
    assert got.indices.tolist() == ds.topk(whole, 99, sorted=True).indices.tolist()
    check_dtensor(whole)

    pair = dist.new_group([1, 3])
    if rank in (1, 3):
        got = ds.distributed.topk(shard, 50, first_column=low, group=pair)
        assert got.indices.tolist() == reference.topk(x[:, :3000], 50)[1].tolist()
    else:
        with pytest.raises(TypeError, match="that this rank is in"):
            ds.distributed.topk(shard, 50, first_column=low, group=pair)
    dist.barrier()
    dist.destroy_process_group()


def test_four_ranks_over_gloo(tmp_path):
    pytest.importorskip("torch")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"], env=environment)
        for rank in range(len(CUTS))
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * len(CUTS)
    finally:
        for rank in ranks:
            rank.kill()


def test_bad_arguments():
    pytest.importorskip("torch")
    x = np.zeros((2, 5), np.float32)
    for options, message in (
        ({}, "init_process_group"),
        ({"group": "world"}, "group is a str"),
        ({"output_val": x[:, :2]}, "output_val overlaps"),
        ({"first_column": -1}, "first_column is -1"),
        ({"output_idx": np.zeros((2, 3), int)}, "output_idx has shape"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ds.distributed.topk(x, 2, **{"first_column": 0} | options)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_one_rank_over_nccl(library, tmp_path):
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    if library == "torch":
        group = None
        torch.distributed.init_process_group("nccl", f"file://{tmp_path}/s", rank=0, world_size=1)
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        join = pytest.importorskip("cupyx.distributed").init_process_group
        group = join(1, 0, host="127.0.0.1", port=port)
    try:
        x = inputs.every_kind(50_000, "float32")
        wanted = reference.topk(x, 512, sorted=True)
        for shard in (cupy.asarray(x), to_torch(x, True)):
            got = ds.distributed.topk(shard, 512, first_column=2**33, group=group, sorted=True)
            assert type(got.values) is type(shard) and got.values.tolist() == wanted[0].tolist()
            assert got.indices.tolist() == (wanted[1] + 2**33).tolist()
    finally:
        group.stop() if group else torch.distributed.destroy_process_group()


@pytest.mark.gpu
def test_many_shards_merged_on_one_gpu():
    cupy = pytest.importorskip("cupy")
    x = inputs.every_kind(300_000, "bfloat16")
    on_gpu = cupy.asarray(x)
    cuts = [0, 0, *sorted(np.random.default_rng(0).integers(0, 300_000, 62).tolist()), 300_000]
    values, indices = (cupy.empty((len(x), 64 * 2048), kind) for kind in (x.dtype, "int32"))
    for i in range(64):
        slots, offset = slice(2048 * (63 - i), 2048 * (64 - i)), cupy.full(len(x), cuts[i])
        outputs = {"output_val": values[:, slots], "output_idx": indices[:, slots]}
        ds.topk(on_gpu[:, cuts[i] : cuts[i + 1]], 2048, output_idx_offset=offset, **outputs)
    merged = ds.merge_topk(values, indices, 2048, sorted=True)
    assert_same(ds.TopK(*(a.get() for a in merged)), reference.topk(x, 2048, sorted=True))


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*all_gather", FutureWarning)
    rank_main(int(sys.argv[1]), sys.argv[2])
