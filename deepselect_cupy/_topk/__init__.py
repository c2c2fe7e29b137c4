"""Selection, on which the other operations build."""

from typing import Any, NamedTuple


# Pickles name this module, so the class stays here.
class TopK(NamedTuple):
    """Each row's selected elements and their columns, both of shape `[..., topk]`."""

    values: Any
    indices: Any
