"""An output may interleave with a call's other arrays, but share no byte with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_OUTPUTS = ("output_idx", "output_val")


class Aliasing:
    """The check for arrays of given names and layouts, of which an absent one's is None."""

    def __init__(self, names: Sequence[str], layouts: Sequence[Any]) -> None:
        self._names, self._layouts = names, layouts
        reach = {place: layout.reach() for place, layout in enumerate(layouts) if layout}
        # An output's place and another array's, and the distances from the first's address to the
        # second's between which their spans meet.
        self.pairs = [
            (output, other, start - high, stop - low)
            for output, (start, stop) in reach.items()
            for other, (low, high) in reach.items()
            if names[output] in _OUTPUTS and other != output
        ]

    def check(self, addresses: Sequence[int]) -> None:
        for output, other, least, most in self.pairs:
            if least < addresses[other] - addresses[output] < most:
                ours, theirs = (self._layouts[i].numpy(addresses[i]) for i in (output, other))
                if np.shares_memory(ours, theirs):
                    raise ValueError(
                        f"{self._names[output]} overlaps {self._names[other]}; it must have "
                        "memory of its own"
                    )
