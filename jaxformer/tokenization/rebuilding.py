"""How AutoTokenizer's pipeline differs from a tokenizer.json. It is stored beside the file's own, as "rebuilt".

A run that began before these differences were known has none stored, and so keeps the ids that it was trained with.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers

from jaxformer.core.errors import UserError
from jaxformer.tokenization.classes import (
    CLASSES,
    GENERIC,
    Json,
    changed_parts,
    class_of,
    named_class,
    parts_of,
    with_mistral_regex,
)
from jaxformer.tokenization.subword import SPACE

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# What `SentencePieceTokenizer.portable` makes of a model like Mistral's, in a folder that has no tokenizer.json.
_OF_SENTENCEPIECE = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": " "},
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    ],
}


class Slots(NamedTuple):
    """A filled template, in which each text is one slot whose id is None."""

    ids: list[int | None]
    types: list[int]


def slots_of(post_processor: Json | None) -> tuple[Slots, Slots]:
    """For one text, and for a pair."""
    bare = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    probe = tokenizers.Tokenizer.from_str(json.dumps(json.loads(bare.to_str()) | {"post_processor": post_processor}))
    single, pair = (
        Slots([id_ if added else None for id_, added in zip(x.ids, x.special_tokens_mask, strict=True)], x.type_ids)
        for x in (probe.encode("a"), probe.encode("a", "a"))
    )
    return single, pair


def differences(described: Json, settings: Mapping[str, Any], hf_config: Mapping[str, Any], with_weights: bool) -> Json:
    """Empty if the file says it all. `with_weights` tells that the ids are for the folder's own model."""
    name = class_of(described, settings, hf_config)
    if name not in CLASSES and with_weights:  # It is refused on use, since an adapter of ours brings its own.
        return {"unknown_class": name}
    if with_weights and named_class(settings, hf_config) != GENERIC and parts_of(name, described, settings) is None:
        return {"unknown_class": name, "unfit": True}
    if name == GENERIC and settings.get("legacy") is False and described["normalizer"] == _OF_SENTENCEPIECE:
        name = "LlamaTokenizer"  # transformers converts a SentencePiece model with no space after special tokens.
    added = _added_tokens(described, settings, hf_config.get("vocab_size") if with_weights else None)
    found: Json = {"added_tokens": added} if added != described["added_tokens"] else {}
    found |= changed_parts(name, described | found, settings) if name in CLASSES else {}
    found |= with_mistral_regex(described, found, settings, hf_config)
    slots = slots_of(found.get("post_processor", described["post_processor"]))
    if slots == slots_of(described["post_processor"]):
        found.pop("post_processor", None)
    types = [each.types for each in slots]
    # A model gets type 0 throughout unless the tokenizer lists the types among its inputs.
    inputs = settings.get("model_input_names") or (["token_type_ids"] if name == "BertTokenizer" else [])
    if with_weights and "token_type_ids" not in inputs:
        types = [[0] * len(each) for each in types]
    has_types = hf_config.get("type_vocab_size", 2 * (hf_config.get("model_type") == "bert")) > 1
    if (has_types or not with_weights) and types != [_second_text(each) for each in slots]:
        found["types"] = types
    if described["model"]["type"] == "Unigram":  # Its special tokens are pieces too, which text could spell.
        found["splits_specials"] = True
    return found


def rebuilt(described: Json, found: Json) -> Json:
    """The tokenizer.json with those differences."""
    if found.get("unfit"):
        raise UserError(
            f"transformers reads this model's tokenizer as a {found['unknown_class']}, which does not fit the"
            f" {described['model']['type']} vocabulary of its tokenizer.json and garbles text. To run that file as it"
            ' stands, set "tokenizer_class" to "PreTrainedTokenizerFast" in the tokenizer_config.json of a copy.'
        )
    if name := found.get("unknown_class"):
        raise UserError(
            f"This model's tokenizer_class is {name}, whose pipeline jaxformer cannot build. In a copy of its folder,"
            " run AutoTokenizer.from_pretrained(folder).save_pretrained(folder), which writes that pipeline to"
            ' tokenizer.json. Then set "tokenizer_class" to "PreTrainedTokenizerFast" in tokenizer_config.json.'
        )
    parts = {key: part for key, part in found.items() if key in described}
    return described | parts | {"model": described["model"] | found.get("model", {})}


def as_in_file(model: bytes) -> bytes:
    """A stored tokenizer without its differences. These are the bytes that older runs and evaluations hashed."""
    if not model.startswith(b'{"tokenizer":'):
        return model
    content = json.loads(model)
    return json.dumps(content).encode() if content.pop("rebuilt", None) else model


def check_export(inner: tokenizers.Tokenizer, settings: Mapping[str, Any], hf_config: Mapping[str, Any]) -> None:
    """Refuses a folder whose tokenizer transformers would rebuild into another."""
    described = json.loads(inner.to_str())
    name = class_of(described, settings, hf_config)
    changed = changed_parts(name, described, settings) if parts_of(name, described, settings) is not None else ["model"]
    if changed:
        raise UserError(
            f"transformers reads the tokenizer of a {hf_config['model_type']} model as a {name}, which would replace"
            f" this tokenizer's {' and '.join(changed)} and so give other ids or text. To export this architecture,"
            " train it with such a model's tokenizer: tokenizer.kind=file, and its folder as tokenizer.file.path."
        )


def _second_text(slots: Slots) -> list[int]:
    """Type 1 from the second text on."""
    return [int(slots.ids[: place + 1].count(None) > 1) for place in range(len(slots.ids))]


def _added_tokens(described: Json, settings: Mapping[str, Any], rows: int | None) -> list[Json]:
    """tokenizer_config.json has the last word on them, such as whether one takes the spaces beside it."""
    tokens = {token["id"]: token for token in described["added_tokens"]}
    for key, given in (settings.get("added_tokens_decoder") or {}).items():
        if rows is None or int(key) < rows:
            flags = tokenizers.AddedToken(given["content"], **{flag: given[flag] for flag in _FLAGS if flag in given})
            tokens[int(key)] = {"id": int(key), "content": given["content"]} | {x: getattr(flags, x) for x in _FLAGS}
    return [tokens[id_] for id_ in sorted(tokens)]
