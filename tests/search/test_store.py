"""An Index that changes: against `knn` on the vectors that are left, in each array library."""

import copy
import pickle
import re
import zipfile
from pathlib import Path

import backends
import emulator
import numpy as np
import pytest
from conftest import NEEDS_COMPILER
from reference import assert_same
from scoring import integers

import deepselect_cupy as ds
from deepselect_cupy._runtime.libraries import library_of
from deepselect_cupy._search import store

VERSION_1 = Path(__file__).with_name("version_1.index")


def _like(name):
    library, _, device = name.partition("-")
    module = pytest.importorskip(library)
    if library == "jax":
        return module.device_put(np.zeros(1), module.devices(device)[0])
    return module.zeros(1, **({"device": device} if device else {}))


@pytest.fixture(
    params=["numpy", "torch-cpu", "jax-cpu"]
    + [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch-cuda", "jax-gpu")]
)
def put(request):
    """Copies a NumPy array into each library."""
    like = _like(request.param)
    return lambda array: library_of("", like).placed(array, like)


def _get(array):
    return library_of("", array).download(array).copy()


def _assert_holds(put, index, vectors, ids, metric, queries, **options):
    got = index.search(put(queries), 7, idx_oob_fill_value=-1, **options)
    wanted = ds.knn(put(queries), put(vectors), 7, metric=metric, idx_oob_fill_value=-1, **options)
    assert len(index) == len(ids) and _get(index.ids).tolist() == ids.tolist()
    assert _get(got.indices).tolist() == np.append(ids, -1)[_get(wanted.indices)].tolist()
    assert _get(got.values).tobytes() == _get(wanted.values).tobytes()


def _random_history(put, dtype, metric, count, first_id):
    """Small adds stay within the buffers. The large ones outgrow them, and the frame."""
    random, vectors = np.random.default_rng(0), integers(count, 40, dtype, 0)
    corpus, ids, added = put(vectors), np.arange(count), count
    index, first = ds.Index(corpus, metric=metric), vectors
    for step, change in enumerate([3, 5, -count // 3, 2, count, 1, -2 * count, 4, -3, count]):
        if change < 0:
            gone = random.permutation(ids)[:-change]
            assert index.remove(put(np.append(gone, [2**31 - 1, -1, gone[0]]))) == len(gone)
            vectors, ids = vectors[~np.isin(ids, gone)], ids[~np.isin(ids, gone)]
        else:
            more, own = integers(change, 40, dtype, step + 1), added + np.arange(change)
            more = more + 10**step if dtype == "float32" and step % 2 else more
            given = first_id + own[::-1] if step > 3 else None
            index.add(put(more), ids=given)
            vectors, added = np.vstack([vectors, more]), added + change
            ids = np.append(ids, own if given is None else given)
        queries = np.vstack([first[:2], vectors[-2:]])
        _assert_holds(put, index, vectors, ids, metric, queries)
    _assert_holds(put, index, vectors, ids, metric, queries, mask=put(ids % 3 == 0))
    assert _get(corpus).tobytes() == first.tobytes()


@pytest.mark.parametrize(
    ("dtype", "metric"),
    [("float32", "l2"), ("float16", "ip"), ("bfloat16", "cosine"), ("int8", "l2"), ("uint8", "ip")],
)
def test_any_history(put, dtype, metric, monkeypatch):
    monkeypatch.setattr(store, "_MOVED_BYTES", 4000)
    wide = library_of("", put(np.zeros(1))).has_int64()
    with backends.fused("sized"):
        _random_history(put, dtype, metric, 900, 2**40 if wide else 10**6)


@NEEDS_COMPILER
@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_any_history_on_the_kernels(metric):
    put = lambda array: library_of("", array).placed(array, array)  # noqa: E731
    with backends.fused("sized"):
        backend = backends.Emulator(emulator.Device(backends.H100._replace(multiprocessors=2)))
        backend.call(_random_history, put, "float32", metric, 300, 2**40)


def test_ids_through_the_general_path(native):
    corpus, ids = integers(5000, 8, "float32", 1), 2**62 - np.arange(5000)
    got = native.call(lambda c: ds.Index(c, ids=ids).search(c[:2], 4500), corpus)
    assert (got.indices == ids[ds.knn(corpus[:2], corpus, 4500).indices]).all()


def test_ids_that_do_not_fit_and_rows_beside_ids():
    index, rows = ds.Index(np.eye(3), ids=[9, 2**40, 4]), np.empty(4, np.int32)
    options = {"indices_type": "int32", "idx_oob_fill_value": -1, "output_raw_idx": rows}
    assert index.search(np.arange(3.0), 4, **options).indices.tolist() == [4, -1, 9, -1]
    assert rows.tolist() == [2, 1, 0, -1]
    with pytest.raises(ValueError, match="output_idx_offset was given, but this Index returns ids"):
        index.search(np.eye(3), 1, output_idx_offset=np.arange(3))


def test_adding_one_at_a_time_copies_each_vector_a_few_times(monkeypatch):
    copied, index, real = [], ds.Index(np.empty((0, 4), np.float32)), store.eager

    def counting(operation, arrays, *rest):
        copied.append(len(arrays.get("target", ())))
        return real(operation, arrays, *rest)

    monkeypatch.setattr(store, "eager", counting)
    for vector in np.ones((1500, 1, 4), np.float32):
        index.add(vector)
    assert 1500 < sum(copied) < 6 * 1500 and index.nbytes < 1500 * (16 / 4 + 8 * 1.3)


def test_an_index_that_has_shrunk_gives_its_memory_back():
    index = ds.Index(np.ones((4000, 16), np.float32))
    index.remove(np.arange(3900))
    index.add(np.ones((1, 16), np.float32))
    assert index.nbytes < 101 * 64


def test_float64_is_rounded_to_float32(put):
    x = np.random.default_rng(0).standard_normal((50, 8))
    wanted = _get(ds.knn(put(np.float32(x[:3])), put(np.float32(x)), 5).values)
    index = ds.Index(put(x[:20]))
    index.add(put(x[20:]))
    for got in (index.search(put(x[:3]), 5), ds.knn(put(x[:3]), put(x), 5)):
        assert _get(got.values).tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    ("vectors", "ids", "error", "message"),
    [
        (np.ones((2, 4)), [7, 1], ValueError, "would get the id 1, which the index has"),
        (np.ones((2, 4)), [8, 8], ValueError, "ids holds 8 twice"),
        (np.ones((2, 4)), [8, -3], ValueError, "ids holds -3; an id must be from 0"),
        (np.ones((2, 4)), [8], ValueError, "ids has 1 entries; it must have 2"),
        (np.ones((2, 4)), [[8, 9]], ValueError, "ids has shape (1, 2)"),
        (np.ones((2, 4)), [8.0, 9.0], TypeError, "ids has dtype float64"),
        (np.ones((1, 4)), [2**64], TypeError, "integers below 2**63"),
        (np.ones((2, 4)), None, ValueError, "would get the id 5, which the index has; pass ids"),
        (np.ones((1, 4)), np.uint64([2**63]), ValueError, f"ids holds {2**63}; an id must be"),
        (np.ones((2, 5)), [8, 9], ValueError, "vectors has shape (2, 5); it must be [n, 4]"),
        (np.ones((2, 4), "f2"), [8, 9], TypeError, "vectors has dtype float16; it must be float32"),
        ([[1.0] * 4], [8], TypeError, "vectors is a list"),
    ],
)
def test_a_refused_add_changes_nothing(vectors, ids, error, message):
    index = ds.Index(np.eye(4), ids=[0, 1, 5, 3])
    with pytest.raises(error, match=re.escape(message)):
        index.add(vectors, ids=ids)
    assert index.search(np.arange(4.0), 4).indices.tolist() == [3, 5, 1, 0] and len(index) == 4


def test_uint64_ids():
    index = ds.Index(np.eye(2), ids=np.uint64([2**63 - 1, 0]))
    assert index.remove(np.uint64([2**64 - 1, 2**63])) == 0
    assert index.ids.tolist() == [2**63 - 1, 0]
    index.add(np.ones((1, 2)), ids=np.uint64([2**63 - 2]))  # float64 could not tell these apart
    assert index.remove(np.uint64([2**63 - 1])) == 1
    assert index.ids.tolist() == [0, 2**63 - 2] and index.ids.dtype == np.int64


def test_a_corpus_that_torch_has_written_is_refused(tmp_path):
    torch = pytest.importorskip("torch")
    corpus = torch.eye(4)
    index, changed = ds.Index(corpus), ds.Index(corpus)
    with torch.inference_mode():
        changed.add(corpus)
    corpus[1] = 9
    uses = lambda: index.search(corpus, 1), lambda: index.add(corpus), lambda: pickle.dumps(index)
    for use in (*uses, lambda: index.save(tmp_path / "index")):
        with pytest.raises(RuntimeError, match="has been written since the Index was built"):
            use()
    assert changed.remove([1]) == 1 and changed.search(torch.eye(4)[1], 1).indices.tolist() == [5]


def _changed(put, dtype="float32"):
    vectors = integers(40, 8, dtype, 1)
    index = ds.Index(put(vectors[:30]), metric="l2")
    index.add(put(vectors[30:]))
    index.remove([0, 39])
    return index, vectors


@pytest.mark.parametrize("how", ["file", "pickle", "copy"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_copy_keeps_the_ids_and_goes_its_own_way(put, how, dtype, tmp_path):
    index, vectors = _changed(put, dtype)
    index.save(tmp_path / "index")
    twin = {
        "file": lambda: ds.Index.load(tmp_path / "index", like=put(vectors)),
        "pickle": lambda: pickle.loads(pickle.dumps(index)),
        "copy": lambda: copy.copy(index),
    }[how]()
    index.remove([1])
    twin.add(put(vectors[:1]))
    ids = np.r_[1:39, 40]
    _assert_holds(put, twin, vectors[ids % 40], ids, "l2", vectors[:3])
    assert type(twin.ids) is type(put(ids)) and [p.name for p in tmp_path.iterdir()] == ["index"]


def test_a_file_of_version_1_opens():
    index = ds.Index.load(VERSION_1)
    index.add(np.array([[0, 0.25]], "bfloat16"))
    values, ids = index.search(np.zeros(2), 3)
    assert values.tolist() == [0.0625, 1, 25] and ids.tolist() == [3, 2**40, 7]


def test_no_damage_goes_unnoticed(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "damaged.index"
    flipped = (whole[:i] + bytes([whole[i] ^ 0x11]) + whole[i + 1 :] for i in range(len(whole)))
    for damaged in (*flipped, *(whole[:i] for i in range(0, len(whole), 37))):
        path.write_bytes(damaged)
        try:
            index = ds.Index.load(path)
        except ValueError as error:
            assert "damaged.index cannot be loaded as an Index" in str(error)
        else:  # the byte was one that nothing reads, such as a date
            assert len(damaged) == len(whole)
            assert_same(index.search(np.zeros(2), 2), (np.float32([1, 25]), np.int64([2**40, 7])))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "it has version 2"),
        ({"metric": "dot"}, "for 'dot'"),
        ({"ids": [7, 7]}, "ids holds 7 twice"),
        ({"ids": [0.5, 1]}, "ids has dtype float64"),
        ({"ids": [None, 1]}, "allow_pickle"),
    ],
)
def test_a_file_that_is_whole_but_wrong(tmp_path, change, message):
    np.savez(tmp_path / "other.npz", **dict(np.load(VERSION_1)) | change)
    with pytest.raises(ValueError, match=f"other.npz cannot be loaded.*{message}"):
        ds.Index.load(tmp_path / "other.npz")


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "index").write_bytes(b"old")

    def full(*_):
        raise OSError("no space left")

    monkeypatch.setattr(zipfile._ZipWriteFile, "write", full)
    with pytest.raises(OSError, match="no space left"):
        ds.Index(np.eye(2)).save(path)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]


def test_a_save_keeps_the_old_files_permissions(tmp_path):
    for mode in (0o600, 0o664):
        (path := tmp_path / "index").touch()
        path.chmod(mode)
        ds.Index(np.eye(2)).save(path)
        assert path.stat().st_mode & 0o777 == mode and len(ds.Index.load(path)) == 2


def test_compiled_searches_follow_the_changes():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    search = lambda index, queries: index.search(queries, 1).indices  # noqa: E731
    for make, compiled in (
        (torch.tensor, torch.compile(search, fullgraph=True, backend="aot_eager")),
        (jax.numpy.array, jax.jit(search)),
    ):
        index, vectors = _changed(make)
        assert compiled(index, make(vectors[5:7])).tolist() == [[5], [6]]
        index.remove([5])
        index.add(make(vectors[5:6]), ids=[99])
        assert compiled(index, make(vectors[5:7])).tolist() == [[99], [6]]


@pytest.mark.gpu
def test_a_graph_from_before_a_change_reads_no_freed_memory():
    torch = pytest.importorskip("torch")
    vectors = torch.tensor(integers(50_000, 64, "float32", 1), device="cuda")
    index, queries, graph = ds.Index(vectors.clone()), vectors[:8], torch.cuda.CUDAGraph()
    index.remove([0])
    wanted = index.search(queries, 5).indices
    with torch.cuda.graph(graph):
        found = index.search(queries, 5).indices
    index.add(vectors * 2)
    litter = [torch.full((n << 20,), 0x7F, dtype=torch.uint8, device="cuda") for n in range(1, 24)]
    graph.replay()
    assert torch.equal(found, wanted) and litter
