"""Tokenizers in the format of tokenizer.json, which the tokenizers library runs."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers, processors

from jaxformer.core.errors import UserError
from jaxformer.tokenization.config import TokenizerKind
from jaxformer.tokenization.rebuilding import rebuilt, slots_of
from jaxformer.tokenization.tokenizer import MASK, PROBE, Ids, Tokenizer, TokenTemplate

# What each role is usually spelt as, for a tokenizer.json that comes with no tokenizer_config.json.
USUAL = {
    "bos_token": ("[CLS]", "<s>", "<|begin_of_text|>", "<bos>"),
    "eos_token": ("[SEP]", "</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>"),
    "pad_token": ("[PAD]", "<pad>"),
    "mask_token": ("[MASK]", MASK),
    "unk_token": ("[UNK]", "<unk>"),
}


def stored(tokenizer: tokenizers.Tokenizer, settings: Mapping[str, Any] | None = None) -> bytes:
    """`settings` are those of a tokenizer_config.json: the special tokens' roles, a chat template and the like."""
    return json.dumps({"tokenizer": json.loads(tokenizer.to_str()), "settings": settings or {}}).encode()


class PortableTokenizer(Tokenizer):
    def __init__(self, model: bytes) -> None:
        content = json.loads(model)
        differences = content.get("rebuilt", {})
        self._json = json.dumps(rebuilt(content["tokenizer"], differences))
        self.settings = content["settings"] | differences.get("settings", {})
        self.slot_types = differences.get("types")
        self._inner = inner = self.portable()
        inner.encode_special_tokens = True
        self.vocab_size = max(inner.get_vocab().values()) + 1
        added = {token.content: id_ for id_, token in inner.get_added_tokens_decoder().items() if token.special}
        self.roles: dict[str, str] = {}
        for role, usual in USUAL.items():
            names = [name for name in (self.settings.get(role), *(n for n in usual if n in added)) if name]
            if names and inner.token_to_id(names[0]) is not None:
                self.roles[role] = names[0]
        ids = dict(zip(self.roles, ids_of(inner, *self.roles.values()), strict=True))
        before, after, _ = self.template(pair=False)
        self.eos = after[-1] if after else ids.get("eos_token")
        # T5 ends its texts and starts them with nothing. GPT-2 adds nothing, and its one separator does for both.
        self.bos = before[0] if before else None if after else ids.get("bos_token", self.eos)
        self.unknown = ids.get("unk_token") if ids.get("unk_token") != self.eos else None
        self.specials.clear()
        self.specials.update(added | {name: ids[role] for role, name in self.roles.items()})
        if "mask_token" in ids:
            self.specials[MASK] = ids["mask_token"]
        if differences.get("splits_specials") and self.specials:
            _split_within(inner, [name for name, id_ in self.specials.items() if inner.id_to_token(id_) == name])
        self.lossless = self.decode(self.encode(PROBE)) == PROBE

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._encoding(text).ids, np.int32)

    def encode_marked(self, text: str) -> np.ndarray:
        return np.array(self._marked.encode(text, add_special_tokens=False).ids, np.int32)

    @cached_property
    def _marked(self) -> tokenizers.Tokenizer:
        inner = self.portable()
        inner.add_special_tokens(
            [name for name in self.roles.values() if len(inner.encode(name, None, False, False)) > 1]
        )
        added = sorted((id_, name) for name, id_ in self.specials.items() if self._inner.id_to_token(id_) is None)
        inner.add_special_tokens([name for _, name in added])
        return inner

    def offsets(self, text: str) -> np.ndarray:
        return np.array(self._encoding(text).offsets, np.int64).reshape(-1, 2)

    def decode(self, ids: Ids) -> str:
        return self._inner.decode([int(id_) for id_ in ids], skip_special_tokens=False)

    def template(self, pair: bool) -> TokenTemplate:
        return self._templates[pair]

    def portable(self) -> tokenizers.Tokenizer:
        inner = tokenizers.Tokenizer.from_str(self._json)
        # A file may say to cut or pad every text to some length, which would lose text unseen.
        inner.no_truncation()
        inner.no_padding()
        return inner

    def _encoding(self, text: str) -> tokenizers.Encoding:
        try:
            return self._inner.encode(text, add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"The tokenizer cannot encode {text[:40]!r}: {error}.") from None

    @cached_property
    def _templates(self) -> tuple[TokenTemplate, TokenTemplate]:
        def around(*texts: str) -> TokenTemplate:
            encoding = self._inner.encode(texts[0], texts[1] if texts[1:] else None)
            parts: list[list[int]] = [[], [], []]
            part = 0
            for id_, sequence, special in zip(
                encoding.ids, encoding.sequence_ids, encoding.special_tokens_mask, strict=True
            ):
                if special:
                    parts[part].append(id_)
                else:
                    part = 1 if (sequence or 0) == len(texts) - 1 else 2
            return TokenTemplate(*map(tuple, parts))

        return around("a"), around("a", "a")


class PortableKind(TokenizerKind):
    def load(self, model: bytes) -> Tokenizer:
        return PortableTokenizer(model)


def _split_within(inner: tokenizers.Tokenizer, names: Sequence[str]) -> None:
    """Cuts text after the first character of each of these spellings, so that no piece can match a whole one."""
    pattern = "|".join(f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in names if name[1:]) or "(?!)"
    cut = pre_tokenizers.Split(tokenizers.Regex(pattern), "merged_with_previous")
    given = inner.pre_tokenizer
    steps = list(given) if isinstance(given, pre_tokenizers.Sequence) else [] if given is None else [given]  # type: ignore[call-overload]
    inner.pre_tokenizer = pre_tokenizers.Sequence([*steps, cut])


def ids_of(inner: tokenizers.Tokenizer, *names: str) -> tuple[int, ...]:
    return tuple(id_ for name in names if (id_ := inner.token_to_id(name)) is not None)


def set_template(
    inner: tokenizers.Tokenizer, single: TokenTemplate, pair: TokenTemplate, types: Sequence[Sequence[int]] = ()
) -> None:
    """`types` are as `Tokenizer.slot_types`."""

    def spelt(ids: tuple[int, ...]) -> list[str | None]:
        return [inner.id_to_token(id_) for id_ in ids]

    one = [*spelt(single.before), "$A", *spelt(single.after)]
    two = [*spelt(pair.before), "$A", *spelt(pair.between), "$B", *spelt(pair.after)]
    types = types or [[0] * len(one), [int(place >= two.index("$B")) for place in range(len(two))]]
    inner.post_processor = processors.TemplateProcessing(
        single=[f"{name}:{type_}" for name, type_ in zip(one, types[0], strict=True)],
        pair=[f"{name}:{type_}" for name, type_ in zip(two, types[1], strict=True)],
        special_tokens=[(inner.id_to_token(id_), id_) for id_ in sorted(set(sum((*single, *pair), ())))],
    )


def exported(tokenizer: Tokenizer, with_types: bool = False) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Any tokenizer as the contents of tokenizer.json and tokenizer_config.json, with every special token.

    `with_types` is for a model that reads token types, which may not be those that the file's template gives.
    """
    inner = tokenizer.portable()
    for name, id_ in sorted(tokenizer.specials.items(), key=lambda item: item[1]):
        inner.add_special_tokens([inner.id_to_token(id_) or name])
    if isinstance(tokenizer, PortableTokenizer):
        settings = {**tokenizer.settings, **tokenizer.roles}
        described, types = json.loads(inner.to_str()), [tokenizer.template_types(pair) for pair in (False, True)]
        if with_types and types != [slots.types for slots in slots_of(described["post_processor"])]:
            set_template(inner, tokenizer.template(False), tokenizer.template(True), types)
        if '"add_prefix_space": true' in json.dumps(described["pre_tokenizer"]):  # A class reads it from here.
            settings["add_prefix_space"] = True
    else:
        set_template(inner, tokenizer.template(False), tokenizer.template(True))
        settings = {}
    roles = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos, "mask_token": tokenizer.specials.get(MASK)}
    if tokenizer.settings and not tokenizer.template(False).before:  # Our separator would reach a chat template.
        del roles["bos_token"]
    settings = {role: inner.id_to_token(id_) for role, id_ in roles.items() if id_ is not None} | settings
    settings |= {"chat_template": tokenizer.given_template} if tokenizer.given_template else {}
    if inner.encode(PROBE).ids != tokenizer.frame(tokenizer.encode(PROBE))[0].tolist():
        raise UserError("The tokenizers library would give other ids than this tokenizer, so it cannot be exported.")
    return inner, settings
