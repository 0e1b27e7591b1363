"""The public functions, config fields and flags may grow, and never change."""

import interface
import pytest


def test_nothing_that_was_promised_has_gone_or_changed():
    promised = interface.promised()
    assert len(promised) > 1000
    broken = interface.broken(promised, interface.current())
    assert not broken, "Users' code relies on these lines of tests/interface.txt:\n" + "\n".join(broken)


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: 0, True),
        (lambda a, b=1, d=3: 0, True),
        (lambda a=0, b=1, *, d=3: 0, True),
        (lambda a, c=2, b=1, *, d=3: 0, False),
        (lambda a, b=2, *, d=3: 0, False),
        (lambda a, *, b=1, d=3: 0, False),
        (lambda a, b=1, *, d=3, e: 0, False),
        (lambda a, b=1: 0, False),
        (lambda z, b=1, *, d=3: 0, False),
    ],
)
def test_only_a_change_that_can_break_a_call_counts(later, is_compatible):
    before = set(interface.of_function("f", lambda a, b=1, *, d=3: 0))
    assert (not interface.broken(before, set(interface.of_function("f", later)))) == is_compatible
