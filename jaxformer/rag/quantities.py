"""The amounts that an English sentence states, in common units, so that "two weeks" and "14 days" compare."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
    " eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_WORDS = {word: place for place, word in enumerate(_SMALL)} | {word: 20 + 10 * at for at, word in enumerate(_TENS)}
_FACTORS = {"hundred": 100, "thousand": 1e3, "million": 1e6, "billion": 1e9}
_CURRENCIES = {"dollar": "$", "usd": "$", "pound": "£", "gbp": "£", "p": "£", "pence": "£", "euro": "€", "eur": "€"}
_DAYS = {"minute": 1 / 1440, "hour": 1 / 24, "day": 1, "week": 7, "fortnight": 14, "month": 30.4375}
_DAYS |= {"quarter": 91.3125, "year": 365.25}
_UNITS = {name: ("time", days) for name, days in _DAYS.items()}
_UNITS |= dict.fromkeys(("$", "£", "€", "dollar", "pound", "euro", "usd", "gbp", "eur"), ("money", 1))
_UNITS |= dict.fromkeys(("cent", "p", "pence"), ("money", 0.01)) | dict.fromkeys(("%", "percent"), ("share", 1))
_UNITS |= {"km": ("distance", 1), "kilometre": ("distance", 1), "kilometer": ("distance", 1)}
_UNITS |= {"mile": ("distance", 1.609), "kg": ("mass", 1), "kilogram": ("mass", 1), "lb": ("mass", 0.4536)}

_WORD = rf"(?:{'|'.join(_WORDS)})\b"
_FACTOR = rf"(?:{'|'.join(_FACTORS)})\b"
_PERIOD, _PER = "|".join(_DAYS), r"\b(?:an?|per|each|every) "
_AMOUNT = re.compile(
    rf"(?P<sign>[$£€])? ?(?<![\w.,])(?P<number>(?:\d{{1,15}}(?:,\d{{3}}){{0,4}}(?:\.\d{{1,6}})?|{_WORD})"
    rf"(?:[ -](?:{_FACTOR}(?: and(?= {_WORD}))?|(?<![\d][ -]){_WORD})){{0,8}})(?P<half> and a half)?\)?[ -]?"
    r"(?P<working>(?:working|business) )?(?:(?:calendar|consecutive|paid|unpaid|unused|full|extra|free) )*"
    rf"(?P<unit>%|per ?cent\b|(?!{_PER})[^\W\d]+)?(?:[^.;\d]{{0,30}}?{_PER}(?P<per>{_PERIOD})\b)?"
)
_IN_WORDS = (
    (re.compile(r"([$£€] ?[\d.]+)k\b"), r"\1 thousand"),
    (re.compile(r"([$£€] ?[\d.]+)m\b"), r"\1 million"),
    (re.compile(rf"\b{_WORD}(?:[ -]{_WORD})? \((\d+)\)"), r"\1"),  # "five (5) days"
    (re.compile(rf"\b(for|within|after|least|than|to|of) an? (?=(?:{_PERIOD})\b)"), r"\1 one "),
)


class Amount(NamedTuple):
    kind: str  # "time", "money", "share", "distance", "mass", "", or the word that it counts.
    values: tuple[float, ...]  # Each that it may stand for: 5 working days are 5 days, or a week.
    unit: str  # A currency's sign, or the word.
    period: float | None = None  # In days, if it is so much a month or a year.


def amounts(text: str) -> Iterator[Amount]:
    text = text.casefold()
    for pattern, plain in _IN_WORDS:
        text = pattern.sub(plain, text)
    for found in _AMOUNT.finditer(text):
        word = (found["sign"] or found["unit"] or "").replace(" ", "").removesuffix("s")
        kind, size = _UNITS.get(word, (word, 1))
        values = [size * (_value(found["number"]) + 0.5 * bool(found["half"]))]
        values += [values[0] * 7 / 5] if found["working"] else []
        yield Amount(kind, tuple(values), _CURRENCIES.get(word, word), _DAYS.get(found["per"]))
        if word == "pound":
            yield Amount("mass", (values[0] * _UNITS["lb"][1],), "lb")


def _value(number: str) -> float:
    total, part = 0.0, 0.0
    for word in re.findall(r"[\d.]+|\w+", number.replace(",", "")):
        if word == "hundred":
            part *= 100
        elif word in _FACTORS:
            total, part = total + part * _FACTORS[word], 0
        elif word != "and":
            part += _WORDS[word] if word in _WORDS else float(word)
    return total + part


def differ(first: str, second: str) -> bool:
    """Whether each has an amount of some kind that the other lacks. One that only says more does not differ."""
    by_kind = [defaultdict[str, list[Amount]](list) for _ in range(2)]
    for of_text, text in zip(by_kind, (first, second), strict=True):
        for amount in amounts(text):
            of_text[amount.kind].append(amount)
    pairs = [(by_kind[0][kind], by_kind[1][kind]) for kind in by_kind[0].keys() & by_kind[1].keys()]
    return any(_has_other(ours, theirs) and _has_other(theirs, ours) for ours, theirs in pairs)


def _has_other(ours: list[Amount], theirs: list[Amount]) -> bool:
    return not all(any(_are_equal(each, other) for other in theirs) for each in ours)


def _are_equal(first: Amount, second: Amount) -> bool:
    """Months and years have no one length, and units are converted roughly."""
    if first.unit != second.unit and {first.unit, second.unit} <= set(_CURRENCIES.values()):
        return False
    factor = first.period / second.period if first.period and second.period else 1
    tolerance = 0.015 if (first.unit != second.unit and first.kind != "money") or factor != 1 else 1e-9
    return any(math.isclose(a, b * factor, rel_tol=tolerance) for a in first.values for b in second.values)
