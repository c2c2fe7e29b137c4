"""The call path: programs serve new sizes and scalars, and never a call that differs otherwise."""

import gc
import itertools
import pickle
import subprocess
import sys
import weakref
from unittest import mock

import backends
import emulator
import inputs
import numpy as np
import pytest
from conftest import NEEDS_COMPILER

import deepselect_cupy as ds
from deepselect_cupy._runtime import params, sources
from deepselect_cupy._runtime.programs import programs


@pytest.fixture
def planner():
    """The GPU's path with no programs yet, whose launches are noted and not run."""
    device = emulator.Device(backends.H100)
    device.launch = mock.Mock()
    with mock.patch.dict(programs, clear=True):
        yield backends.Emulator(device)


def ones(*shape, dtype="float32"):
    return np.broadcast_to(np.ones(shape[-1], dtype), shape)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (ds.topk, (ones(2 + n % 50, n), 1 + n % 500), {"idx_oob_fill_value": -n}),
        lambda n: (
            ds.sample,
            (ones(3, n),),
            {"top_k": 2 + n % 99, "temperature": n / 1e4, "seed": n},
        ),
        lambda n: (ds.knn, (ones(13 + n % 7, 8), ones(n, 8), 10), {"metric": "l2"}),
        lambda n: (
            ds.indexer_topk,
            (
                ones(2 + n % 9, 4, 16, dtype="uint8"),
                ones(n, 16, dtype="uint8"),
                ones(2 + n % 9, 4),
                64,
            ),
            {},
        ),
    ],
    ids=["topk", "sample", "knn", "indexer_topk"],
)
def test_new_sizes_and_scalars_need_no_new_program(planner, make):
    for n in range(5000, 100_000, 997):
        function, arguments, options = make(n)
        planner.call(function, *arguments, **options)
    assert sum(map(len, programs.values())) <= 2
    assert len({params for (_, params, _), _ in planner.device.launch.call_args_list}) >= 96


def test_equal_scalars_of_other_kinds_do_not_share_a_program(native):
    x = inputs.normal((1, 3), "float32")
    for fill in (0.0, -0.0, 0, np.float32(-0.0), np.dtype("bfloat16").type(-0.0), 1.5, 0.0):
        got = native.topk(x, 4, value_oob_fill_value=fill).values[0, 3]
        assert got == fill and np.signbit(got) == np.signbit(np.float32(fill))
    native.topk(x, 1)
    for k in (True, 1.0):
        with pytest.raises(TypeError, match="topk is a"):
            native.topk(x, k)
    with pytest.raises(ValueError, match="topk is -1"):
        native.topk(x, -1)


def test_aliasing_is_checked_anew_in_each_call():
    x, apart = np.zeros((2, 8), np.float32), np.zeros((2, 8), np.float32)
    ds.topk(x, 8, output_val=apart)
    with pytest.raises(ValueError, match="output_val overlaps input"):
        ds.topk(x, 8, output_val=x)


def test_the_plan_is_printed_on_request(planner, monkeypatch, capsys):
    monkeypatch.setenv("DEEPSELECT_PRINT_PLAN", "1")
    planner.call(ds.topk, ones(300, 100_000), 8)
    (line,) = capsys.readouterr().err.splitlines()
    assert "select_rows.cu: 300 blocks" in line and "method=long_rows" in line


@NEEDS_COMPILER
@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("topk/list_rows.cu", "ListParams"),
        ("topk/general_sort.cu", "GeneralParams"),
        ("sample/draw.cu", "DrawParams"),
        ("score/simt_indexer.cu", "ScoreParams"),
        ("search/rescore.cu", "SearchParams"),
    ],
)
def test_params_lie_where_the_compiler_puts_them(source, name):
    declared = params.of(source)
    checks = [f"sizeof({name}) == {declared.size}"]
    checks += (f"__builtin_offsetof({name}, {f}) == {at}" for f, (at, _) in declared.fields.items())
    text = f'#include "{source}"\n' + "".join(f"static_assert({check});\n" for check in checks)
    kernel = next(kernel for kernel in emulator.KERNELS if kernel.source == source)
    flags = "-std=c++17", "-fsyntax-only", "-w", f"-I{emulator.HERE}", f"-I{sources.FOLDER}"
    command = emulator.COMPILER, *flags, *sources.defines(kernel), "-xc++", "-"
    subprocess.run(command, input=text, text=True, check=True)


def test_a_misspelt_option_fails_mypy(tmp_path):
    pytest.importorskip("mypy")
    calls = "knn(x, x, 1", "merge_topk(x, x, 1", "indexer_topk(x, x, x, 1", "topk(x, 1"
    lines = [
        f"ds.{c}, {o}=False)"
        for c, o in itertools.product(calls, ("return_value", "return_values"))
    ]
    (user := tmp_path / "user.py").write_text(
        "\n".join(["import deepselect_cupy as ds; x = 0", *lines])
    )
    command = sys.executable, "-m", "mypy", user
    done = subprocess.run(command, cwd=emulator.HERE.parents[1], capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    assert len(errors) == len(calls) and all('"return_values"' in line for line in errors)


def test_a_first_call_keeps_no_array_alive():
    x = np.zeros((2, 50), np.float32)
    alive = weakref.ref(x)
    gc.disable()
    try:
        with mock.patch.dict(programs, clear=True):
            ds.topk(x, 3)
        del x
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("_topk.api", "topk get_stride_requirement"),
        ("_topk.merge", "merge_topk"),
        ("_sample.api", "sample filter_logits logprobs"),
        ("_score.indexer", "indexer_scores indexer_topk paged_indexer_scores paged_indexer_topk"),
        ("_search.api", "knn"),
        ("_runtime.warmup", "warmup"),
    ],
)
def test_functions_pickle_by_their_public_names_and_older_pickles_open(module, names):
    for name in names.split():
        assert pickle.dumps(getattr(ds, name), 0).startswith(f"cdeepselect_cupy\n{name}\n".encode())
        assert pickle.loads(f"cdeepselect_cupy.{module}\n{name}\n.".encode()) is getattr(ds, name)
