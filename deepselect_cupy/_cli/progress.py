"""A progress bar, shown only on a terminal."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_WIDTH = 30


def progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    def show(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)

    try:
        for done, item in enumerate(items):
            show(f"{label} [{'#' * (_WIDTH * done // total):<{_WIDTH}}] {done}/{total}")
            yield item
    finally:
        show("")
