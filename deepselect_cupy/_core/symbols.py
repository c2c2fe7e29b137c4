"""Records one run of ordinary Python, so that it can be repeated for other numbers.

Checks and planners run once, on `Symbol`s that stand for a call's sizes, addresses and scalars.
Arithmetic on a symbol is recorded. A branch on one is taken by its present value, and recorded as
a guard. codegen.py turns the record into a function that tests the guards, then does the steps.

Code that runs on symbols needs care only for speed. Whatever needs a real number (`int`, `range`,
a hash, an f-string) guards on that exact value, so that any other value has to be traced anew;
`apply` avoids that. Tuples, lists and dicts may hold symbols. A symbol that hides in any other
object, such as a closure, raises when the program uses it.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Symbol:
    """A value, and the expression that gives it. To `isinstance` it is of the value's type."""

    __slots__ = ("_form", "_is_cached", "_is_step", "_operands", "_trace", "_value")

    def __init__(self, trace: "Trace", value: Any, form: str, operands: tuple[Any, ...]) -> None:
        self._trace, self._value, self._form = trace, value, form
        self._operands = substituted(operands, lambda symbol: symbol)  # a list may yet change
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

    def __repr__(self) -> str:
        return repr(self._pinned())

    def __str__(self) -> str:
        return str(self._pinned())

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
    elif isinstance(x, tuple | list | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from symbols_in(item)


def substituted(x: Any, function: Callable[[Symbol], Any]) -> Any:
    """A copy of `x` with the function's result in place of each symbol."""
    if is_symbol(x):
        return function(x)
    if isinstance(x, dict):
        return {name: substituted(item, function) for name, item in x.items()}
    if not isinstance(x, tuple | list):
        return x
    items = [substituted(item, function) for item in x]
    return tuple.__new__(type(x), items) if isinstance(x, tuple) else items


def is_cached(x: Any) -> bool:
    """Whether it has symbols, all of which follow from a trace's keys."""
    return {symbol._is_cached for symbol in symbols_in(x)} == {True}


def value_of(x: Any) -> Any:
    """The present value of a symbol, or of a container that holds some. It records no guard."""
    return x._value if is_symbol(x) else substituted(x, value_of)


def apply(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Calls a pure function. If any argument has a symbol, the result is one. Nothing is pinned."""
    made: T = function(*value_of(arguments), **value_of(keywords))
    if (symbol := next(symbols_in((arguments, keywords)), None)) is not None:
        form = _call_form(arguments, keywords)
        made = symbol._trace.expression(made, form, function, *arguments, *keywords.values())
    return made


def _call_form(arguments: tuple[Any, ...], keywords: Iterable[str] = ()) -> str:
    return "{}(" + ", ".join(["{}"] * len(arguments) + [name + "={}" for name in keywords]) + ")"


def _identity(x: Any) -> Any:
    """A key for what `x` is, which neither pins a symbol nor takes 1 for True."""
    if not is_symbol(x) and isinstance(x, tuple | list | dict):
        return type(x), *map(_identity, x.items() if isinstance(x, dict) else x)
    return (x,) if type(x) in (int, str) else id(x)


class Guard(NamedTuple):
    form: str
    operands: tuple[Any, ...]
    branch: str  # the file and line that asked


class Trace:
    """The guards and the steps of one run. A form is Python with a {} for each operand."""

    def __init__(self) -> None:
        self.parameters: list[str] = []
        self.keys: list[Symbol] = []
        self.guards: dict[Any, Guard] = {}
        self.steps: list[Symbol] = []
        self.scope: Any = None
        self.has_ended = False
        self._expressions: dict[Any, Symbol] = {}

    def check_is_running(self) -> None:
        if self.has_ended:
            raise RuntimeError(
                "a symbol was used after its trace; pass it in a tuple, a list or a dict"
            )

    def parameter(self, name: str, value: Any) -> Any:
        self.parameters.append(name)
        return self.expression(value, name)

    def expression(self, value: Any, form: str, *operands: Any) -> Any:
        self.check_is_running()
        key = form, _identity(operands)
        if key not in self._expressions:
            self._expressions[key] = Symbol(self, value, form, operands)
        return self._expressions[key]

    def item(self, symbol: Any, key: int | str) -> Any:
        return self.expression(symbol._value[key], f"{{}}[{key!r}]", symbol)

    def key(self, symbol: Symbol) -> Any:
        """Marks a value as one that tends to recur. What follows from such keys alone is cached."""
        made = Symbol(self, symbol._value, f"key{len(self.keys)}", ())
        made._is_cached = True
        self.keys.append(symbol)
        return made

    def guard(self, form: str, *operands: Any) -> None:
        self.check_is_running()
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename == __file__:
            frame = frame.f_back
        branch = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self.guards.setdefault((form, _identity(operands)), Guard(form, operands, branch))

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


class Untraced(Trace):
    """Makes no symbols and records nothing, so that the same code runs on plain numbers.

    A first run takes no step, and only makes the `scope`. A second is told what that yields, and
    takes each step at once.
    """

    def __init__(self, *scoped: Any) -> None:
        super().__init__()
        self._scoped = scoped

    def expression(self, value: Any, form: str, *operands: Any) -> Any:
        return value

    def item(self, symbol: Any, key: int | str) -> Any:
        return symbol[key]

    def key(self, symbol: Symbol) -> Any:
        return symbol

    def step(self, function: Callable[..., Any], *arguments: Any, stand_in: Any = None) -> Any:
        return function(*arguments) if self._scoped else stand_in

    def scoped(self, stand_in: Any) -> Any:
        return self._scoped[0] if self._scoped else stand_in

    def enclose(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.scope = function(*arguments)
