"""Single values: from command-line text to Python, and from Python to a field's type and limits."""

import ast
import contextlib
import json
import math
import numbers
import operator
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from jaxformer.core.errors import UserError
from jaxformer.core.settings import Field

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_LIMITS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text", dict: "a dict"}


def split_commas(text: str) -> list[str]:
    """Splits at the commas that lie outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def literal(text: str) -> Any:
    """The number, truth value, list or dict that text spells, or else the text itself."""
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    for parse in (int, float, json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def from_text(text: str, annotation: Any) -> Any:
    """Reads command-line text as the field's type, so that `position=none` is a name and `window=none` is None."""
    inner, optional = _without_none(annotation)
    if optional and text.strip().lower() in ("none", "null", ""):
        return None
    if inner is str or typing.get_origin(inner) is Literal:
        return text
    if typing.get_origin(inner) is tuple:
        if typing.get_args(inner)[0] is str and os.path.exists(text):
            return (text,)
        body = text.strip()
        if body.lower() in ("none", "null"):
            return ()
        if body[:1] + body[-1:] in ("[]", "()"):
            body = body[1:-1]
        return tuple(from_text(part.strip("'\""), typing.get_args(inner)[0]) for part in split_commas(body) if part)
    return literal(text)


def verbatim_entries(text: str) -> tuple[str, ...]:
    """A list in brackets, or entries between commas with their white space. In those, \\n spells a line break."""
    if isinstance(listed := literal(text), list | tuple) and all(isinstance(entry, str) for entry in listed):
        return tuple(listed)
    text = text.replace("\\n", "\n")
    if text.lower() in ("", "none", "null") or ("," in text and text[0] + text[-1] in ("[]", "()")):
        return from_text(text, tuple[str, ...])
    return tuple(parts) if all(parts := text.split(",")) else (text,)


def checked(value: Any, field: Field, path: str) -> Any:
    """The value in the field's type, or an error that says what the field takes."""
    try:
        value = _convert(value, field.type)
    except (TypeError, OverflowError):
        raise UserError(f"{path} must be {describe(field.type)}, but it is {value!r}.") from None
    for name, (holds, words) in _LIMITS.items():
        limit = getattr(field, name)
        for number in value if isinstance(value, tuple) else (value,):
            if limit is not None and number is not None and not holds(number, limit):
                raise UserError(f"{path} must be {words} {limit}, but it is {number}.")
    return value


def describe(annotation: Any) -> str:
    """A field's type in words, as in "a whole number or None"."""
    inner, optional = _without_none(annotation)
    if typing.get_origin(inner) is Literal:
        words = "one of " + ", ".join(map(str, typing.get_args(inner)))
    elif typing.get_origin(inner) is tuple:
        words = f"a list, each entry {describe(typing.get_args(inner)[0])}"
    else:
        words = _TYPE_NAMES.get(inner, "a number, text, a truth value or a tuple[X, ...] of them")
    return f"{words} or None" if optional else words


def _without_none(annotation: Any) -> tuple[Any, bool]:
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType) and len(members) == 2 and type(None) in members:
        return next(member for member in members if member is not type(None)), True
    return annotation, False


def _convert(value: Any, annotation: Any) -> Any:
    inner, optional = _without_none(annotation)
    if value is None and (optional or inner is dict):
        return None
    if typing.get_origin(inner) is tuple:
        several = isinstance(value, Iterable) and not isinstance(value, str | Mapping | set)
        items = () if value is None else value if several else (value,)
        return tuple(_convert(item, typing.get_args(inner)[0]) for item in items)
    if typing.get_origin(inner) is Literal and value in typing.get_args(inner):
        return value
    if inner in (bool, dict) and isinstance(value, inner):
        return value
    if inner is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if is_number and (inner is float or (inner is int and value == int(value))):
        return inner(value)
    raise TypeError
