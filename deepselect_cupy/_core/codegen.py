"""Writes a trace as straight-line Python: see symbols.py."""

import functools
from collections.abc import Callable
from typing import Any

from .symbols import Symbol, Trace, is_cached, is_symbol, symbols_in


class _Body:
    """A function's lines, in which each symbol is computed once, where it is first needed."""

    def __init__(self, constants: dict[str, Any], cache: "_Body | None" = None) -> None:
        """What follows from the keys alone is left to `cache`, and noted in its `results`."""
        self.lines: list[str] = []
        self.results: dict[str, None] = {}
        self.indent = " " if cache else "  "
        self._constants, self._cache = constants, cache
        self._names: dict[int, str] = {}
        self._provisional: set[int] | None = set()  # symbols that were computed from stand-ins

    def add(self, line: str) -> None:
        self.lines.append(self.indent + line)

    def guard(self, form: str, operands: tuple[Any, ...]) -> None:
        self.add(f"if not ({self.fill(form, operands)}): return None")

    def end_guards(self) -> None:
        for symbol in self._provisional or ():
            del self._names[symbol]
        self._provisional = None

    def fill(self, form: str, operands: tuple[Any, ...]) -> str:
        return form.format(*map(self.text, operands))

    def assign(self, text: str) -> str:
        if text.isidentifier():
            return text
        name = f"{'v' if self._cache else 'cached'}{len(self.lines)}"
        self.add(f"{name} = {text}")
        return name

    def text(self, x: Any) -> str:
        if self._cache and is_cached(x):
            self._cache.results[name := self._cache.assign(self._cache.text(x))] = None
            return name
        if is_symbol(x):
            if id(x) not in self._names:
                self._names[id(x)] = self._compute(x)
            return self._names[id(x)]
        if any(True for _ in symbols_in(x)):
            items = "(" + "".join(f"{self.text(item)}, " for item in x) + ")"
            return items if type(x) is tuple else f"new({self.text(type(x))}, {items})"
        if x is None or type(x) in (int, bool, str):
            return repr(x)
        self._constants[name := f"constant{len(self._constants)}"] = x
        return name

    def _compute(self, symbol: Symbol) -> str:
        if self._provisional is not None and symbol._is_step:
            self._provisional.add(id(symbol))
            return self.text(symbol._value)
        text = self.fill(symbol._form, symbol._operands)
        if self._provisional and self._provisional & set(map(id, symbols_in(symbol._operands))):
            self._provisional.add(id(symbol))
        return self.assign(text)


def function(trace: Trace, result: Any) -> Callable[..., Any]:
    """Takes the trace's parameters, and gives `result`; or None, with no step, if a guard fails."""
    constants: dict[str, Any] = {"new": tuple.__new__, "cache": functools.lru_cache(256)}
    cache = _Body(constants)
    body, mixed = _Body(constants, cache), []
    for form, operands in trace.guards.values():
        if is_cached(operands):
            cache.guard(form, operands)
        elif any(map(_needs_keys, symbols_in(operands))):
            mixed.append((form, operands))
        else:
            body.guard(form, operands)
    body.add(f"if (known := prepare({', '.join(map(body.text, trace.keys))})) is None: return None")
    unpacking = len(body.lines)
    for guard in mixed:
        body.guard(*guard)
    body.end_guards()
    if trace.scope is not None:
        body.add(f"with {body.text(trace.scope)} as scoped:")
        body.indent += " "
    for step in trace.steps:
        body.text(step)
    body.add(f"return {body.text(result)}")

    results = "(" + "".join(f"{name}, " for name in cache.results) + ")"
    body.lines.insert(unpacking, f" {results} = known")
    keys = ", ".join(f"key{i}" for i in range(len(trace.keys)))
    # It runs ahead of the mixed guards, so it may be given keys that one of those would refuse. If
    # it fails, the program declines. Any error that is the call's own then comes from a new trace.
    lines = ["@cache", f"def prepare({keys}):", " try:", *cache.lines, f"  return {results}"]
    lines += [" except Exception: return None"]
    lines += [f"def traced({', '.join(trace.parameters)}):", *body.lines]
    exec(compile("\n".join(lines), "<deepselect_cupy trace>", "exec"), constants)
    traced: Callable[..., Any] = constants["traced"]
    return traced


def _needs_keys(symbol: Symbol) -> bool:
    return symbol._is_cached or any(map(_needs_keys, symbols_in(symbol._operands)))
