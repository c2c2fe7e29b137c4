"""Compiled kernels on disk, in files that any user can read, wherever their folder is moved.

A file's name is a hash of all that went into its kernel. It ends with a checksum, which covers
that name too, since the driver may crash on a damaged cubin.
"""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    """CuPy's own."""
    return Path(os.path.expanduser(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")))


def name_for(*inputs: object) -> str:
    return f"deepselect_{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.cubin"


def _checksum(name: str, cubin: bytes) -> bytes:
    return hashlib.sha256(name.encode() + cubin).digest()


def read(folder: Path, name: str) -> bytes | None:
    """None if the file is missing, unreadable or damaged."""
    with contextlib.suppress(OSError):
        data = (folder / name).read_bytes()
        if data[-_CHECKSUM_BYTES:] == _checksum(name, cubin := data[:-_CHECKSUM_BYTES]):
            return cubin
    return None


def find(name: str) -> bytes | None:
    shipped = os.environ.get("DEEPSELECT_KERNELS")
    return (read(Path(shipped), name) if shipped else None) or read(cache_folder(), name)


def write(folder: Path, name: str, cubin: bytes) -> None:
    """Readers see all of it, or none. `tempfile` would let only this user read it."""
    folder.mkdir(parents=True, exist_ok=True)
    part = folder / f"{uuid.uuid4().hex}.part"
    try:
        part.write_bytes(cubin + _checksum(name, cubin))
        part.replace(folder / name)
    finally:
        part.unlink(missing_ok=True)
