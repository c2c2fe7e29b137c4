"""`topk`'s options, for the functions that take them by the same names."""

import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

from .api import topk
from .checks import NAMES, SCALARS, Role

_PARAMETERS = inspect.signature(topk).parameters
DEFAULTS = {
    name: parameter.default
    for name, parameter in _PARAMETERS.items()
    if name not in ("input", "topk", "begin", "end", "hint")
}


class Options(NamedTuple):
    """In the order that `_topk.run` takes them."""

    arrays: tuple[Any, ...]
    scalars: tuple[Any, ...]
    stream: Any


def gather(
    role: Role, k: Any, given: dict[str, Any], without: Collection[str] = (), **own: Any
) -> Options:
    """`given` are the user's options, and `own` the function's, which may be any of NAMES too."""
    if unknown := [name for name in given if name not in DEFAULTS or name in without]:
        known = ", ".join(name for name in DEFAULTS if name not in without)
        raise TypeError(f"{unknown[0]} is no option; they are {known}")
    options = DEFAULTS | given | own | {"topk": k, "role": role}
    return Options(
        tuple(map(options.get, NAMES[1:])), tuple(map(options.get, SCALARS)), options["stream"]
    )
