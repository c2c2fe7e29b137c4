"""What `Index` adds to `knn`. That both find the same is in test_filter.py."""

import pickle

import numpy as np
import pytest
from reference import assert_same
from scoring import integers

import deepselect_cupy as ds


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("dimension", [2, 100, 768])
def test_what_it_holds(backend, dtype, dimension):
    corpus = integers(200, dimension, dtype, 1)
    held = backend.call(lambda corpus: ds.Index(corpus).nbytes, corpus)
    assert held <= 0.6 * corpus.nbytes + 16 * len(corpus)
    prepares = backend.name != "host" and dtype == "float32" and dimension > 2
    assert held >= corpus.nbytes / 2 if prepares else held == 0


@pytest.mark.parametrize("shared", [False, True])
def test_masks_and_bad_vectors(filtering, shared):
    count, keys = (70, 20_003) if filtering.name == "gpu" else (3, 1203)
    queries, corpus = integers(count, 40, "float32", 1), integers(keys, 40, "float32", 2)
    corpus[::7, 3], corpus[5, 0], queries[1, 9] = np.nan, np.inf, np.nan
    mask = np.random.default_rng(0).random(keys if shared else (count, keys)) < 0.5
    for metric in ("ip", "l2"):
        wanted = ds.knn(queries, corpus, 9, metric=metric, mask=mask, nan_rank="skip")
        assert_same(filtering.search(corpus, metric, queries, 9, mask=mask), wanted)


def test_a_pickle_holds_only_the_corpus_and_the_metric(native):
    corpus = integers(300, 64, "float32", 1)

    def search(corpus):
        pickled = pickle.dumps(ds.Index(corpus, metric="l2"))
        assert len(pickled) < corpus.nbytes + 500 and b"_search" not in pickled
        return pickle.loads(pickled).search(corpus[:3], 5)

    assert_same(native.call(search, corpus), ds.knn(corpus[:3], corpus, 5, metric="l2"))


def test_bad_arguments():
    corpus = np.zeros((4, 8), np.float32)
    with pytest.raises(ValueError, match="metric is 'dot'"):
        ds.Index(corpus, metric="dot")
    with pytest.raises(TypeError, match="corpus has dtype int64"):
        ds.Index(corpus.astype("i8"))
    with pytest.raises(ValueError, match=r"corpus has shape \(8,\)"):
        ds.Index(corpus[0])
    with pytest.raises(ValueError, match="nan_rank is 'last'"):
        ds.Index(corpus).search(corpus, 1, nan_rank="last")
