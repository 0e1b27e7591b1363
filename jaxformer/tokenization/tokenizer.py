"""What data and objectives need from a tokenizer."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from tokenizers import pre_tokenizers

from jaxformer.core.errors import UserError

Ids = Sequence[int] | np.ndarray

MASK = "<mask>"
IMAGE = -1  # In place of an id: a token that comes from an image.
PROBE = "Two  Cafés,\n\t東京 🙂 don't ."  # Few tokenizers that lose anything keep all of this.


class TokenTemplate(NamedTuple):
    """The special tokens around one text or a pair."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    between: tuple[int, ...] = ()


class Tokenizer:
    vocab_size: int
    bos: int | None = None  # Put before each document, so that its first token is predicted too.
    eos: int | None = None  # Put after each document.
    unknown: int | None = None
    lossless = True  # `lost_bytes` accounts for everything that the ids leave out.
    settings: Mapping[str, Any] = {}  # Of a tokenizer_config.json.
    # The types in one text's template and a pair's, with one entry for each text. None: 1 from the second text on.
    slot_types: Sequence[Sequence[int]] | None = None
    given_template: str | None = None  # A chat template in place of the one there.

    @property
    def chat_template(self) -> str | None:
        return self.given_template or default_template(self.settings)

    @property
    def named_templates(self) -> dict[str, str]:
        listed = self.settings.get("chat_template")
        return {each["name"]: each["template"] for each in listed} if isinstance(listed, list) else {}

    def encode(self, text: str) -> np.ndarray:
        """The ids of a text, with no special tokens. A text that spells one stays text."""
        raise NotImplementedError

    def decode(self, ids: Ids) -> str:
        """The text of ids that `encode` can give."""
        raise NotImplementedError

    def offsets(self, text: str) -> np.ndarray:
        """Each id's start and end, in characters. The pieces of one character all span it."""
        raise UserError("This tokenizer gives no offsets, which the objective needs. Choose another tokenizer.kind.")

    def lost_bytes(self, text: str) -> int:
        """Bytes that the ids do not determine. Bits per byte charges 8 bits each, or losing text would pay."""
        return 0

    def portable(self) -> Any:
        """An equivalent tokenizer of the tokenizers library, without a template."""
        raise UserError("This kind of tokenizer has no counterpart in the tokenizers library.")

    @cached_property
    def specials(self) -> dict[str, int]:
        """Special tokens by name. Of one id's names, the first is shown."""
        return {name: id_ for name, id_ in (("</s>", self.eos), ("<s>", self.bos)) if id_ is not None}

    def add_specials(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.specials:
                self.specials[name] = self.vocab_size
                self.vocab_size += 1

    def template(self, pair: bool) -> TokenTemplate:
        return self.separators(pair)

    def separators(self, pair: bool) -> TokenTemplate:
        """The template of documents and sources, whatever a tokenizer's file says of other texts."""
        bos, eos = (() if token is None else (token,) for token in (self.bos, self.eos))
        return TokenTemplate(bos, eos, eos * pair)

    def frame(self, first: Ids, second: Ids | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids with their template, and the token type of each."""
        before, after, between = self.template(second is not None)
        ids = np.array([*before, *first, *between, *(() if second is None else second), *after], np.int32)
        rest = [] if second is None else [*[1] * len(between), len(second)]
        counts = [*[1] * len(before), len(first), *rest, *[1] * len(after)]
        return ids, np.repeat(np.array(self.template_types(second is not None), np.int32), counts)

    def template_types(self, pair: bool) -> Sequence[int]:
        """The type of each special token of the template, and of each text."""
        if self.slot_types:
            return self.slot_types[pair]
        before, after, between = self.template(pair)
        return [0] * (len(before) + 1 + len(between)) + [int(pair)] * (pair + len(after))

    def is_special(self, ids: np.ndarray) -> np.ndarray:
        return np.isin(ids, [id_ for id_ in self.specials.values() if id_ != self.unknown])

    @cached_property
    def ordinary(self) -> np.ndarray:
        """The ids that are not special."""
        return np.setdiff1d(np.arange(self.vocab_size), list(self.specials.values()))

    def show(self, ids: Ids) -> str:
        """The text, with the special tokens spelt out."""
        names = {id_: name for name, id_ in reversed(self.specials.items())} | {IMAGE: "\N{WHITE SMALL SQUARE}"}
        runs = itertools.groupby(map(int, ids), lambda id_: id_ in names)
        return "".join(
            "".join(map(names.__getitem__, run)) if is_special else self.decode(list(run)) for is_special, run in runs
        )

    def show_after(self, ids: Ids) -> str:
        """Like `show`, but as the ids read after other text. Decoded alone, many pieces lose their leading space."""
        anchor = self.encode("0").tolist()
        return self.show([*anchor, *ids])[len(self.show(anchor)) :]

    def encode_marked(self, text: str) -> np.ndarray:
        """Like `encode`, but the spelling of a special token is that token. It is for templates."""
        parts = self._spelling.split(text)
        ids = [[self.specials[part]] if place % 2 else self.encode(part) for place, part in enumerate(parts)]
        return np.concatenate(ids).astype(np.int32)

    def unmarked(self, text: str) -> str:
        """With a zero-width space in each spelling of a special token, so that it stays text within a template."""
        return self._spelling.sub(lambda found: f"{found[0][:1]}\N{ZERO WIDTH SPACE}{found[0][1:]}", text)

    @property
    def _spelling(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.specials, key=len, reverse=True))) or '(?!)'})")

    def pieces(self, ids: Ids) -> list[str]:
        """Each id's text as it reads within a line, with the space before it."""
        return [self._piece(int(id_)) for id_ in ids]

    def piece_bytes(self) -> list[bytes]:
        """Each id's text in UTF-8. It may be part of a character."""
        try:
            inner = self.portable()
        except UserError:
            return [piece.encode() for piece in self.pieces(range(self.vocab_size))]
        names = [inner.id_to_token(id_) or "" for id_ in range(self.vocab_size)]
        if "ByteLevel" in repr(inner.decoder):
            letters = {letter: byte for byte, letter in enumerate(byte_letters())}
            added = inner.get_added_tokens_decoder()
            return [n.encode() if id_ in added else bytes(map(letters.__getitem__, n)) for id_, n in enumerate(names)]
        return [
            bytes.fromhex(name[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else piece.encode()
            for name, piece in zip(names, self.pieces(range(self.vocab_size)), strict=True)
        ]

    def word_starts(self, ids: np.ndarray) -> np.ndarray:
        """Whether each id opens a word: a run of letters and digits, or one other sign, with the spaces before it."""
        pieces = [
            "|" if special else piece for piece, special in zip(self.pieces(ids), self.is_special(ids), strict=True)
        ]
        pairs = itertools.pairwise(["|", *pieces])
        return np.array([not (a.isspace() or (_in_word(a[-1:]) and _in_word(b[:1]))) for a, b in pairs], bool)

    @cached_property
    def _piece(self) -> Callable[[int], str]:
        return lru_cache(None)(lambda id_: self.show_after([id_]))


@lru_cache(4)
def _agree(first: Tokenizer, second: Tokenizer, size: int) -> bool:
    ids = range(size)
    return first.encode(PROBE).tolist() == second.encode(PROBE).tolist() and first.pieces(ids) == second.pieces(ids)


def keeps_ids(other: Tokenizer, tokenizer: Tokenizer) -> bool:
    """Whether each of the tokenizer's ids means the same to the other, which may have more."""
    size = tokenizer.vocab_size
    return other is tokenizer or (other.vocab_size >= size and _agree(other, tokenizer, size))


def default_template(settings: Mapping[str, Any]) -> str | None:
    """A tokenizer_config.json's chat template. It may list several by name."""
    if isinstance(template := settings.get("chat_template"), list):
        return next((each["template"] for each in template if each.get("name") == "default"), None)
    return template


def byte_letters() -> list[str]:
    """The tokenizers library spells a byte as itself if it is printable, or else as the next free letter from 256."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = (letter for letter in alphabet if ord(letter) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]


def _in_word(character: str) -> bool:
    return character.isalnum() or character == "\N{REPLACEMENT CHARACTER}"  # Part of a character decodes as that.
