"""Each `Function` as an operator of a framework. A module here imports its framework."""

from typing import Any

from ..._core.checks import index_type


def traceable(scalars: dict[str, Any], stream: Any) -> dict[str, Any]:
    """The scalars as a framework can store them."""
    if stream is not None:
        raise ValueError("stream was given to a traced call; it must be None")
    if scalars.get("indices_type") is None:
        return scalars
    return scalars | {"indices_type": index_type(scalars["indices_type"])}
