"""Outputs that follow a JSON Schema or a regular expression. llguidance masks tokens, and another library checks."""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from jaxformer import storage
from jaxformer.core.errors import UserError, from_extra
from jaxformer.data.json_files import parsed
from jaxformer.inference.config import DecodeConfig
from jaxformer.tokenization.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 2**24
# With free white space, a small model can generate it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
Check = Callable[[str], Any]  # Gives an output's value, or raises ValueError.


class Constraint:
    """Where one output stands in the grammar."""

    def __init__(self, matcher: Any, check: Check, size: int) -> None:
        self._matcher, self._check, self._size = matcher, check, size

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._check, self._size)

    def allowed(self) -> np.ndarray:
        """The tokens that may come next. After an error, such as a character that no token has, only the end may."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._size, bitorder="little").astype(bool)

    def consume(self, tokens: Sequence[int]) -> bool:
        """Moves past these tokens, and says whether the output is now complete."""
        self._matcher.consume_tokens(tokens)
        return self._matcher.is_stopped()

    def verdict(self, text: str, finished: bool) -> dict[str, Any]:
        if not finished:
            return {"valid": False, "error": "It was cut short."}
        try:
            return {"valid": True, "value": self._check(text)}
        except ValueError as error:
            cause = self._matcher.get_error().partition("\n")[0] or str(error)
            return {"valid": False, "stop_reason": "invalid", "error": cause}


def constraint_of(settings: DecodeConfig, tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> Constraint | None:
    """The constraint at the start of an output, if the settings have a schema or a regex."""
    if not (settings.schema or settings.regex):
        return None
    llguidance = from_extra("llguidance", "constrained")
    matcher = llguidance.LLMatcher
    if settings.schema:
        schema = read_schema(settings.schema)
        check, grammar = schema_check(schema), matcher.grammar_from_json_schema(json.dumps(schema), defaults=_SPACING)
    else:
        pattern = re.sub(r"^\^|(?<!\\)\$$", "", settings.regex or "")  # It always matches whole.
        # Left to Unicode, \d would let a model generate the digits of any script.
        check, grammar = _regex_check(pattern), f"start: /{llguidance.regex_to_lark(pattern, use_ascii='d')}/"
    vocabulary = _vocabulary(tokenizer, size, ends)
    failed, messages = matcher.validate_grammar_with_warnings(grammar, vocabulary)
    if failed:
        raise UserError(f"Outputs cannot be held to this {'schema' if settings.schema else 'regex'}: {messages[0]}")
    return Constraint(matcher(vocabulary, grammar, log_level=0), check, size)


def read_schema(given: str) -> dict[str, Any]:
    """From its own text, or from the file that this names."""
    if given.lstrip().startswith("{"):
        return parsed(given, "The schema")
    if not (path := storage.path(given)).is_file():
        raise UserError(f"The schema {given} does not exist, or is no file.")
    try:
        with storage.reading(path) as file:
            content = file.read(MAX_SCHEMA_BYTES + 1)
    except OSError as error:
        raise UserError(f"The schema {given} cannot be read: {error.strerror or error}.") from None
    if len(content) > MAX_SCHEMA_BYTES:
        raise UserError(f"The schema {given} is larger than the limit of {MAX_SCHEMA_BYTES:,} bytes.")
    if not isinstance(schema := parsed(content, path), dict):
        raise UserError(f'The schema {given} must be one object, such as {{"type": "string"}}.')
    return schema


def schema_check(schema: dict[str, Any]) -> Check:
    jsonschema = from_extra("jsonschema", "constrained")
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except (jsonschema.SchemaError, RecursionError) as error:
        raise UserError(f"This is no JSON Schema: {getattr(error, 'message', 'it nests too deeply')}.") from None
    validator = kind(schema, registry=from_extra("referencing", "constrained").Registry())  # It fetches no $ref.

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON.")

    def check(text: str) -> Any:
        value = json.loads(text, parse_constant=refuse)
        for error in validator.iter_errors(value):
            raise ValueError(error.message)
        return value

    return check


def _regex_check(pattern: str) -> Check:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"{pattern!r} is no regular expression: {error}.") from None

    def check(text: str) -> str:
        if not compiled.fullmatch(text):
            raise ValueError("It does not match.")
        return text

    return check


@lru_cache(4)
def _vocabulary(tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> Any:
    llguidance = from_extra("llguidance", "constrained")
    if not ends:
        raise UserError("A constrained output needs a token to end with, and this tokenizer has none.")
    pieces = [*tokenizer.piece_bytes(), *[b""] * size][:size]
    hidden = {*tokenizer.specials.values(), *ends, tokenizer.unknown}
    special = [id_ for id_, piece in enumerate(pieces) if id_ in hidden or not piece]
    for id_ in special:
        pieces[id_] = b"\xff<%d>" % id_  # How llguidance marks a token that is no text.
    by_piece = {piece: id_ for id_, piece in enumerate(pieces)}
    longest = max(map(len, pieces))

    def encode(text: bytes) -> list[int]:
        """For the stretches that a grammar forces: as the model is used to, unless that would change the text."""
        usual = tokenizer.encode(text.decode(errors="ignore")).tolist()
        if b"".join(pieces[id_] for id_ in usual) == text:
            return usual
        ids = []
        while start := next((text[:n] for n in range(min(longest, len(text)), 0, -1) if text[:n] in by_piece), b""):
            ids.append(by_piece[start])
            text = text[len(start) :]
        return ids

    vars(encode).update(tokens=pieces, special_token_ids=special, bos_token_id=None, eos_token_id=min(ends))
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(encode), eos_token=sorted(ends))
