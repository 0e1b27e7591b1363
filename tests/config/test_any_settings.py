"""core builds, checks and records any dataclass of settings. This one shares no section with jaxformer's."""

from dataclasses import dataclass, field

import pytest

from jaxformer import UserError
from jaxformer.core import record
from jaxformer.core.settings import all_fields, choice, chosen_options, setting
from jaxformer.core.validate import build, typed_fields
from jaxformer.layers.activations import Activation


@dataclass(frozen=True)
class Oven:
    degrees: int = setting(180, minimum=0, known_as=("temperature",))
    fan: str = setting("auto", automatic="auto", former_default="off")
    timer: int = setting(0, execution=True, decides_if="switches_off")
    switches_off: bool = False
    curves: tuple[Activation, ...] = choice("activation", (), "")


@dataclass(frozen=True)
class Kitchen:
    oven: Oven = field(default_factory=Oven)


def kitchen(**oven):
    return build(Kitchen, typed_fields({"oven": oven}, dict(all_fields(Kitchen))))


def test_text_becomes_typed_values_and_options_and_comes_back_as_it_was():
    built = kitchen(degrees="2e2", curves="relu,gelu")
    assert built.oven.degrees == 200
    assert [option.option_name for option in chosen_options(built)] == ["relu", "gelu"]
    assert record.identity(built) == {"oven.degrees": 200, "oven.curves": ["relu", "gelu"]}
    assert build(Kitchen, record.to_flat(built)) == built


@pytest.mark.parametrize(
    ("oven", "words"),
    [
        ({"temperatur": 1}, "Did you mean oven.degrees"),
        ({"degrees": -1}, "at least 0"),
        ({"curves": "x"}, "called 'x'"),
    ],
)
def test_a_mistake_is_named(oven, words):
    with pytest.raises(UserError, match=words):
        kitchen(**oven)


def test_fields_say_what_names_a_run_and_what_counts_as_a_change():
    assert record.identity(kitchen(fan="off", timer=5)) == {}
    assert record.identity(kitchen(timer=5, switches_off=True)) == {"oven.timer": 5, "oven.switches_off": True}
    assert record.changes({"oven.fan": "on"}, kitchen()) == {}
    assert record.changes({"oven.fan": "on"}, kitchen(fan="off")) == {"oven.fan": ("on", "off")}
