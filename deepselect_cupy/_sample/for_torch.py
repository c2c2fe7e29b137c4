"""What the sampler does for torch's tensors before their call. Dynamo traces all of it."""

import sys
from typing import Any

from .._core.checks import stream_handle
from .._runtime.libraries import library_of
from .request import REALS


def is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def random_positions(logits: Any, stream: Any) -> Any:
    """One for each row, from torch's generator, so that torch can repeat the draw and vary it."""
    if stream is not None and logits.is_cuda and not sys.modules["torch"].compiler.is_compiling():
        with library_of("logits", logits).on_stream(logits.get_device(), stream_handle(stream)):
            return random_positions(logits, None)
    return sys.modules["torch"].randint(2**62, logits.shape[:-1], device=logits.device)


def unspecialised(logits: Any, name: str, number: float) -> Any:
    """A float that `torch.compile` has seen change, as a tensor; any other as it is.

    An operator that took it as a number would be compiled again for each value.
    """
    torch = sys.modules["torch"]
    shapes = sys.modules["torch.fx.experimental.symbolic_shapes"]
    if not hasattr(shapes, "has_static_value") or shapes.has_static_value(number):
        return number
    if name not in REALS or not 0 <= number <= REALS[name][0]:  # for the operator to refuse
        return number
    return torch.ones((), dtype=torch.float64, device=logits.device) * number
