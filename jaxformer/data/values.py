"""A field's value in one form, however its file spells it. A bad one raises ValueError with the rest of a sentence."""

import base64
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from jaxformer.data.cells import TableCell, spelt
from jaxformer.data.label_lists import SEPARATORS, SEVERAL, split_labels
from jaxformer.data.messages import messages_of, turns_of

Record = dict[str, Any]
Holds = Literal[
    "text",
    "references",
    "words",
    "tags",
    "label",
    "class",
    "classes",
    "number",
    "place",
    "answers",
    "texts",
    "any",
    "parted",
    "turns",
    "chat",
    "file",
    "captions",
    "seconds",
    "record",  # The whole of it, with every column.
]
EMBEDDED = "data:;base64,"  # Before a file's content, in the place of its name.


def value_of(
    holds: Holds, value: Any, earlier: Record, ids: bool, folder: str | None, separators: str = SEPARATORS
) -> Any:
    """`earlier` are the record's fields so far. With `ids`, a text may be token ids. Files' names start at `folder`."""
    match holds:
        case "text":
            return _text(value, ids)
        case "references":
            return _text(value[0] if isinstance(value, list) and value and isinstance(value[0], str) else value, ids)
        case "tags":
            return _tags(value, earlier["tokens"])
        case "answers":
            return _answers(value, earlier["context"], earlier.get("answer_start"))
        case "classes":
            return _classes(value, separators)
        case "file":
            return _file(value, folder)
    return _ALONE[holds](value)


def _wrong(value: Any, expected: str) -> ValueError:
    return ValueError(f"must hold {expected}, but it holds {str(value)[:40]!r}.")


def _is_blank(value: Any) -> bool:
    return value is None or not str(value).strip()


def _text(value: Any, ids: bool) -> str:
    if ids and isinstance(value, list):
        return " ".join(map(repr, value))
    if isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
        return " ".join(sentence.strip() for sentence in value)
    if value is not None and not isinstance(value, str):
        hint = " For token ids, set tokenizer.kind=ids." if isinstance(value, list) else ""
        if isinstance(value, Mapping) and value:
            hint = f" In data.fields, name a field inside it with a dot, as in NAME.{next(iter(value))}."
        raise ValueError(f"{_wrong(value, 'text')}{hint}")
    return value or ""


def _squad_answers(value: Any) -> Any:
    """Parses a text that holds SQuAD's answers. Any other text is kept, even if it looks like an object."""
    found = spelt(value)
    objects = found if isinstance(found, list) else [found]
    return found if all(isinstance(each, Mapping) and "text" in each for each in objects) else value


def _texts(value: Any) -> list[str]:
    """One text or several, also as SQuAD lists its answers."""
    if isinstance(value, TableCell):
        value = spelt(value) if re.match(r"""\s*\[\s*['"]""", value) else _squad_answers(value)
    value = value.get("text", value) if isinstance(value, Mapping) else value
    texts = [
        each.get("text") if isinstance(each, Mapping) else each
        for each in (value if isinstance(value, list) else [value])
    ]
    if not all(isinstance(text, str | int | float) and str(text).strip() for text in texts):
        raise _wrong(value, "a text or a list of texts")
    return list(map(str, texts))


def listed_texts(value: Any) -> list[str]:
    """Like `_texts`, but the list may be empty."""
    value = listed if isinstance(listed := spelt(value), list) else _squad_answers(value)
    value = value.get("text", value) if isinstance(value, Mapping) else value
    if isinstance(value, list):  # As VQA lists its answers.
        value = [each.get("answer", each) if isinstance(each, Mapping) else each for each in value]
    return [] if _is_blank(value) else _texts(value)


def _parted(value: Any) -> list[str]:
    """A list of texts. A table's cell is split at semicolons, and any other text stays whole."""
    if isinstance(value, TableCell) and not value.startswith(("[", "{")):
        value = [each.strip() for each in value.split(";") if each.strip()]
    return listed_texts(value)


def _file(value: Any, folder: str | None) -> str:
    """A name, or the content: as bytes or as Hugging Face's data sets hold it."""
    value = value.get("bytes") or value.get("path") if isinstance(value, Mapping) else value
    if isinstance(value, bytes):
        return EMBEDDED + base64.b64encode(value).decode()
    if (
        not isinstance(value, str)
        or _is_blank(value)
        or "\0" in value
        or value.startswith(("http:", "https:", "data:"))
    ):
        raise _wrong(value, "the name of a file on a disk or in a bucket")
    name = value.strip().replace("\\", "/")
    return name if not folder or name.startswith(("/", "~/")) or "://" in name else f"{folder}/{name}"


def _words(value: Any) -> list[str]:
    if isinstance(value, str):  # A table's cell: a list, or words between spaces.
        value = listed if isinstance(listed := spelt(value), list) else value.split()
    if not isinstance(value, list):
        raise _wrong(value, "a list")
    return [word if isinstance(word, str) else _label(word) for word in value]


def _tags(value: Any, words: list[str]) -> list[str]:
    tags = list(map(_label, _words(value)))
    if len(tags) != len(words):
        raise ValueError(f"has {len(tags)} tags for {len(words)} words.")
    return tags


def _label(value: Any) -> str:
    label = str(value).strip()
    if value is None or isinstance(value, list | dict) or label in ("", "nan", "NaN"):
        raise _wrong(value, "one label")
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", label)  # Spreadsheets and data frames turn 1 into 1.0.


def _class(value: Any) -> str:
    """A label, or nothing if the record has none."""
    if isinstance(value, list):
        raise ValueError(f"{_wrong(value, 'one label')} {SEVERAL}")
    return "" if _is_blank(value) or str(value).strip().casefold() == "nan" else _label(value)


def _classes(value: Any, separators: str) -> list[str] | str:
    """Any number of labels, so a blank cell says that none applies. A null gives "", the mark of no annotation."""
    if value is None or str(value).strip().casefold() == "nan":
        return ""
    if not isinstance(listed := spelt(value), list):
        listed = split_labels(value, separators) if isinstance(value, str) else [value]
    labels = [_label(int(each) if isinstance(each, bool) else each) for each in listed]
    if set(labels) <= {"0", "1"} and len(labels) > 2:  # A flag for each label, as transformers takes them.
        return [str(place) for place, flag in enumerate(labels) if flag == "1"]
    if labels in (["0", "0"], ["1", "1"]):
        raise ValueError("holds two flags, which cannot be told from two labels. List the labels that apply.")
    return sorted(set(labels))


def _number(value: Any) -> float:
    text = str(int(value) if isinstance(value, bool) else value).strip()
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"holds {text}, whose comma may mark decimals or thousands. Write decimals with a point.")
    try:
        number = float(text if "." in text else text.replace(",", ".", 1))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise _wrong(value, "a number")
    return number


def _whole(value: Any) -> int:
    try:
        if (number := _number(value)).is_integer():
            return int(number)
    except ValueError:
        pass
    raise _wrong(value, "a whole number")


def _answers(value: Any, context: str, start: int | None) -> list[list[int]]:
    """Each answer's first and one past its last character in the context. None at all means unanswerable."""
    if isinstance(value, str) and value not in context:
        value = _squad_answers(value)
    if isinstance(value, str):
        if start is None:  # The first place where it is no part of a longer word.
            whole = re.search(rf"(?<!\w){re.escape(value)}(?!\w)", context)
            start = whole.start() if whole else context.find(value)
        pairs = [(value, start)] if value.strip() else []
    else:
        try:
            if isinstance(value, Mapping):
                pairs = list(zip(value["text"], map(_whole, value["answer_start"]), strict=True))
            else:
                pairs = [(answer["text"], _whole(answer["answer_start"])) for answer in value or ()]
        except (KeyError, TypeError, ValueError):
            raise _wrong(value, 'a list such as [{"text": "...", "answer_start": 0}]') from None
    for text, at in pairs:
        if not (isinstance(text, str) and text.strip() and at >= 0 and context.startswith(text, at)):
            where = f" at character {at}" if at != -1 else ""
            raise ValueError(f"has the answer {text!r}, which the context does not have{where}.")
    return [[at + len(text) - len(text.lstrip()), at + len(text.rstrip())] for text, at in pairs]


_ALONE: dict[Holds, Callable[[Any], Any]] = {
    "any": lambda value: value,
    "parted": _parted,
    "texts": _texts,
    "captions": listed_texts,
    "words": _words,
    "label": _label,
    "class": _class,
    "number": _number,
    "place": lambda value: None if _is_blank(value) else _whole(value),
    "seconds": lambda value: None if _is_blank(value) else _number(value),
    "turns": turns_of,
    "chat": lambda value: messages_of(spelt(value)) if value else [],
}
