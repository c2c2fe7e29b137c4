"""The arrays of a call that is planned as a Program, and their library, device and stream."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from .._core.aliasing import Aliasing
from .._core.layout import Layout
from .._topk.plan import VECTOR_BYTES
from . import driver as _cuda
from . import views as _views
from .program import Tensor, bases_of, symbol

# Each array's name, layout and misalignment: all that checks and plans may depend on.
Signature = tuple[tuple[str, Layout, int], ...]


def present(optional: dict[str, Any]) -> dict[str, Any]:
    return {name: array for name, array in optional.items() if array is not None}


def tensors_of(signature: Signature) -> dict[str, Tensor]:
    return {
        name: Tensor(symbol(number, misalignment), layout)
        for number, (name, layout, misalignment) in enumerate(signature, 1)
    }


@functools.lru_cache(maxsize=256)
def _aliasing(signature: Signature) -> Aliasing:
    names, layouts, _ = zip(*signature, strict=True)
    return Aliasing(names, layouts)


class Context:
    def __init__(self, arrays: dict[str, Any], stream: Any) -> None:
        (name, self._like), *others = arrays.items()
        self.library, self.stream, view, self._scope = _views.first(name, self._like, stream)
        self.device = view[1].device
        self.views, self._borrows = {name: view}, not self.library.has_streams
        for name, array in others:
            self.views[name], borrowed = _views.other(
                name, array, self.library, self.device, self.stream
            )
            self._borrows |= borrowed

    @property
    def signature(self) -> Signature:
        return tuple(
            [(name, layout, at % VECTOR_BYTES) for name, (at, layout, _) in self.views.items()]
        )

    @property
    def bases(self) -> list[int]:
        return bases_of([view[0] for view in self.views.values()])

    def make_contiguous(self, names: Iterable[str]) -> None:
        """Replaces these GPU arrays by copies. Call it while running."""
        for name in names:
            _, layout, _ = view = self.views[name]
            address, copy = self.library.contiguous(view)
            packed = Layout.contiguous(layout.shape, layout.dtype, self.device)
            self.views[name] = address, packed, (view, copy)

    def check_aliasing(self) -> None:
        _aliasing(self.signature).check([view[0] for view in self.views.values()])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._scope or contextlib.nullcontext():
            try:
                yield
            finally:
                if self.stream is not None and self._borrows:
                    _cuda.gpu(self.device).hold(self.views, self.stream)

    def result(self, made: Any) -> Any:
        return self.library.result(made, self._like)
