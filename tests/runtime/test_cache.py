"""No state of a kernel cache can crash a process, or change a result."""

import os
import shutil
import subprocess
import sys
import threading
from unittest import mock

import backends
import pytest

import deepselect_cupy as ds
from deepselect_cupy._cli.main import main
from deepselect_cupy._runtime import compiler, driver, sources

cupy = pytest.importorskip("cupy")
KERNEL = sources.copy_kernel(element_bytes=4)


def python(program, cwd=None, **environment):
    own = {name: x for name, x in os.environ.items() if not name.startswith("CUPY_CACHE")}
    command = [sys.executable, "-c", program]
    options = {"env": own | environment, "cwd": cwd, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run(command, check=True, **options).stdout


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """Gives the cubin that a kernel is loaded from, on a GPU where CuPy cannot read its cache."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("DEEPSELECT_KERNELS", str(tmp_path / "shipped"))
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    refuses = mock.Mock(**{"get_function.side_effect": PermissionError})
    monkeypatch.setitem(compiler._modules, KERNEL, refuses)
    monkeypatch.setattr(cupy.cuda, "Module", module := mock.Mock())

    def load(capability=90):
        compiler.function(KERNEL, capability)
        return module().load.call_args[0][0]

    return load


def test_a_shipped_kernel_is_not_compiled_and_anyone_may_read_it(loaded, tmp_path):
    before = os.umask(0o022)
    compiler.ship(KERNEL, 90, tmp_path / "shipped")
    os.umask(before)
    (file,), wanted = (tmp_path / "shipped").iterdir(), compiler.compiled(KERNEL, 90)[0]
    assert file.stat().st_mode & 0o444 == 0o444
    with mock.patch.object(compiler, "compiled", side_effect=AssertionError):
        assert loaded() == wanted
    assert not (tmp_path / "cache").exists()
    assert loaded(80) == compiler.compiled(KERNEL, 80)[0] != wanted


@pytest.mark.parametrize("folder", ["shipped", "cache"])
@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another's", "a folder"])
def test_a_damaged_kernel_is_compiled_again(loaded, tmp_path, folder, damage):
    compiler.ship(KERNEL, 90, tmp_path / folder)
    compiler.ship(sources.copy_kernel(element_bytes=8), 90, tmp_path / "other")
    (file,), (other,) = (tmp_path / folder).iterdir(), (tmp_path / "other").iterdir()
    data = file.read_bytes()
    file.unlink()
    if damage == "a folder":
        file.mkdir()
    else:
        flipped = data[:900] + bytes([data[900] ^ 1]) + data[901:]
        kinds = {"empty": b"", "cut": data[:900], "flipped": flipped}
        file.write_bytes(kinds.get(damage, other.read_bytes()))
    assert loaded() == compiler.compiled(KERNEL, 90)[0]
    assert not list(tmp_path.rglob("*.part"))


def test_a_cache_that_cannot_be_written_is_done_without(loaded, tmp_path):
    (tmp_path / "cache").write_text("a file, in the folder's place")
    assert loaded() == compiler.compiled(KERNEL, 90)[0]


def test_an_architecture_that_nvrtc_does_not_know(loaded):
    with pytest.raises(ValueError, match=r"NVRTC \d+\.\d+ cannot compile for sm_99; install a"):
        loaded(99)


def test_editing_an_included_header_changes_the_kernels_name():
    def name():
        sources.whole.cache_clear()
        return compiler._file_name(KERNEL, 90)

    before = name()
    for header, changes in (("common/types.cuh", True), ("score/scoring.cuh", False)):
        with mock.patch.dict(sources.TEXTS, {header: sources.TEXTS[header] + "\n"}):
            assert (name() != before) == changes
    assert name() == before


def test_moving_the_package_changes_nothing_that_a_cache_sees(tmp_path):
    shutil.copytree(ds.__path__[0], tmp_path / "deepselect_cupy")
    shutil.copytree(sources.FOLDER, tmp_path / "cuda_src")
    program = """
from deepselect_cupy._runtime import compiler, sources
print(sources.FOLDER.parent, compiler._file_name(sources.copy_kernel(element_bytes=4), 90))
"""
    assert python(program, tmp_path).split() == [str(tmp_path), compiler._file_name(KERNEL, 90)]


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_without_a_home(library):
    program = f"""
import deepselect_cupy as ds, {library}
print(ds.topk({library}.arange(9, dtype="float32"), 1).indices, ds._runtime.cuda.cupy.__name__)
"""
    assert python(program, HOME=f"{os.devnull}/home").split() == ["[8]", "cupy"]


@pytest.mark.gpu
def test_a_shipped_folder_serves_a_call(tmp_path):
    shipped, cache = tmp_path / "shipped", tmp_path / "cache"
    assert main(["warmup", "--only", "sample", "--dtype", "float16", "--out", str(shipped)]) == 0
    program = """
import deepselect_cupy as ds, cupy, numpy
print(ds.sample(cupy.asarray(numpy.arange(99, dtype="float16")), top_k=1))
"""
    assert python(program, DEEPSELECT_KERNELS=str(shipped), CUPY_CACHE_DIR=str(cache)) == "98\n"
    assert not list(cache.iterdir())


@pytest.mark.parametrize("is_slow", [False, True])
def test_kernels_compile_side_by_side_and_a_long_wait_is_told(capsys, monkeypatch, is_slow):
    gpu, both, told = driver.Gpu("H100", backends.H100, 0), threading.Barrier(2), threading.Event()

    def function(_):
        both.wait(60)
        assert not is_slow or told.wait(60)

    def tell(*words, **options):
        print(*words, **options)
        told.set()

    monkeypatch.setattr(gpu, "function", function)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(driver, "print", tell, raising=False)
    monkeypatch.setattr(driver, "_QUIET_SECONDS", 0 if is_slow else 60)
    gpu.compile([KERNEL, sources.copy_kernel(element_bytes=8)])
    assert not both.broken and ("compiling 2 of this call's" in capsys.readouterr().err) == is_slow


@pytest.mark.gpu
def test_the_driver_names_the_largest_cluster():
    gpu = driver.current_gpu()
    wanted = [16] if "H100 80GB" in gpu.name or "H200" in gpu.name else [1, 2, 4, 8, 16]
    assert gpu.limits.max_cluster in wanted
