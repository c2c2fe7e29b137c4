"""The CUDA sources, and the options that compile a specialisation of them."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

# A wheel holds the sources inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
FOLDER = (_PACKAGE if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent) / "cuda_src"


def read(folder: Path) -> dict[str, str]:
    paths = sorted(folder.rglob("*.cu*"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}


TEXTS = read(FOLDER)
_DIRECTIVE = re.compile(r'^#(?:include "(.+)"|(if)|(endif)|pragma once).*', re.MULTILINE)


def _expanded(name: str, included: set[str]) -> Iterator[str]:
    """A header is left out once it is sure to be `included`. Under an #if, it gets a guard."""
    text, guard, done, scopes = TEXTS[name], re.sub(r"\W", "_", name), 0, [included]
    included.add(name)
    yield f'#ifndef {guard}\n#define {guard}\n#line 1 "{name}"\n'
    for directive in _DIRECTIVE.finditer(text):
        header, opens, closes = directive.groups()
        if opens:
            scopes.append(set(scopes[-1]))
        elif closes:
            scopes.pop()
        else:
            yield text[done : directive.start()]
            done = directive.end()
            if header and header not in scopes[-1]:
                yield from _expanded(header, scopes[-1])
                yield f'#line {text.count(chr(10), 0, done) + 1} "{name}"\n'
    yield f"{text[done:]}#endif\n"


@functools.cache
def whole(source: str) -> str:
    """A .cu file with its headers in place, so that a cache sees them, and not where they lie."""
    return "".join(_expanded(source, set()))


class Kernel(Protocol):
    """One specialisation, compiled on its own."""

    @property
    def source(self) -> str:
        """A .cu file of cuda_src, whose kernel has the file's name."""

    def constants(self) -> dict[str, int | str]:
        """Its macros. With "shares_multiprocessor", it also asks for the most shared memory.

        A multiprocessor divides its memory between that and L1 only while it is idle. A select
        could otherwise not start beside its scorer, and 8 x 8000 would take 11.2 microseconds on an
        H200, not 10.4.
        """

    def __hash__(self) -> int: ...


class _Specialised(NamedTuple):
    source: str
    settings: tuple[tuple[str, int | str], ...]

    def constants(self) -> dict[str, int | str]:
        return dict(self.settings)


def specialised(source: str, **constants: int | str) -> Kernel:
    """A kernel that is no more than its source and its constants."""
    return _Specialised(source, (*constants.items(),))


copy_kernel = functools.partial(specialised, "common/copy.cu")


def entry(kernel: Kernel) -> str:
    return Path(kernel.source).stem


def needs_hopper(kernel: Kernel) -> bool:
    return entry(kernel).startswith("sm90_")


def defines(kernel: Kernel) -> tuple[str, ...]:
    return tuple(
        f"-D{name.upper()}={value if isinstance(value, str) else int(value)}"
        for name, value in kernel.constants().items()
    )


def options(kernel: Kernel) -> tuple[str, ...]:
    """NVRTC's options, but for the architecture and the others that CuPy adds."""
    lines = ("-lineinfo",) if os.environ.get("DEEPSELECT_LINEINFO") else ()
    return ("-std=c++17", *defines(kernel), *lines)
