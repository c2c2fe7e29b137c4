"""The CUDA sources, and the options that compile a specialisation of them."""

import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Protocol

# A wheel holds the sources inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
FOLDER = (_PACKAGE if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent) / "cuda_src"


def read(folder: Path) -> dict[str, str]:
    paths = sorted(folder.rglob("*.cu*"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}


def digest(source: str, texts: dict[str, str]) -> str:
    """Of a file and all that it includes, which CuPy's disk cache does not look at."""
    names = [source]
    for name in names:
        names += (n for n in re.findall(r'#include "(.+)"', texts[name]) if n not in names)
    return hashlib.sha256("".join(map(texts.__getitem__, names)).encode()).hexdigest()[:16]


TEXTS = read(FOLDER)
_digest = functools.cache(functools.partial(digest, texts=TEXTS))


class Kernel(Protocol):
    """One specialisation, compiled on its own."""

    @property
    def source(self) -> str:
        """A .cu file of cuda_src, whose kernel has the file's name."""

    def constants(self) -> dict[str, int | str]: ...

    def __hash__(self) -> int: ...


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
    """All but the architecture, and the others that CuPy adds."""
    lines = ("-lineinfo",) if os.environ.get("DEEPSELECT_LINEINFO") else ()
    version = f"-DSOURCES_{_digest(kernel.source)}"
    return ("-std=c++17", f"-I{FOLDER}", version, *defines(kernel), *lines)
