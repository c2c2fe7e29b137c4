"""Memory that the package already has a view of."""

from typing import Any, NamedTuple

from ..._core.layout import Layout, View
from .. import driver
from .base import Library


class Part(NamedTuple):
    """Memory of the package's own, passed where an array is expected."""

    address: int
    layout: Layout
    owner: Any


class Parts(Library):
    def device(self, array: Part) -> int:
        return array.layout.device

    def view(self, array: Part, stream: int | None) -> View:
        return array

    def lend(self, array: Part, gpu: driver.Gpu, stream: int) -> View:
        return array

    def give_back(self, view: View, gpu: driver.Gpu, stream: Any) -> None:
        """Whoever made the Part keeps its memory in the order of the call's stream."""
