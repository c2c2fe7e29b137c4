"""Records one run of ordinary Python, so that it can be repeated for other numbers.

Checks and planners run once, on `Symbol`s that stand for a call's sizes, addresses and scalars.
Arithmetic on a symbol is recorded. A branch on one is taken by its present value, and recorded as
a guard. codegen.py turns the record into a function that tests the guards, then does the steps.

Code that runs on symbols needs care only for speed. Whatever needs a real number (`int`, `range`,
a hash) guards on that exact value, so that any other has to be traced anew; `apply` avoids that.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Symbol:
    """A value, and the expression that gives it. To `isinstance` it is of the value's type."""

    __slots__ = ("_form", "_is_cached", "_is_step", "_operands", "_trace", "_value")

    def __init__(self, trace: "Trace", value: Any, form: str, operands: tuple[Any, ...]) -> None:
        self._trace, self._value, self._form, self._operands = trace, value, form, operands
        self._is_step, self._is_cached = False, is_cached(operands)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._trace.expression(getattr(self._value, name), "{}." + name, self)

    def __bool__(self) -> bool:
        self._trace.guard("{}" if self._value else "not {}", self)
        return bool(self._value)

    def _pinned(self) -> Any:
        self._trace.guard("{} == {}", self, self._value)
        return self._value

    def __index__(self) -> int:
        return operator.index(self._pinned())

    def __hash__(self) -> int:
        return hash(self._pinned())

    def __repr__(self) -> str:  # for error messages, which end a trace
        return repr(self._value)

    def __str__(self) -> str:
        return str(self._value)

    def __neg__(self) -> Any:
        return self._trace.expression(-self._value, "-{}", self)

    def __abs__(self) -> Any:
        return apply(abs, self)


def _binary(name: str, sign: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, other: Any) -> Any:
        if type(other) is int and type(self._value) is int:
            if (name, other) in (("add", 0), ("mul", 1)):
                return self
            if (name, other) == ("mul", 0):
                return 0
        a, b = (other, self) if reflected else (self, other)
        return self._trace.expression(function(value_of(a), value_of(b)), f"{{}} {sign} {{}}", a, b)

    return method


_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%", "and": "&",
    "or": "|",
}  # fmt: skip
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">="}
for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Symbol, f"__{_name}__", _binary(_name, _sign))
for _name, _sign in _ARITHMETIC.items():
    setattr(Symbol, f"__r{_name}__", _binary(_name, _sign, reflected=True))


def is_symbol(x: Any) -> bool:
    return type(x) is Symbol


def symbols_in(x: Any) -> Iterator[Symbol]:
    if is_symbol(x):
        yield x
    elif isinstance(x, tuple):
        for item in x:
            yield from symbols_in(item)


def is_cached(x: Any) -> bool:
    """Whether it has symbols, all of which follow from a trace's keys."""
    return {symbol._is_cached for symbol in symbols_in(x)} == {True}


def value_of(x: Any) -> Any:
    """The present value of a symbol, or of a tuple that holds some. It records no guard."""
    if is_symbol(x):
        return x._value
    return tuple.__new__(type(x), map(value_of, x)) if isinstance(x, tuple) else x


def apply(function: Callable[P, T], *arguments: P.args, **_: P.kwargs) -> T:
    """Calls a pure function. If any argument is a symbol, so is the result. Nothing is pinned."""
    value = function(*value_of(arguments), **_)
    for symbol in symbols_in(arguments):
        made: T = symbol._trace.expression(value, _call_form(arguments), function, *arguments)
        return made
    return value


def _call_form(arguments: tuple[Any, ...]) -> str:
    return "{}(" + ", ".join(["{}"] * len(arguments)) + ")"


def _identity(x: Any) -> Any:
    """A key for what `x` is, which neither pins a symbol nor takes 1 for True."""
    if not is_symbol(x) and isinstance(x, tuple):
        return type(x), *map(_identity, x)
    return (x,) if type(x) is int else id(x)


class Trace:
    """The guards and the steps of one run. A form is Python with a {} for each operand."""

    def __init__(self) -> None:
        self.parameters: list[str] = []
        self.keys: list[Symbol] = []
        self.guards: dict[Any, tuple[str, tuple[Any, ...]]] = {}
        self.steps: list[Symbol] = []
        self.scope: Symbol | None = None
        self._expressions: dict[Any, Symbol] = {}

    def parameter(self, name: str, value: Any) -> Any:
        self.parameters.append(name)
        return self.expression(value, name)

    def expression(self, value: Any, form: str, *operands: Any) -> Any:
        key = form, _identity(operands)
        if key not in self._expressions:
            self._expressions[key] = Symbol(self, value, form, operands)
        return self._expressions[key]

    def item(self, symbol: Any, key: int | str) -> Any:
        return self.expression(symbol._value[key], f"{{}}[{key!r}]", symbol)

    def key(self, symbol: Symbol) -> Any:
        """The same value, as one that tends to recur. What follows from keys alone is cached."""
        made = Symbol(self, symbol._value, f"key{len(self.keys)}", ())
        made._is_cached = True
        self.keys.append(symbol)
        return made

    def guard(self, form: str, *operands: Any) -> None:
        self.guards.setdefault((form, _identity(operands)), (form, operands))

    def _effect(self, stand_in: Any, form: str, *operands: Any) -> Symbol:
        made = Symbol(self, stand_in, form, operands)
        made._is_step, made._is_cached = True, False
        return made

    def step(self, function: Callable[..., Any], *arguments: Any, stand_in: Any = None) -> Any:
        """A call with an effect, which does not happen now. Guards see `stand_in` as its result."""
        self.steps.append(self._effect(stand_in, _call_form(arguments), function, *arguments))
        return self.steps[-1]

    def scoped(self, stand_in: Any) -> Any:
        """What the context manager of `enclose` will yield."""
        return self._effect(stand_in, "scoped")

    def enclose(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Has all steps run within the context manager that this call makes."""
        self.scope = self._effect(None, _call_form(arguments), function, *arguments)
