"""Indexer scores on a GPU: plans one launch, and packs `Params` of cuda_src/scoring.cuh."""

import math
import struct
from typing import Protocol

from . import _gpu, _score_plan
from ._plan import VECTOR_BYTES
from ._scoring import PAGE_KEYS, Scoring, Tensor

_MAP_BYTES = 128
PARAMS = struct.Struct(f"={_MAP_BYTES}s" + "Q5q" * 8 + "8I32x")


class Device(_gpu.Device, Protocol):
    def tensor_map(
        self, address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
    ) -> bytes: ...


def _steps(tensor: Tensor) -> tuple[int, ...]:
    """The strides, with a harmless one for an axis that is never stepped along."""
    pairs = zip(tensor.layout.shape, tensor.layout.strides, strict=True)
    return tuple(stride if size > 1 else VECTOR_BYTES * PAGE_KEYS for size, stride in pairs)


def _in_vectors(tensor: Tensor) -> bool:
    *outer, inner = _steps(tensor)
    return inner == tensor.layout.item_size and math.gcd(tensor.address, *outer) % VECTOR_BYTES == 0


def score(scoring: Scoring, out: Tensor, masks: bool, device: Device, stream: int) -> None:
    """With `masks`, writes -inf outside the windows. Otherwise `out` is undefined there."""
    if 0 in out.layout.shape:
        return
    q, k = scoring.q, scoring.k
    pages, keys, dimension = k.layout.shape
    page_step, key_step, _ = _steps(k)
    page_step = page_step if pages > 1 else keys * key_step
    aligned = _in_vectors(q) and _in_vectors(k) and min(pages, page_step, key_step) > 0
    problem = _score_plan.ScoreProblem._make(
        (k.layout.item_size, *q.layout.shape, scoring.columns, aligned)
    )
    launch, splits = _score_plan.plan(problem, device.limits)

    key_map = bytes(_MAP_BYTES)
    if launch.kernel.family == "tensor_scores":
        sizes = dimension * k.layout.item_size, keys, pages
        key_map = device.tensor_map(k.address, sizes, (key_step, page_step), (128, PAGE_KEYS, 1))
    fields: list[int] = []
    for tensor in (out, *scoring):
        strided = (
            (tensor.address, tensor.layout.item_size, *tensor.layout.strides) if tensor else ()
        )
        fields += (*strided, *[0] * (6 - len(strided)))
    params = PARAMS.pack(key_map, *fields, *q.layout.shape, scoring.columns, pages, splits, masks)
    device.launch(launch, params, stream)
