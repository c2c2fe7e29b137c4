"""The table in docs/knn.md, row by row, against Faiss's own index."""

import faiss
import numpy as np
import pytest

import deepselect_cupy as ds


@pytest.mark.parametrize("metric", ["l2", "ip", "cosine"])
def test_an_index_follows_faiss_through_its_changes(metric, tmp_path):
    random = np.random.default_rng(0)
    vectors, queries = random.standard_normal((900, 24)), random.standard_normal((5, 24))
    ids = random.permutation(900) + 2**40

    def for_faiss(x):
        x = np.float32(x)
        if metric == "cosine":
            faiss.normalize_L2(x)
        return x

    def assert_alike(allowed=None):
        selector = None if allowed is None else faiss.IDSelectorBatch(allowed)
        wanted = theirs.search(for_faiss(queries), 12, params=faiss.SearchParameters(sel=selector))
        mask = None if allowed is None else np.isin(ours.ids, allowed)
        got = ours.search(queries, 12, mask=mask, idx_oob_fill_value=-1)
        assert len(ours) == theirs.ntotal and (got.indices == wanted[1]).all()
        assert (ours.ids == faiss.vector_to_array(theirs.id_map)).all()
        found = got.indices >= 0
        np.testing.assert_allclose(got.values[found], wanted[0][found], 1e-5, 1e-5)

    theirs = faiss.IndexIDMap((faiss.IndexFlatL2 if metric == "l2" else faiss.IndexFlatIP)(24))
    ours = ds.Index(np.empty((0, 24), np.float32), metric=metric)
    for rows in (slice(8), slice(8, 500), slice(500, 900)):
        theirs.add_with_ids(for_faiss(vectors[rows]), ids[rows])
        ours.add(vectors[rows], ids=ids[rows])
        assert_alike()
        assert ours.remove(ids[::3]) == theirs.remove_ids(ids[::3].copy()) > 0
        assert_alike()
    assert_alike(ids[:9])
    faiss.write_index(theirs, str(tmp_path / "theirs"))
    ours.save(tmp_path / "ours")
    theirs, ours = faiss.read_index(str(tmp_path / "theirs")), ds.Index.load(tmp_path / "ours")
    assert_alike()


def test_knn():
    vectors = np.random.default_rng(0).standard_normal((300, 24), np.float32)
    wanted = faiss.knn(vectors[:5], vectors, 9)[1]
    assert (ds.knn(vectors[:5], vectors, 9, metric="l2").indices == wanted).all()
