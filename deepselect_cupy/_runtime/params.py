"""Reads constants from the CUDA sources, and packs a kernel's argument by the struct there.

A struct may have one base, and fields that are numbers, pointers, `u32` enums, such structs, or
arrays, with one integer template parameter. Its data must come before its functions.
"""

import functools
import math
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._core.symbols import apply, is_cached, is_symbol, value_of
from .sources import TEXTS

_CODES = {"u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d", "u8*": "Q"}
_CODE = re.sub(r"//.*", "", "\n".join(TEXTS.values()))


class _Scalar(NamedTuple):
    code: str  # the struct module's
    size: int
    alignment: int
    names: tuple[str, ...] = ()  # an enum's


class _Array(NamedTuple):
    item: Any
    size: int
    alignment: int


class Struct(NamedTuple):
    fields: dict[str, tuple[int, "_Scalar | _Array | Struct"]]  # each one's offset and type
    size: int
    alignment: int

    def pack(self, values: dict[str, Any]) -> bytes:
        """A field that is left out or None is zero. A struct is a dict, or has such attributes.

        What lies between the fields that change with every call is packed apart, and so only once.
        """
        parts: list[tuple[str, Any]] = []
        run: list[tuple[str, Any]] = []
        done = 0
        for offset, kind, value in (*_leaves(self, values, 0), (self.size, _END, b"")):
            if is_symbol(value) and not is_cached(value):
                packed = _pack(run)
                parts += (
                    (f"{len(value_of(packed))}s", packed),
                    (f"{offset - done}x{kind.code}", value),
                )
                run = []
            else:
                run.append((f"{offset - done}x{kind.code}", value))
            done = offset + kind.size
        rest = _pack(run)
        return _pack([*parts, (f"{len(value_of(rest))}s", rest)])


_END = _Scalar("0s", 0, 1)


def _pack(fields: list[tuple[str, Any]]) -> bytes:
    codes = "".join(code for code, _ in fields)
    return apply(struct.Struct(f"={codes}").pack, *(value for _, value in fields))


def _leaves(kind: Any, value: Any, at: int) -> Iterator[tuple[int, _Scalar, Any]]:
    if value is None:
        return
    if isinstance(kind, _Scalar):
        yield at, kind, kind.names.index(value) if kind.names else value
    elif isinstance(kind, _Array):
        for offset, item in zip(range(0, kind.size, kind.item.size), value, strict=False):
            yield from _leaves(kind.item, item, at + offset)
    else:
        if not isinstance(value, dict):
            value = {name: getattr(value, name) for name in kind.fields}
        assert value.keys() <= kind.fields.keys(), value.keys() - kind.fields.keys()
        for name, (offset, field) in kind.fields.items():
            yield from _leaves(field, value.get(name), at + offset)


def _type(name: str) -> "_Scalar | Struct":
    if code := _CODES.get(name):
        return _Scalar(code, struct.calcsize(code), struct.calcsize(code))
    if enum := re.search(rf"enum class {name} : u32 {{(.*?)}}", _CODE, re.DOTALL):
        return _Scalar("I", 4, 4, tuple(re.findall(r"\w+", enum[1])))
    return declared(name)


@functools.cache
def declared(name: str) -> Struct:
    """Such as "Params" or "Strided<2>"."""
    name, _, argument = name.removesuffix(">").partition("<")
    head = rf"(?:template <u32 (\w+)>\s*)?struct (?:alignas\((\d+)\) )?{name}(?: : (\w+))? {{"
    ((parameter, least_alignment, base, body),) = re.findall(head + r"([^(){}]*;)", _CODE)
    fields, size, alignment = declared(base) if base else Struct({}, 0, int(least_alignment or 1))
    fields = dict(fields)
    for type_name, declarators in re.findall(r"(\S+)\s+([^;]+);", body):
        for field, count in re.findall(r"(\w+)(?:\[(\w+)\])?", declarators):
            kind: Any = (
                _Scalar(f"{count}s", int(count), 1) if type_name == "u8" else _type(type_name)
            )
            if count and type_name != "u8":
                length = int(argument if count == parameter else count)
                kind = _Array(kind, length * kind.size, kind.alignment)
            size += -size % kind.alignment
            fields[field] = size, kind
            size, alignment = size + kind.size, max(alignment, kind.alignment)
    return Struct(fields, size + -size % alignment, alignment)


def constant(source: str, name: str) -> int:
    """What a file sets the name to, or asserts that it equals: an integer, or a product of some."""
    (text,) = re.findall(rf"(?<!\w){re.escape(name)} ==? ([\d *]+)[,;)]", TEXTS[source])
    return math.prod(map(int, text.split("*")))


@functools.cache
def of(source: str) -> Struct:
    """The struct that the kernel of a .cu file takes."""
    (name,) = re.findall(r"KERNEL\(\w+, (\w+)", TEXTS[source])
    return declared(name)
