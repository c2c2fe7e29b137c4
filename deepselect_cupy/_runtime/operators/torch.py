"""`torch.ops.deepselect_cupy.<function>_into`, which takes every result as a buffer to write.

The caller allocates them, in code that torch traces. So an operator returns nothing, and its fake
has nothing to do.
"""

import functools
from typing import Any

import torch

from ..call import eager
from ..function import FUNCTIONS, Function
from ..libraries.base import require_version
from ..libraries.torch import records_gradient, warn_of_gradient
from . import traceable

require_version(torch, "2.4", "tracing and deepselect_cupy.torch need")
_library = torch.library.Library("deepselect_cupy", "FRAGMENT")
_operators: dict[str, Any] = {}


def _first_arrays(function: Function) -> list[str]:
    return [name for name in function.arrays if name not in function.added]


def _implementation(function: Function, *values: Any) -> None:
    """torch leaves out the last values if they are the defaults."""
    given = iter(values)
    arrays, scalars, added = (
        dict(zip(names, given, strict=False))
        for names in (_first_arrays(function), function.numbers + function.strings, function.added)
    )
    eager(function.operation, arrays | added, scalars, None)


def _define(function: Function) -> Any:
    arguments = [
        f"Tensor(a{i}!)? {name}" if name in function.outputs else f"Tensor? {name}"
        for i, name in enumerate(_first_arrays(function))
    ]
    arguments += (f"Scalar? {n}{'_number' * (n in function.arrays)}" for n in function.numbers)
    arguments += (f"str? {name}" for name in function.strings)
    arguments += (f"Tensor? {name}=None" for name in function.added)
    name = f"{function.name}_into"
    _library.define(f"{name}({', '.join(arguments)}) -> ()", tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, functools.partial(_implementation, function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"deepselect_cupy::{name}", lambda *_: None, lib=_library)
    return getattr(torch.ops.deepselect_cupy, name).default


_operators.update({name: _define(function) for name, function in FUNCTIONS.items()})


# Dynamo calls such a function, and does not trace it.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(name: str) -> None:
    warn_of_gradient(name)


def _check(name: str, array: Any) -> None:
    if not isinstance(array, torch.Tensor):
        raise TypeError(
            f"{name} is a {type(array).__name__}; beside a traced tensor, it must be a tensor too"
        )
    if hasattr(type(array), "to_local"):
        raise TypeError(f"{name} is a DTensor; pass its to_local() or full_tensor()")


def run(function: Function, arrays: dict[str, Any], scalars: dict[str, Any], stream: Any) -> Any:
    given = {name: array for name, array in arrays.items() if array is not None}
    if not any(isinstance(array, torch.Tensor) for array in given.values()):
        return torch.compiler.disable(eager)(function.operation, arrays, scalars, stream)
    if torch.jit.is_tracing():
        raise TypeError(
            f"torch.jit.trace cannot record {function.name}; use torch.export or torch.compile"
        )
    scalars, first = traceable(scalars, stream), arrays[function.arrays[0]]
    for name, array in ((function.arrays[0], first), *given.items()):
        _check(name, array)
    if function.is_smooth and records_gradient(given.values()):
        _warn(function.name)
    passed = {name: a.detach() if a.requires_grad else a for name, a in given.items()}
    for name, (shape, dtype) in function.results(given, scalars).items():
        if name not in given:
            kind = getattr(torch, dtype) if dtype else first.dtype
            given[name] = passed[name] = passed[function.arrays[0]].new_empty(shape, dtype=kind)
    values = [scalars[name] for name in function.numbers + function.strings]
    values += [passed.get(name) for name in function.added]
    _operators[function.name](*[passed.get(name) for name in _first_arrays(function)], *values)
    return function.returned(given)
