"""Rewards that compare a completion with the record's answer. A completion is only ever read as text."""

import operator
import re
from dataclasses import dataclass
from fractions import Fraction

from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.core.settings import setting
from jaxformer.data.records import Record
from jaxformer.rewards.reward import Completion, Reward

_MARKED = re.compile(r"<answer>(.*?)</answer>|^#### *([^\n]*)", re.S | re.M)
_BRACES = re.compile(r"\\boxed\{|\\[\\{}]|[{}]")
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A dash after a word or a number is no sign, as in 10-12.
_NUMBER = re.compile(rf"((?<![\w)])-)?[$€£]?({_DECIMAL})([eE][-+]?\d{{1,3}}(?!\d))?(?:/(\d+))?", re.ASCII)
_LATEX = (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"), (r"\{,\}", ","), (r"\\\$", "$"), ("\N{MINUS SIGN}", "-")
# Beside these a number is only part of a value, as in \sqrt{2}, x^2, \frac{\pi}{2} and 5\pi.
_BEFORE_OPERAND = re.compile(
    r"(?:\\(?:sqrt|ln|log|sin|cos|tan)|frac(?:\{(?:[^{}]|\{[^{}]*\})*\})?\{|[√^]|(?:\\pi|π) */)[ {(]*$"
)
_AFTER_OPERAND = re.compile(r" *(?:\\pi\b|\\sqrt|[π√])|\^(?!\{?(?:\\circ|\\text|st|nd|rd|th))")
LOOK_BACK = 60  # Characters before a number in which such a sign is looked for.
MAX_DIGITS = 400


def final_answer(text: str) -> str:
    """What the last \\boxed{...}, <answer>...</answer> or line with #### holds. With none, all after any thinking."""
    text = text.rpartition("</think>")[2]
    marked = [found.span(found.lastindex or 0) for found in _MARKED.finditer(text)] + _boxes(text)
    start, end = max(marked, default=(0, len(text)))  # Of a mark within another, the inner one.
    return text[start:end].strip()


def _boxes(text: str) -> list[tuple[int, int]]:
    """The span of what each \\boxed{...} holds, however deep its braces go."""
    opened, spans = list[re.Match[str]](), list[tuple[int, int]]()
    for brace in _BRACES.finditer(text):
        if brace[0] in ("{", "\\boxed{"):
            opened.append(brace)
        elif brace[0] == "}" and opened and (opening := opened.pop())[0] != "{":
            spans.append((opening.end(), brace.start()))
    return spans


def numbers_in(text: str) -> list[Fraction | None]:
    """None stands for one that has no value of its own, such as 1/0 or the 2 of √2."""
    for pattern, plain in _LATEX:
        text = re.sub(pattern, plain, text)
    return list(map(_value, _NUMBER.finditer(text)))


def _value(found: re.Match[str]) -> Fraction | None:
    (sign, digits, exponent, divisor), text, (start, end) = found.groups(""), found.string, found.span()
    is_operand = _BEFORE_OPERAND.search(text, max(start - LOOK_BACK, 0), start) or _AFTER_OPERAND.match(text, end)
    if is_operand or len(digits + divisor) > MAX_DIGITS or (divisor and not int(divisor)):
        return None
    return Fraction(sign + digits.replace(",", "") + exponent) / int(divisor or 1)


class Answered(Reward):
    """The best of `compare` over the record's answers."""

    def compare(self, given: str, answer: str) -> float:
        raise NotImplementedError

    def check_record(self, record: Record) -> None:
        if not record["answers"]:
            raise UserError("it has no answer. Fill it in, or name its column with --config.data.fields.answers=NAME.")

    def __call__(self, record: Record, completion: Completion) -> float:
        self.check_record(record)
        return max(self.compare(final_answer(completion), final_answer(answer)) for answer in record["answers"])


@register("reward", "exact")
@dataclass(frozen=True)
class Exact(Answered):
    """1 if the final answer equals the record's, ignoring white space and a final full stop, else 0."""

    bounds = (0, 1)
    match_case: bool = setting(False, "Compare case-sensitively.")

    def compare(self, given: str, answer: str) -> float:
        first, second = (" ".join(text.removesuffix(".").split()) or text for text in (given, answer))
        return float(first == second if self.match_case else first.casefold() == second.casefold())


@register("reward", "number")
@dataclass(frozen=True)
class Number(Answered):
    """1 if the last number of the final answer is the record's, and else 0. 1,000, 1e3 and 2000/2 are equal."""

    bounds = (0, 1)
    tolerance: float = setting(0.0, "Allowed error, relative to the record's number.", minimum=0)

    def check_record(self, record: Record) -> None:
        super().check_record(record)
        for answer in record["answers"]:
            if len(found := numbers_in(final_answer(answer))) != 1 or found[0] is None:
                raise UserError(
                    f"its answer {answer[-60:]!r} is not one number. Write it with a decimal point, and alone or in"
                    " \\boxed{...}."
                )

    def compare(self, given: str, answer: str) -> float:
        found, (expected,) = numbers_in(given), numbers_in(answer)
        if not found or found[-1] is None or expected is None:
            return 0.0
        return float(abs(found[-1] - expected) <= Fraction(self.tolerance) * abs(expected))


@register("reward", "overlap")
class Overlap(Answered):
    """The fraction of character positions where the final answer matches the record's, over the longer length."""

    bounds = (0, 1)

    def compare(self, given: str, answer: str) -> float:
        return sum(map(operator.eq, given, answer)) / max(len(given), len(answer), 1)
