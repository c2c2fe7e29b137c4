import torch

ROWS = 3000


def assert_drawn_from(tokens, weights):
    """Only tokens with weight come up, each within five standard deviations of its share."""
    assert tokens.dtype == torch.int64
    shares, counts = weights / weights.sum(), tokens.bincount(minlength=len(weights))
    expected = len(tokens) * shares
    assert ((counts - expected).abs() <= 5 * (expected * (1 - shares)).sqrt()).all()
