"""Real model outputs, against Hugging Face's logits processors and Faiss's exact index.

The default command leaves these out, since they download two models. With the `models` extra:

    ./run test tests/models
"""

import importlib
import inspect

import numpy as np
import pytest

import deepselect_cupy as ds

MODULES = "argparse asyncio collections decimal email.message http.client logging os pathlib random"
MODULES += " re socket statistics subprocess threading turtle unittest numpy numpy.ma"


@pytest.fixture(scope="module")
def sentences():
    """Lines of docstrings, ordered by topic. None repeats."""
    members = (m for name in MODULES.split() for m in vars(importlib.import_module(name)).values())
    lines = (line.strip() for m in members for line in (inspect.getdoc(m) or "").splitlines())
    return list({line.lower(): line for line in lines if len(line.split()) > 5}.values())[:16_000]


@pytest.fixture(scope="module")
def logits(sentences):
    transformers = importlib.import_module("transformers")
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        " ".join(sentences[:9]), return_tensors="pt"
    )
    return (
        transformers.AutoModelForCausalLM.from_pretrained(name)(**tokens).logits[0, 1:25].detach()
    )


@pytest.fixture(scope="module")
def embeddings(sentences):
    model = importlib.import_module("sentence_transformers").SentenceTransformer
    return model("sentence-transformers/all-MiniLM-L6-v2").encode(sentences).astype(np.float16)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "temperature"),
    [(50, 0.95, 0, 0.8), (None, 0.6, 0, 1.0), (1000, 0.9, 0.05, 1.3), (5, 1, 0, 0.5)],
)
@pytest.mark.parametrize("filter_order", ["top_k_first", "min_p_first"])
def test_the_same_tokens_survive(native, logits, top_k, top_p, min_p, temperature, filter_order):
    transformers = importlib.import_module("transformers")
    last = [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    processors = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or logits.shape[1]),
        *(last if filter_order == "top_k_first" else reversed(last)),
    ]
    theirs = transformers.LogitsProcessorList(processors)(None, logits.double()).softmax(1).numpy()
    rule = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "temperature": temperature}
    rule["filter_order"] = filter_order
    assert ((native.call(ds.filter_logits, logits.numpy(), **rule) > -np.inf) == (theirs > 0)).all()
    probs = native.call(ds.filter_logits, logits.numpy(), probs=True, **rule)
    np.testing.assert_allclose(probs, theirs, rtol=1e-5)
    for row, p in zip(logits.numpy(), theirs, strict=True):
        order = np.argsort(-p, kind="stable")[: np.count_nonzero(p)]
        # The middle of each survivor's share draws it, and the largest number draws the last.
        uniform = np.append(p[order].cumsum() - p[order] / 2, 1 - 2**-24)
        rows = np.broadcast_to(row, (len(uniform), len(row)))
        assert native.call(ds.sample, rows, uniform=uniform, **rule).tolist() == [*order, order[-1]]


@pytest.mark.parametrize("metric", ["ip", "cosine", "l2"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_same_neighbours(native, embeddings, metric, dtype):
    faiss = importlib.import_module("faiss")
    vectors, k = embeddings.astype(np.float32), 10
    if metric == "cosine":
        faiss.normalize_L2(vectors)
    index = (faiss.IndexFlatL2 if metric == "l2" else faiss.IndexFlatIP)(vectors.shape[1])
    index.add(vectors)
    distances, neighbours = index.search(vectors[::16], k + 1)
    corpus = embeddings.astype(dtype)
    values, indices = native.call(ds.knn, corpus[::16], corpus, k, metric=metric)
    np.testing.assert_allclose(values, distances[:, :k], atol=5e-6, rtol=0)
    # Faiss orders equal and nearly equal scores its own way.
    gaps = abs(np.diff(distances, prepend=np.inf)) > 1e-5
    clear = gaps[:, :-1] & gaps[:, 1:]
    assert clear.mean() > 0.9 and (indices == neighbours[:, :k])[clear].all()
    found, asked = vectors[indices].astype(np.float64), vectors[::16, None]
    own = ((found - asked) ** 2 if metric == "l2" else found * asked).sum(2)
    np.testing.assert_allclose(own, distances[:, :k], atol=5e-6, rtol=0)
    assert np.diff(np.sort(indices)).all()
