"""What every adapter checks before it replaces a function of another library."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple


def check_signature(library: str, owner: Any, name: str, expected: list[str]) -> None:
    """Raises unless `owner.name` is a function with parameters of these names, in this order."""
    hook = f"{owner.__name__}.{name}"
    if not callable(theirs := getattr(owner, name, None)):
        raise RuntimeError(f"deepselect_cupy cannot adapt {library}: it has no {hook}")
    if (found := parameters(theirs)) != expected:
        raise RuntimeError(
            f"deepselect_cupy cannot adapt {library}: {hook} takes ({', '.join(found)}), "
            f"but the adapter takes ({', '.join(expected)})"
        )


def parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


_installed: set[str] = set()  # an engine may load its plugins more than once in a process


class Hook(NamedTuple):
    """A function of an engine, and ours, which takes that function and then its arguments."""

    target: str  # its full dotted name
    ours: Callable[..., Any]

    @property
    def name(self) -> str:
        return ".".join(self.target.split(".")[-2:])

    def check(self, library: str) -> None:
        path, name = self.target.rsplit(".", 1)
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(f"deepselect_cupy cannot adapt {library}: {error}") from error
        check_signature(library, owner, name, parameters(self.ours)[1:])

    def install(self, register: Callable[[str, Callable[..., Any]], None]) -> bool:
        """Returns false if the hook is installed already."""
        if is_new := self.target not in _installed:
            register(self.target, self.ours)
            _installed.add(self.target)
        return is_new
