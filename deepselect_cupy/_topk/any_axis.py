"""Top-k along any axis of any real dtype, as NumPy, torch and JAX define theirs."""

import contextlib
from typing import Any

from .._core import checks as check
from .._runtime import views as _views
from . import TopK
from . import options as _options
from .api import run
from .checks import Role


def select(array: Any, k: Any, axis: Any, names: tuple[str, str], **options: Any) -> TopK:
    """`names` are those of the array and the axis, and `options` are `topk`'s."""
    role = Role(names[0], "k", check.REALS)
    arrays, scalars, stream = _options.gather(role, k, options, value_oob_fill_value=0)
    library, handle, (address, layout, owner), scope = _views.first(names[0], array, stream)
    axis = check.axis_with(k, axis, layout.shape, names)
    with scope or contextlib.nullcontext():
        result = run(
            library, handle, array, (address, layout.swapped(axis), owner), arrays, scalars
        )
        if axis == len(layout.shape) - 1:
            return result
        return TopK._make(library.swapped(each, axis) for each in result)
