"""The sampler's definition in float64, and rows and settings that reach all of its paths."""

import inputs
import numpy as np
import reference

ORDERS = ("top_k_first", "min_p_first", "joint")


def survivors(row, top_k=None, top_p=1.0, min_p=0.0, temperature=1.0, filter_order="top_k_first"):
    """The tokens that can be drawn, best first, and their probabilities."""
    order = reference.ranked(row, len(row))
    every = np.exp((row[order].astype(np.float64) - float(row[order[0]])) / temperature)
    top = every[: top_k if top_k and top_k > 0 else None]
    p = top[(top >= min_p) & (top > 0)]
    base = {"top_k_first": top, "min_p_first": p, "joint": every}[filter_order].sum()
    if top_p < 1:
        p = p[: np.searchsorted(p.cumsum() / base, float(np.float32(top_p)) * (1 - 2**-22)) + 1]
    return order[: len(p)], p / p.sum()


def mixed_batch(n, dtype):
    """Unaligned logits, and settings that differ from row to row."""
    rows = [  # kind, top_k, top_p, min_p, temperature
        ("normal", 40, 0.3, 0, 1),
        ("normal", 0, 1, 0, 0.7),
        ("normal", 0, 1, 0.05, 1),
        ("normal", 0, 0.9, 0, 1),
        ("normal", 0, 0.5, 0.2, 1),
        ("normal", 5000, 0.6, 0.01, 2),
        ("normal", 700, 0.1, 0.3, 1),
        ("normal", 0, 1, 0, 0),
        ("heavy tail", 3000, 1, 0, 50),
        ("few values", 0, 0.7, 0, 9),
        ("few values", 6000, 0.9, 0, 1),
        ("ascending", 0, 0.95, 0, 1e4),
    ]
    kinds, top_k, *reals = zip(*rows, strict=True)
    logits = np.stack([inputs.row(kind, n, dtype) for kind in kinds])
    settings = dict(zip(("top_p", "min_p", "temperature"), np.float32(reals), strict=True))
    return inputs.placed(logits, 1, 2), settings | {"top_k": np.int32(top_k)}
