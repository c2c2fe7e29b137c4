"""Writes a trace as straight-line Python: see symbols.py."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .symbols import Guard, Symbol, Trace, is_cached, is_symbol, symbols_in

_FILE = "<deepselect_cupy trace>"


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

    def guard(self, guard: Guard) -> None:
        test = self.fill(guard.form, guard.operands)
        self.add(f"if not ({test}): return None  # {guard.branch!r}")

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
            every = x.items() if isinstance(x, dict) else x
            items = "(" + "".join(f"{self.text(item)}, " for item in every) + ")"
            if type(x) is tuple:
                return items
            kind = self.text(type(x))
            return f"new({kind}, {items})" if isinstance(x, tuple) else f"{kind}({items})"
        if x is None or type(x) in (int, bool, str):
            return repr(x)
        self._constants[name := f"constant{len(self._constants)}"] = x
        return name

    def _compute(self, symbol: Symbol) -> str:
        symbol._trace.check_is_running()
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
    for guard in trace.guards.values():
        if is_cached(guard.operands):
            cache.guard(guard)
        elif any(map(_needs_keys, symbols_in(guard.operands))):
            mixed.append(guard)
        else:
            body.guard(guard)
    body.add(f"if (known := prepare({', '.join(map(body.text, trace.keys))})) is None: return None")
    unpacking = len(body.lines)
    for guard in mixed:
        body.guard(guard)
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
    constants["source"], trace.has_ended = lines, True
    exec(compile("\n".join(lines), _FILE, "exec"), constants)
    traced: Callable[..., Any] = constants["traced"]
    return traced


def source(program: Callable[..., Any]) -> list[str]:
    lines: list[str] = program.__globals__["source"]
    return lines


def failed_guard(program: Callable[..., Any], *arguments: Any) -> str:
    """The line at which a program declines these arguments, as it is known to do."""
    exits, before = [], sys.getprofile()
    program.__globals__["prepare"].cache_clear()
    sys.setprofile(lambda frame, event, _: exits.append((event, frame.f_code, frame.f_lineno)))
    program(*arguments)
    sys.setprofile(before)
    lines = (source(program)[n - 1] for e, f, n in exits if (e, f.co_filename) == ("return", _FILE))
    return next(line for line in lines if "return None" in line).strip()


def _needs_keys(symbol: Symbol) -> bool:
    return symbol._is_cached or any(map(_needs_keys, symbols_in(symbol._operands)))
