"""The launch code for Hopper's tensor cores, which the emulator cannot run, on a recorder."""

import contextlib
import random

import pytest
from random_calls import CALLS
from recorder import Recorder, TensorMap, array

import deepselect_cupy as ds
from deepselect_cupy._runtime.launch import H100


@pytest.fixture
def h100():
    with Recorder(H100).installed() as recorder:
        yield recorder


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("indexer_scores", {"sm90_indexer"}),
        ("indexer_topk", {"sm90_indexer", "list_rows"}),
        ("paged_indexer_scores", {"sm90_paged"}),
        ("paged_indexer_topk", {"sm90_paged", "list_rows"}),
        ("knn", {"sm90_filter", "prepare_points", "rescore"}),
    ],
)
def test_cuda_would_accept_every_launch_and_tensor_map(h100, name, kernels):
    seen = set()
    for seed in range(60):
        function, arguments, options = CALLS[name](random.Random(seed))
        with contextlib.suppress(ValueError):  # its workspace is too small
            seen |= {record.name for record in h100.call(function, *arguments, **options)}
    assert seen >= kernels


def test_a_decode_step_counts_into_the_rows_that_it_selects_from(h100):
    q, cache = array(0, (8, 1, 64, 128), "uint8"), array(1, (900, 64, 1, 132), "uint8")
    table, lengths = array(2, (8, 2560), "int32"), array(3, (8, 1), "int32")
    scorer, select = h100.call(ds.paged_indexer_topk, q, cache, None, table, lengths, 2048)
    scoring, selecting = scorer.fields, select.fields
    assert (scorer.name, select.launch.kernel.method) == ("sm90_paged", "counted_rows")
    assert scorer.launch.blocks == H100.multiprocessors and select.launch.overlaps
    pages = TensorMap(cache.address, (128, 64, 900), (128, 64 * 132), (128, 64, 1))
    assert scoring["key_map"] == pages and scoring["scale"]["address"] == cache.address + 64 * 128
    assert scoring["scores"]["address"] == selecting["input"]["address"]
    assert scoring["histograms"]["address"] == selecting["histograms"]["address"]


@pytest.mark.parametrize(
    ("queries", "heads", "page", "form"),
    [
        (1, 64, 64, (True, True)),
        (2, 32, 64, (True, False)),
        (40, 64, 64, (False, False)),
        (1, 128, 64, (False, False)),
        (1, 64, 128, (False, False)),
    ],
)
def test_only_the_usual_layout_gets_its_own_scorer(h100, queries, heads, page, form):
    q, cache = array(0, (8, queries, heads, 128), "uint8"), array(1, (900, page, 1, 132), "uint8")
    weights, table = array(2, (8 * queries, heads), "float32"), array(3, (8, 100), "int32")
    records = h100.call(ds.paged_indexer_topk, q, cache, weights, table, array(4, (8,), "int32"), 9)
    assert (records[0].launch.kernel.usual, records[0].launch.kernel.one_query) == form


def test_each_pass_after_the_first_goes_by_its_own_flag_of_the_survey(h100):
    q, k = array(0, (4096, 64, 128), "uint8"), array(1, (1 << 18, 128), "uint8")
    end = array(2, (4096,), "int32")
    survey, scorer, select, *later = h100.call(ds.indexer_topk, q, k, None, 2048, end=end)
    assert survey.name == "survey_windows"
    assert scorer.fields["needed"] == select.fields["needed"] == 0
    for scorer, select in zip(later[::2], later[1::2], strict=True):
        is_wide = scorer.fields["longest"] > survey.fields["longest_narrow"]
        flag = survey.fields["needed"] + 4 * is_wide
        assert scorer.fields["needed"] == select.fields["needed"] == flag
        assert not select.launch.kernel.plain
    assert len({record.fields["needed"] for record in later}) == 2


def test_the_threshold_of_a_search_for_one_vector_is_the_second_of_the_sample(h100):
    """With the first, one query in thirteen would be scored directly."""
    queries, corpus = array(0, (4096, 128), "float16"), array(1, (4096, 128), "float16")
    records = {r.name: r for r in h100.call(ds.knn, queries, corpus, 1, metric="l2")}
    assert records["tiny_rows"].fields["k"] == 2 and records["rescore"].launch.threads == 32


def test_prefill_samples_through_a_strided_map_and_then_lists(h100):
    q, keys = array(0, (512, 64, 128), "uint8"), array(1, (1 << 17, 128), "uint8")
    sample, rank, listing, select, *_ = h100.call(ds.indexer_topk, q, keys, None, 2048)
    step, sampled = sample.fields["step"], rank.fields["columns"]
    assert sampled == -(-(1 << 17) // step) and listing.fields["sample_step"] == step > 1
    assert sample.fields["key_map"][:3] == (keys.address, (128, sampled, 1), (128 * step,) * 2)
    assert listing.fields["key_map"][:3] == (keys.address, (128, 1 << 17, 1), (128, 128))
    last = rank.fields["values"]["address"] + 4 * (rank.fields["k"] - 1)
    assert listing.fields["threshold"]["address"] == last
    assert listing.fields["capacity"] == select.fields["columns"] and select.name == "list_rows"


def test_a_search_filters_each_piece_of_a_copied_corpus_once(h100):
    queries, corpus = array(0, (1000, 128), "float32"), array(1, (10**7, 128), "float32")
    records, done = h100.call(ds.knn, queries, corpus, 10), 0
    pieces = [i for i, record in enumerate(records) if record.name == "prepare_points"]
    for copying, filtering in ((records[i].fields, records[i + 1].fields) for i in pieces):
        halves = copying["halves"]
        assert copying["first_point"] == filtering["first_point"] == done
        assert copying["points"]["address"] == corpus.address + 512 * done
        assert filtering["point_map"][:2] == (halves["address"], (256, halves["count"], 1))
        assert filtering["query_map"].sizes == (256, 1000, 1)
        done += halves["count"]
    assert done == 10**7 and len(pieces) > 1
