import functools
import itertools
import json

import backends
import emulator
import inputs
import numpy as np
import pytest
from conftest import NO_GPU
from indexers import Case

import deepselect_cupy as ds
from deepselect_cupy._bench import decode_step, rivals, scores, training, workloads
from deepselect_cupy._cli import bench
from deepselect_cupy._cli.main import main
from deepselect_cupy._runtime import compiler

SMALL = ["--batch", "3", "--length", "2K", "-k", "16"]


@pytest.fixture
def deepselect(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setattr(rivals, "installed", dict)


def test_bench_runs_both_workloads_beside_the_rivals(deepselect, tmp_path):
    status, table, notes = deepselect("bench", *SMALL, "--json", "out.json", "--plot")
    assert status == 0 and table.count("exact") == 2 and "vs argpartition" in table
    assert ("No GPU" in notes) == bool(NO_GPU)
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(r["workload"], r["dtype"], r["batch"], r["length"]) for r in results] == [
        ("indexer", "bfloat16", 3, 2048),
        ("sampling", "float32", 3, 2048),
    ]
    assert all(
        r["microseconds"] > 0 and r["rival_microseconds"]["argpartition"] > 0 for r in results
    )
    assert (tmp_path / "bandwidth.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("distribution", scores.DISTRIBUTIONS)
def test_distributions(deepselect, alone, distribution):
    status, text, _ = deepselect(
        "bench", *SMALL, "--dtype", "float16", "--distribution", distribution, "--json"
    )
    (result,) = json.loads(text)["results"]
    assert status == 0 and result["right"] and result["dtype"] == "float16"


def test_every_workload_with_its_peak_memory(deepselect):
    status, table, _ = deepselect("bench", "--workload", "all", *SMALL, "--json", "out.json")
    assert status == 0 and table.count("exact") == len(bench.WORKLOADS) - 1 and "peak MB" in table
    with open("out.json") as file:
        peaks = {r["workload"]: r["peak_bytes"] for r in json.load(file)["results"]}
    assert all(3 * 2048 * 4 <= peaks[name] < 512e6 for name in ("prefill", "decode", "knn"))


def test_training_on_all_keys(deepselect):
    sizes = "--batch", "5", "--length", "64", "-k", "64"
    status, table, _ = deepselect("bench", "--workload", "training", *sizes)
    assert status == 0 and table.count("close") == 1


def test_a_wrong_result_fails_the_benchmark(deepselect, alone, monkeypatch):
    for name, fault in {
        **{name: {"largest": False} for name in ("topk", "indexer_topk", "paged_indexer_topk")},
        "sample": {"temperature": 0},
    }.items():
        monkeypatch.setattr(workloads, name, functools.partial(getattr(workloads, name), **fault))
    monkeypatch.setattr(workloads, "knn", lambda q, c, k, **o: ds.knn(q[::-1], c, k, **o))
    backward = training.indexer_scores_backward
    monkeypatch.setattr(
        training, "indexer_scores_backward", lambda g, *a, **k: backward(-g, *a, **k)
    )
    monkeypatch.setattr(decode_step, "paged_indexer_topk", workloads.paged_indexer_topk)
    status, table, _ = deepselect("bench", "--workload", "all", *SMALL)
    assert status == 1 and table.count("WRONG") == len(bench.WORKLOADS)


X = inputs.normal((4, 600), "float32")


@pytest.mark.parametrize(
    ("saved", "flags", "dtype", "batch"),
    [
        (X, [], "float32", 4),
        (X.astype("bfloat16"), [], "bfloat16", 4),
        (X.astype(">f2"), [], "float16", 4),
        (np.asfortranarray(X), [], "float32", 4),
        (X[0], [], "float32", 1),
        (X.reshape(2, 2, 600), [], "float32", 4),
        (X.astype(np.float64), ["--dtype", "bfloat16"], "bfloat16", 4),
    ],
)
def test_own_scores(deepselect, alone, saved, flags, dtype, batch):
    np.save("scores.npy", saved)
    status, text, _ = deepselect("bench", "--scores", "scores.npy", "--json", *flags)
    (result,) = json.loads(text)["results"]
    assert (status, result["dtype"], result["batch"], result["length"]) == (0, dtype, batch, 600)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required"),
        ("bench --batch 0", "--batch"),
        ("bench --length 1.5M", "1.5M"),
        ("bench --dtype int8", "int8"),
        ("bench --length 100", "only 100"),
        ("bench --scores missing.npy", "missing.npy"),
        ("bench --scores text.npy", "numpy.save"),
        ("bench --scores many.npz", ".npz archive"),
        ("bench --scores corrupt.npy", "numpy.save"),
        ("bench --scores cut.npy", "numpy.save"),
        ("bench --scores empty.npy", "numpy.save"),
        ("bench --scores double.npy", "--dtype"),
        ("bench --scores nan.npy", "NaN in row 1"),
        ("bench --scores nan.npy --batch 2", "--batch"),
        ("bench --scores nan.npy --json nan.npy", "overwrite"),
        ("bench --json nowhere/out.json", "folder"),
        ("bench --plot out.txt", "image format"),
        ("bench --workload decode --dtype float32", "does not take float32"),
        ("bench --workload knn --distribution walk", "--distribution"),
    ],
)
def test_bad_flags_get_one_line(deepselect, tmp_path, arguments, cause):
    (tmp_path / "text.npy").write_text("1,2,3\n4,5,6\n")
    np.savez("many.npz", X)
    np.save("double.npy", X.astype(np.float64))
    whole = (tmp_path / "double.npy").read_bytes()
    for name, data in {
        "corrupt": whole.replace(b"600)", b"600("),
        "cut": whole[:-9],
        "empty": b"",
    }.items():
        (tmp_path / f"{name}.npy").write_bytes(data)
    np.save("nan.npy", np.float32([[1], [np.nan]]))
    status, text, error = deepselect(*arguments.split())
    assert (status, text, error.count("\n")) == (2, "", 1) and cause in error


def test_info_shows_the_plan(deepselect):
    status, text, _ = deepselect("info", "--batch", "4096", "--length", "128K")
    assert status == 0 and "numpy" in text and "long_rows: 4096 blocks" in text
    assert "general_rows" in deepselect("info", "-k", "5000")[1]


@pytest.mark.skipif(not NO_GPU, reason="needs a machine without a GPU")
def test_warmup_needs_a_gpu_or_an_architecture(deepselect):
    status, _, error = deepselect("warmup")
    assert status == 2 and "no GPU" in error and "--arch" in error


@pytest.fixture
def warmed(deepselect, monkeypatch):
    """Gives the kernels that `warmup` would compile."""
    pytest.importorskip("cupy")

    def run(gpu, *flags):
        compiled = set()
        monkeypatch.setattr(compiler, "ship", lambda kernel, *_: compiled.add(kernel))
        status, text, _ = deepselect("warmup", "--arch", gpu, "--out", "kernels", *flags)
        assert status == 0 and f"{len(compiled)} kernels are ready for {gpu} in kernels" in text
        return compiled

    return run


def recording(gpu):
    device, launched = emulator.Device(backends.GPUS[gpu]), set()
    device.limits, device.tensor_map = backends.GPUS[gpu], lambda *_: b""
    device.launch = lambda launch, *_: launched.add(launch.kernel)
    return device, launched


@pytest.mark.parametrize("gpu", ["sm_86", "sm_90"])
def test_warmup_of_only_one_function_has_its_kernels(warmed, gpu):
    x, case = np.ones((3, 9000), "bfloat16"), Case("fp8", 2, 1, 8192, 4, 32)
    paged, (vectors, _) = (*case.paged(64), np.int32([9, 99])), case.contiguous()
    calls = {
        "topk": (x[:, ::2], 4400),
        "merge_topk": (x, x.astype("int32"), 50),
        "sample": (x,),
        "filter_logits": (x,),
        "logprobs": (x, np.arange(3), 5),
        "indexer_scores": vectors,
        "indexer_topk": (*vectors, 8),
        "paged_indexer_scores": paged,
        "paged_indexer_topk": (*paged, 8),
        "knn": (x.T[:70], x.T, 5),
    }
    for name, arguments in calls.items():
        device, launched = recording(gpu)
        with backends.fused("sized"):
            backends.Emulator(device).call(getattr(ds, name), *arguments)
        compiled = warmed(gpu, "--only", name, "--dtype", "bfloat16")
        assert launched and launched <= compiled < warmed(gpu), name


@pytest.mark.parametrize("flags", [("--arch", "sm_75"), ("--arch", "90"), ("--only", "sort")])
def test_warmup_refuses_what_it_does_not_know(deepselect, flags):
    status, _, error = deepselect("warmup", *flags)
    assert status == 2 and flags[1] in error


@pytest.mark.parametrize("gpu", ["sm_86", "sm_90"])
def test_warmup_compiles_what_later_calls_launch(warmed, gpu):
    compiled, (device, launched) = warmed(gpu, "--dtype", "bfloat16"), recording(gpu)
    assert {kernel.constants().get("dtype") for kernel in compiled} == {"bfloat16", "float32", None}

    backend = backends.Emulator(device)
    for rows, n, k in itertools.product((1, 40, 300), (100, 20_000, 1 << 20), (8, 2048, 5000)):
        x = np.broadcast_to(np.ones(n, "bfloat16"), (rows, n))
        backend.call(ds.topk, x, k, nan_rank="last", end=np.full(rows, n))
        backend.call(ds.topk, x, k, sorted=True)
        backend.call(ds.sample, x, top_k=k, seed=0)
    assert len(launched) > 10 and launched <= compiled
