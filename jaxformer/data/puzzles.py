"""A data source of small generated problems, each with a prompt and one right answer."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from jaxformer.core.errors import UserError, suggestion
from jaxformer.core.registry import register
from jaxformer.data.config import DataSections
from jaxformer.data.sources import Part, Source

MAX_DIGITS, MAX_RECORDS = 18, 10_000


def _add(digits: str) -> tuple[str, str]:
    first, second = int(digits[: len(digits) // 2]), int(digits[len(digits) // 2 :])
    return f"What is {first} + {second}?", str(first + second)


PUZZLES: dict[str, Callable[[str], tuple[str, str]]] = {
    "reverse": lambda digits: (f"{digits}=", digits[::-1]),
    "sort": lambda digits: (f"{digits}=", "".join(sorted(digits))),
    "add": _add,
}


@register("source", "puzzles")
class Puzzles(Source):
    """puzzles:NAME-DIGITS, such as puzzles:reverse-4: up to 10,000 different problems, which need no download."""

    def parts(self, argument: str, config: DataSections) -> list[Part]:
        name, _, size = argument.partition("-")
        if name not in PUZZLES or not (size.isdecimal() and 2 <= int(size) <= MAX_DIGITS):
            raise UserError(
                f"puzzles:{argument} must be NAME-DIGITS, with one of {', '.join(PUZZLES)} and 2 to {MAX_DIGITS}"
                f" digits, as in puzzles:reverse-4.{suggestion(name, PUZZLES) if name not in PUZZLES else ''}"
            )
        return [Part(argument, partial(_read, name, int(size)))]


def _read(name: str, size: int) -> Iterator[dict[str, str]]:
    # The legacy generator's stream is the one that NumPy keeps the same in every version.
    drawn = np.random.RandomState(size).randint(10**size, size=20 * MAX_RECORDS, dtype=np.int64)
    for number in list(dict.fromkeys(drawn.tolist()))[:MAX_RECORDS]:
        yield dict(zip(("prompt", "answer"), PUZZLES[name](f"{number:0{size}}"), strict=True))
