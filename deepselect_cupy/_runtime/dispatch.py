"""Chooses between running a call and handing it to the framework that is tracing it."""

import sys
from typing import Any

from .call import eager
from .function import Function
from .libraries import TracedError, library_of
from .libraries.torch import records_gradient, warn_of_gradient

_modules = sys.modules


def dynamo_compiles() -> bool:
    """Dynamo traces this. A torch too old to ask has its tensors refused anyway."""
    try:
        return "torch" in _modules and bool(_modules["torch"].compiler.is_dynamo_compiling())
    except AttributeError:
        return False


def torch_observes() -> bool:
    """Whether torch would miss a call on plain tensors. Dynamo traces this too."""
    try:
        return (torch := _modules.get("torch")) is not None and bool(
            torch.compiler.is_dynamo_compiling()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._is_tracing()
        )
    except AttributeError:
        return False


def is_traced(name: str, array: Any) -> bool:
    if torch_observes():
        return isinstance(array, _modules["torch"].Tensor)
    try:
        library_of(name, array)
    except TracedError:
        return True
    return False


def run(function: Function, arrays: dict[str, Any], scalars: dict[str, Any], stream: Any) -> Any:
    if not torch_observes():
        try:
            result = eager(function.operation, arrays, scalars, stream)
            if function.is_smooth and records_gradient(arrays.values()):
                warn_of_gradient(function.name)
            return result
        except TracedError as error:
            by_jax = error.by_jax
        if by_jax:
            from .operators import jax

            return jax.run(function, arrays, scalars, stream)
    from .operators import torch

    return torch.run(function, arrays, scalars, stream)
