"""Every model's heads and number format, on each of the indexer's kernels."""

import re

import backends
import numpy as np
import pytest
import reference
from indexers import E2M1, FORMATS, Case, within
from producers import on_both, to_torch
from reference import assert_same
from scoring import FLOAT8

import deepselect_cupy as ds

# Each head class and key class of the tensor cores, on its edge and off it, and sizes beyond them.
SHAPES = [
    *(("fp8", heads, 128) for heads in (1, 4, 7, 16, 24, 32, 48, 64, 65, 128)),
    *(("fp8", 16, dimension) for dimension in (16, 64, 80, 131, 144, 256)),
    *(
        ("bfloat16", *shape)
        for shape in ((4, 128), (48, 64), (64, 128), (128, 96), (5, 256), (3, 9))
    ),
    *(("float16", *shape) for shape in ((1, 64), (32, 128), (128, 256))),
    *(("mxfp8", *shape) for shape in ((64, 128), (3, 32), (16, 224))),
    *(("mxfp4", *shape) for shape in ((32, 128), (64, 64), (9, 160), (2, 288))),
    ("unscaled", 130, 32),
    ("bfloat16", 2, 264),
]


def sizes(backend):
    """Queries and keys."""
    return {"gpu": (37, 3001), "host": (3, 2100), "emulator": (2, 150)}[backend.name]


@pytest.mark.parametrize(("format", "heads", "dimension"), SHAPES)
def test_small_dyadic_numbers_score_exactly(scorer, format, heads, dimension):
    """Unlike a tolerance, this shows one head, dimension or scale gone astray."""
    queries, keys = sizes(scorer)
    case = Case(format, 2, queries, keys, heads, dimension)
    arguments, options = case.contiguous()
    begin, end = np.random.default_rng(0).integers([[[-9]], [[0]]], keys + 9, (2, 2, queries))
    begin[:, 0], end[:, 0] = (0, 70), keys
    got = scorer.call(ds.indexer_scores, *arguments, begin=begin, end=end, **options)
    assert got.shape == (2, queries, keys)
    case.assert_scores(got, within(keys, begin, end))


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["sized", "starved"])
@pytest.mark.parametrize(("format", "heads", "dimension"), [s for s in SHAPES if "mx" not in s[0]])
def test_every_shape_selects_while_it_scores(format, heads, dimension, how):
    gpu, keys = backends.Gpu(), 6000
    arguments, options = Case(format, 1, 70, keys, heads, dimension, exact=False).contiguous()
    begin, end = np.random.default_rng(0).integers(
        [[[0]], [[2000]]], [[[900]], [[keys]]], (2, 1, 70)
    )
    end[0, ::9] //= 8
    options |= {"begin": begin, "end": end}
    scores = gpu.call(ds.indexer_scores, *arguments, **options)
    with backends.fused(how):
        got = gpu.call(ds.indexer_topk, *arguments, 20, largest=heads % 2 == 0, **options)
    assert_same(got, reference.topk(scores, 20, begin=begin, end=end, largest=heads % 2 == 0))


@pytest.mark.parametrize("format", FORMATS)
def test_scores_are_near_float64_and_their_top_is_exact(scorer, format):
    queries, keys = sizes(scorer)
    case = Case(format, 2, queries, keys, 12, 128, exact=False)
    arguments, options = case.contiguous()
    scores = scorer.call(ds.indexer_scores, *arguments, **options)
    case.assert_scores(scores)
    row = 4 * (keys + 31)
    for room in (None, row, (queries + 1) * row):
        got = scorer.call(ds.indexer_topk, *arguments, 40, workspace_bytes=room, **options)
        assert_same(got, reference.topk(scores, 40))


def test_a_batch_numbers_its_rows_across_parts(scorer):
    (q, k, _), _ = Case("bfloat16", 3, 2, 100, 4, 64).contiguous()
    table = {"page_table": np.arange(12, dtype=np.int32).reshape(6, 2), "page_size": 64}
    wanted = reference.topk(
        scorer.call(ds.indexer_scores, q, k, np.ones((3, 2, 4), "f")), 7, **table
    )
    for room in (None, 512, 1024):
        assert_same(
            scorer.call(ds.indexer_topk, q, k, None, 7, workspace_bytes=room, **table), wanted
        )


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_every_code_and_scale(scorer, format):
    """Each key has one element that is not zero. A head of +1 and one of -1 read it."""
    values = (
        np.append(E2M1, -E2M1) if format == "mxfp4" else np.arange(256, dtype="u1").view(FLOAT8)
    )
    count, one, minus = (16, 2, 10) if format == "mxfp4" else (256, 0x38, 0xB8)
    codes, scales = np.arange(512) % count, np.append([127] * 256, np.arange(256)).astype("u1")
    codes[256:] = one
    k, q = np.zeros((512, 32), np.uint8), np.zeros((1, 2, 32), np.uint8)
    k[:, 0], q[0, :, 0] = codes, (one, minus)
    blocks = 2 if format == "mxfp4" else 1
    options = {
        "q_scale": np.full((1, 2, blocks), 127, "u1"),
        "k_scale": scales[:, None].repeat(blocks, 1),
    }
    got = scorer.call(ds.indexer_scores, q, k, np.float32([[1, -1]]), format=format, **options)[0]
    wanted = values[codes].astype(np.float64) * np.where(
        scales == 255, np.nan, 2.0 ** (scales - 127.0)
    )
    flushed = (abs(wanted) < 2.0**-120) & (got == 0)  # a head's part of it may be a denormal
    np.testing.assert_array_equal(got[~flushed], wanted[~flushed])


@pytest.mark.parametrize("heads", [1, 3, 48])
def test_padding_the_heads_keeps_infinities(scorer, heads):
    q, k = np.ones((1, heads, 64), "float16"), np.zeros((3, 64), "float16")
    k[:, 0] = -np.inf, np.inf, 2
    assert scorer.call(ds.indexer_scores, q, k, None).tolist() == [[0, np.inf, 2 * heads]]


@pytest.mark.parametrize("dimension", [128, 256])
def test_scales_as_int32_and_codes_as_int8(backend, dimension):
    case = Case("mxfp4", 1, 2, 70, 4, dimension)
    q, k, q_scale, k_scale = (
        *(each.items[0].view(np.int8) for each in (case.q, case.k)),
        *(each.scales[0].view(np.int32) for each in (case.q, case.k)),
    )
    options = {"format": "mxfp4", "q_scale": q_scale, "k_scale": k_scale.squeeze()}
    case.assert_scores(backend.call(ds.indexer_scores, q, k, case.weights[0], **options))


@on_both
def test_torchs_own_mx_dtypes(on_gpu):
    torch = pytest.importorskip("torch")
    case = Case("mxfp4", 1, 2, 70, 4, 64)
    q, k = (to_torch(each.items, on_gpu).view(torch.float4_e2m1fn_x2) for each in (case.q, case.k))
    scales = {
        name: to_torch(each.scales, on_gpu).view(torch.float8_e8m0fnu)
        for name, each in (("q_scale", case.q), ("k_scale", case.k))
    }
    got = ds.indexer_scores(q, k, to_torch(case.weights, on_gpu), format="mxfp4", **scales)
    case.assert_scores(got.cpu().numpy())


MX = Case("mxfp4", 1, 4, 100, 2, 64)
Q, K, Q_SCALE, K_SCALE = (a[0] for a in (MX.q.items, MX.k.items, MX.q.scales, MX.k.scales))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "fp4"}, ValueError, """format is 'fp4'; it must be "mxfp4", "mxfp8" or None"""),
        ({"format": None}, ValueError, "q_scale was given, which needs format="),
        (
            {"format": None, "q_scale": None},
            TypeError,
            "k_scale has dtype uint8; it must be float32",
        ),
        (
            {"format": None, "q_scale": None, "q": Q.view("i1")},
            ValueError,
            "q has dtype int8, which",
        ),
        ({"format": "mxfp8"}, ValueError, "q_scale has shape (4, 2, 2); it must be [4, 2, 1]"),
        (
            {"q_scale": None},
            ValueError,
            "q_scale is None; an MX format needs UE8M0 bytes, [4, 2, 2]",
        ),
        ({"k_scale": None}, ValueError, "k_scale is None"),
        ({"k_scale": np.ones(100, "f")}, TypeError, "k_scale has dtype float32; it must be uint8"),
        (
            {"q": Q[..., :20]},
            ValueError,
            "a dimension of 40; for mxfp4 that must be a multiple of 32",
        ),
        ({"q": Q.view("float16")}, TypeError, "q has dtype float16; it must be uint8, int8"),
        ({"q": Q[None]}, ValueError, "k has shape (100, 32); it must be [1, keys, 32]"),
        ({"out": np.empty((4, 99), "f")}, ValueError, "out has shape (4, 99); it must be (4, 100)"),
        ({"out": np.empty((4, 100))}, TypeError, "out has dtype float64"),
        ({"fill": None}, TypeError, "fill is a NoneType"),
    ],
)
def test_operands_that_do_not_fit_the_format(arguments, error, message):
    right = {"q": Q, "k": K, "format": "mxfp4", "q_scale": Q_SCALE, "k_scale": K_SCALE}
    with pytest.raises(error, match=re.escape(message)):
        ds.indexer_scores(weights=None, **right | arguments)
