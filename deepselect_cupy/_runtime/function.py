"""The one description of a public function, from which the frameworks' operators follow."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .._core.layout import Shape
from .trace import Operation

# By name, each result's shape and dtype. A dtype of None is that of the first array.
Results = dict[str, tuple[Shape, str | None]]
Question = Callable[[dict[str, Any], dict[str, Any]], bool]  # of a call's arrays and scalars
FUNCTIONS: dict[str, "Function"] = {}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Function:
    """What the operators for torch and JAX are derived from. Names are those of the arguments."""

    name: str
    operation: Operation
    # From the arrays and scalars, whose sizes may be a tracer's symbols. It need check nothing.
    results: Callable[[dict[str, Any], dict[str, Any]], Results]
    by_row: tuple[str, ...]  # arrays whose leading axes number the rows. The first sets the device.
    shared: tuple[str, ...] = ()  # arrays that all rows read alike
    by_row_number: tuple[str, ...] = ()  # arrays that make a row's result depend on its number
    added: tuple[str, ...] = ()  # arrays that are newer than its operator, which takes them last
    outputs: tuple[str, ...] = ("out",)
    returns: Any = None  # a named tuple of the first outputs, or None for the first alone
    numbers: tuple[str, ...] = ()  # the scalars, each of which may be None
    strings: tuple[str, ...] = ()
    is_smooth: bool = False  # a caller might expect gradients of its result
    can_batch: Question = lambda *_: True  # whether its rows may join other calls', under `vmap`
    draws_entropy: Question = lambda *_: False

    def __post_init__(self) -> None:
        FUNCTIONS[self.name] = self

    @property
    def arrays(self) -> tuple[str, ...]:
        return self.by_row + self.shared + self.by_row_number + self.outputs

    def returned(self, arrays: dict[str, Any]) -> Any:
        if self.returns is None:
            return arrays[self.outputs[0]]
        return self.returns(*[arrays.get(n) for n in self.outputs[: len(self.returns._fields)]])
