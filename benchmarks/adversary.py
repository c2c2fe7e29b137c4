"""Rows built against the places that cuda_src/topk/estimate.cuh samples. The tests use them too."""

import numpy as np

from deepselect_cupy._runtime.launch import VECTOR_BYTES
from deepselect_cupy._topk.plan import MAX_SAMPLES, SAMPLE_RUN, SelectPlan


def sampled_vectors(vectors: int, plan: SelectPlan) -> np.ndarray:
    each = min(-(-vectors // (plan.geometry.sample_stride * plan.threads)), MAX_SAMPLES)
    index = np.arange(plan.threads // SAMPLE_RUN, dtype=np.uint32)
    stretch = np.uint64(plan.geometry.sample_stretch)
    noise = (index + (np.arange(each, dtype=np.uint32)[:, None] << 8)) * np.uint32(0x9E3779B1)
    noise = (noise ^ noise >> 15) * np.uint32(0x85EBCA6B)
    place = index * stretch + (noise * stretch >> 32)
    runs = 1 + (place * (vectors // SAMPLE_RUN - 2) >> 32).astype(np.int64)
    return np.asarray(runs[..., None] * SAMPLE_RUN + np.arange(SAMPLE_RUN)).ravel()


def mislead(x: np.ndarray, plan: SelectPlan, too: str) -> np.ndarray:
    """Aligned rows of modest scores, changed so that the threshold is far too "high" or "low"."""
    per_vector = VECTOR_BYTES // x.itemsize
    columns = sampled_vectors(x.shape[1] // per_vector, plan) * per_vector
    x = x.copy()
    if too == "high":  # only a few samples of distinct values reach it
        x[:, columns] = 100 * 1.01 ** (np.arange(len(columns)) % 512)
    else:
        x[:, columns[:, None] + np.arange(per_vector)] = -100
    return x
