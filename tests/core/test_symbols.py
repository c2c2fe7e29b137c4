import contextlib

import pytest

from deepselect_cupy._core import codegen
from deepselect_cupy._core.symbols import Trace, apply


def traced(function, *values, keys=0):
    """The first `keys` values are cached."""
    trace = Trace()
    symbols = [trace.parameter(f"x{i}", value) for i, value in enumerate(values)]
    symbols[:keys] = map(trace.key, symbols[:keys])
    return codegen.function(trace, function(trace, *symbols))


@pytest.mark.parametrize("keys", [0, 1, 2])
def test_a_trace_agrees_with_its_source_or_declines(keys):
    def source(_, a, b):
        return (min(a, 3 * b) - -b // 2, 7 - a) if a % 2 and b != 5 else (a | b, abs(a) * 0)

    served = 0
    for first in [(1, 2), (9, 2), (4, 5), (3, 5)]:
        function = traced(source, *first, keys=keys)
        for pair in [(a, b) for a in range(-4, 12) for b in range(-3, 8)]:
            assert function(*pair) in (None, source(None, *pair))
            served += function(*pair) is not None
    assert served == 16 * 11


def test_a_real_number_pins_and_apply_does_not():
    pinned = traced(lambda _, n: len(range(n)), 3)
    free = traced(lambda _, n: apply(lambda n: len(range(n)), n), 3)
    assert (pinned(3), pinned(4), free(4)) == (3, None, 4)


def test_what_follows_from_keys_is_computed_once():
    calls = []
    function = traced(lambda _, a, b: apply(lambda a: calls.append(a) or a, a) + b, 1, 2, keys=1)
    assert [function(5, b) for b in (1, 2, 3)] == [6, 7, 8] and calls == [1, 5]


def test_a_program_declines_where_its_cached_part_assumes_a_failed_guard():
    def source(_, size, address):
        return size if (size | address) % 2 else apply(lambda size: 8 // (1 - size % 2), size)

    function = traced(source, 4, 16, keys=1)
    assert (function(6, 16), function(5, 16), function(6, 17)) == (8, None, None)


def test_steps_follow_all_guards_and_see_real_results():
    log = []

    def source(trace, n):
        address = trace.step(lambda n: log.append(n) or 32 * n, n, stand_in=64) + trace.scoped(0)
        trace.enclose(contextlib.nullcontext, 1000)
        return (address + n) % 8 == 0 and n > 0 and address + n

    def guarded(trace, n):
        return source(trace, n) or -1

    function = traced(guarded, 8)
    assert (function(-8), function(9), log) == (None, None, [])
    assert (function(16), log) == (1000 + 33 * 16, [16])


@pytest.mark.parametrize("keys", [0, 1])
@pytest.mark.parametrize(
    "source",
    [
        lambda _, n: apply(round, 12.3456, ndigits=n),
        lambda _, n: apply(sum, [1, n]),
        lambda _, n: apply(lambda own: own["a"][0] * own["b"], {"a": [n], "b": 3}),
        lambda _, n: ([n, 5], {"n": (n,)}),
    ],
)
def test_symbols_are_followed_into_keywords_lists_and_dicts(source, keys):
    assert traced(source, 1, keys=keys)(2) == source(None, 2) != source(None, 1)


def test_a_list_counts_as_it_was_when_it_was_passed():
    def source(_, n):
        first = apply(sum, items := [n])
        items.append(n)
        return first, apply(sum, items)

    assert traced(source, 1)(2) == (2, 4)


@pytest.mark.parametrize("text", [lambda n: f"{n}", lambda n: f"{n!r}", str])
def test_text_pins_its_symbol(text):
    function = traced(lambda _, n: text(n), 1)
    assert (function(1), function(2)) == ("1", None)


def test_a_symbol_in_a_closure_raises():
    function = traced(lambda trace, n: trace.step(lambda: n + 1), 1)
    with pytest.raises(RuntimeError, match="used after its trace"):
        function(2)
