"""Makes the sparse-attention models of transformers 5.17 score and select through this package."""

from ._adapters.transformers import patch, unpatch

__all__ = ["patch", "unpatch"]
patch.__module__ = unpatch.__module__ = __name__  # for pickles
