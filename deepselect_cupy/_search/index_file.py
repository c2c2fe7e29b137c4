"""An Index's file: a NumPy `.npz`, which is a zip archive of arrays with checksums."""

import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .operands import DTYPES, METRICS

_VERSION = 1


class Contents(NamedTuple):
    vectors: np.ndarray
    ids: np.ndarray
    metric: str
    added: int  # vectors so far, with those since removed


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    """The format has no bfloat16, so such vectors are stored as their bits."""
    vectors, dtype, target = contents.vectors, contents.vectors.dtype.name, Path(path).resolve()
    arrays: dict[str, Any] = contents._asdict() | {"version": _VERSION, "dtype": dtype}
    arrays["vectors"] = vectors.view(np.uint16) if dtype == "bfloat16" else vectors
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, partial)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _parsed(archive: Any) -> Contents:
    if damaged := archive.zip.testzip():
        raise ValueError(f"its {damaged} fails its checksum")
    if (version := archive["version"].item()) != _VERSION:
        raise ValueError(f"it has version {version}, and this release reads version {_VERSION}")
    vectors, dtype, metric = archive["vectors"], archive["dtype"].item(), archive["metric"].item()
    vectors = vectors.view(dtype) if (dtype, vectors.dtype) == ("bfloat16", "uint16") else vectors
    if dtype not in DTYPES or vectors.dtype != dtype or vectors.ndim != 2 or metric not in METRICS:
        raise ValueError(f"it holds {vectors.dtype} {vectors.shape} as {dtype}, for {metric!r}")
    return Contents(vectors, archive["ids"], metric, int(archive["added"].item()))


def read(path: str | os.PathLike[str]) -> Contents:
    """Raises a ValueError that gives the cause, unless the file cannot be opened at all."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                return _parsed(archive)
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError, RuntimeError) as error:
            raise ValueError(str(error)) from error
