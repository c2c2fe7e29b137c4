"""The cells that compare.py measures."""

from itertools import product
from typing import NamedTuple

BF16, F16, F32 = "bfloat16", "float16", "float32"
K128, M1 = 1 << 17, 1 << 20
BATCHES = (1, 6, 64, 256, 4096)
HARD_KINDS = ("ascending", "equal", "narrow", "walk", "masked")
SCALES = {"times 1e-10": 1e-10, "times 1e10": 1e10}  # normal scores, outside float16's range
OPTIONS = ["sorted_index", "page_table", "begin", "unaligned", "values", "sorted"]
OPTIONS += ["output_raw_idx", "skip", "keep", "block_size"]


class Cell(NamedTuple):
    dtype: str
    batch: int
    length: int
    k: int
    kind: str = "normal"  # of the data, or a search's metric
    # "sorted" also returns values and int64 indices. With no option: int32 indices alone.
    option: str = ""
    live: int = 0  # the mean length of ragged rows, of which the kind "one full" has a full one
    width: int = 0  # an indexer's heads, or a vector's dimensions


_INDEXER = [(n, 512) for n in (1024, 4096, 16384, 65536, K128, M1)] + [(16384, 1024), (K128, 1024)]
# Just past a wave or a step in the planner's tables.
_ODD_BATCHES = (3, 8, 17, 31, 37, 57, 67, 133, 265, 530, 1100)

_LOADS = [
    *(
        (batch, live, "normal")
        for batch, live in product((1, 4, 12, 32, 128, 512), (2500, 8000, 40_000))
    ),
    *((batch, 3000, "one full") for batch in (16, 64, 256)),
]

# Timed beside the peers.
SUITES = {
    "indexer": [Cell(BF16, batch, n, k) for batch, (n, k) in product(BATCHES, _INDEXER)],
    "indexer32": [Cell(F32, batch, n, 2048) for batch, n in product(BATCHES, (16384, K128))],
    "sampling": [
        Cell(F32, b, 129280, k, option="sorted") for b, k in product(BATCHES, (32, 512, 4096))
    ],
    "hard": [
        Cell(dtype, batch, K128, k, kind)
        for (dtype, k), kind, batch in product(((BF16, 512), (F32, 2048)), HARD_KINDS, (6, 256))
    ],
    "ragged": [
        Cell(dtype, batch, n, k, kind, live=live)
        for dtype, k, n in ((F32, 2048, 163_840), (F32, 2048, M1), (BF16, 512, 1 << 18))
        for batch, live, kind in _LOADS
    ],
    "between": [
        *(
            Cell(BF16, b, n, 512)
            for b, n in product(_ODD_BATCHES, (2112, 8256, 21056, 33344, 98304, 400_000))
        ),
        *(Cell(F32, b, n, 2048) for b, n in product(_ODD_BATCHES, (8256, 16576, 50304, 163_840))),
        *(
            Cell(BF16, b, n, k)
            for b, n, k in product((3, 67, 1100), (12288, 98304), (8, 128, 1536, 4096))
        ),
        *(
            Cell(F32, b, n, k, option="sorted")
            for b, (n, k) in product(
                (3, 31, 133, 530),
                ((32000, 1), (50304, 50), (151_936, 20), (201_088, 1000), (262_144, 64)),
            )
        ),
    ],
}

F8 = "float8_e4m3fn"
_REQUESTS = (1, 64, 256)
_SEARCHES = [
    Cell(F32, batch, M1, k, metric, width=width)
    for metric, width, k in (("ip", 768, 10), ("cosine", 384, 100), ("l2", 128, 10))
    for batch in (1, 16, 1024)
]
_GENERAL = [
    (F32, 64, K128, 8192),
    (F32, 4, M1, 100_000),
    (BF16, 1024, 65536, 16384),
    (F32, 1, 10**8, 100),
    (F32, 1, 10**8, 10**6),
    ("float64", 1, 10**8, 100),
    *((dtype, 256, K128, 512) for dtype in ("float64", "int64", "int32", "uint8")),
    ("int32", 4096, 4096, 64),
    *((dtype, 10**6, n, k) for dtype in (F32, "float64") for n, k in ((8, 2), (64, 6), (256, 8))),
]

# The functions other than topk, timed beside their own peers.
OPERATION_SUITES = {
    "prefill": [
        *(Cell(F8, 4096, n, 2048, width=h) for n, h in product((32768, K128), (32, 64))),
        *(Cell(F8, 8192, 2 * K128, 2048, live=live, width=64) for live in (4096, 32768)),
    ],
    "decode": [
        *(Cell(F8, batch, K128, 2048, width=64) for batch in (1, 16, 64)),
        *(
            Cell(F8, batch, M1, 2048, live=live, width=64)
            for batch, live in product((4, 32, 256), (8000, 40_000))
        ),
    ],
    "knn": [
        Cell(F16, b, M1, k, width=d) for d, b, k in product((128, 768), (1, 64, 1024), (10, 2048))
    ],
    "knn32": _SEARCHES,
    "index": [cell._replace(option="Index") for cell in _SEARCHES],
    "sampler": [Cell(F32, b, 129280, k) for b, k in product(_REQUESTS, (50, 1000))],
    "nucleus": [
        Cell(F32, b, 129280, 0, kind, option)
        for b in _REQUESTS
        for kind, option in (("peaked", ""), ("normal", ""), ("normal", "unfiltered"))
    ],
    "filter": [Cell(F32, b, 129280, k, "peaked") for b, k in product(_REQUESTS, (50, 0))],
    "logprobs": [Cell(F32, b, 129280, 20, "peaked") for b in _REQUESTS],
    "general": [Cell(*shape, option=order) for shape, order in product(_GENERAL, ("sorted", ""))],
}

# Timed alone.
SOLO_SUITES = {
    "options": [
        Cell(F16, 256, K128, 512),
        *(Cell(BF16, b, K128, 512, option=o) for b, o in product((6, 256), ("", *OPTIONS))),
    ],
    "misleading": [
        Cell(dtype, batch, n, k, kind)
        for (dtype, k), (batch, n) in product(
            ((BF16, 512), (F32, 2048)), ((6, 4 * M1), (64, 4 * K128), (256, K128), (256, M1))
        )
        for kind in (
            "normal",
            "threshold high",
            "threshold low",
            "threshold high, ascending",
            "threshold low, ascending",
        )
    ],
    "crowded": [
        Cell(dtype, batch, n, k, kind)
        for (dtype, k), (batch, n) in product(((BF16, 512), (F32, 2048)), ((6, K128), (128, 8192)))
        for kind in ("normal", "equal", *SCALES)
    ],
    "scale": [
        Cell(dtype, batch, n, k)
        for dtype, batch, n, k in (
            (BF16, 64, M1, 512),
            (BF16, 64, 10 * M1, 512),
            (BF16, 4000, K128, 512),
            (BF16, 40_000, K128, 512),
            (BF16, 1024, M1, 1024),
            (F32, 4096, K128, 512),
            (F32, 4096, K128, 1024),
        )
    ],
}
