"""What AutoTokenizer makes of a tokenizer.json.

Most tokenizer classes of transformers 5 take only the vocabulary from that file. They build the rest of the pipeline
from their own code and tokenizer_config.json. Here each class is a function that gives the parts that it builds.
"""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

from jaxformer.core.errors import warn_once
from jaxformer.tokenization.subword import SPACE

logger = logging.getLogger(__name__)

Json = dict[str, Any]

GENERIC = "PreTrainedTokenizer"  # It runs the file as it stands.
OF_MODEL_TYPE = {
    **dict.fromkeys(("bert", "distilbert"), "BertTokenizer"),
    **dict.fromkeys(("roberta", "bart"), "RobertaTokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("gpt_neox", "mamba2"), "GPTNeoXTokenizer"),
    **dict.fromkeys(("mistral", "mixtral", "modernbert", "olmo2", "phi3"), GENERIC),
    "clip": "CLIPTokenizer",
    "gpt2": "GPT2Tokenizer",
    "t5": "T5Tokenizer",
    "whisper": "WhisperTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
_ALIASES = {
    **dict.fromkeys(("TokenizersBackend", "PythonBackend", "BloomTokenizer"), GENERIC),
    **dict.fromkeys(("ElectraTokenizer", "MobileBertTokenizer"), "BertTokenizer"),
    "BartTokenizer": "RobertaTokenizer",
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MISTRAL_WORDS = "|".join(rf"[^\r\n\p{{L}}\p{{N}}]?{word}" for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
_MISTRAL_WORDS += r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_MISTRALS = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_CLIP_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_NFC = {"type": "NFC"}
_BPE = {"type": "BPE", "dropout": None, "unk_token": None, "fuse_unk": False, "byte_fallback": False}
_BPE |= {"continuing_subword_prefix": None, "end_of_word_suffix": None, "ignore_merges": False}


def class_of(described: Json, settings: Mapping[str, Any], hf_config: Mapping[str, Any]) -> str:
    """The class that AutoTokenizer chooses. For some model types it overrules the class that the folder names."""
    named = named_class(settings, hf_config, "")
    usual = OF_MODEL_TYPE.get(model_type := hf_config.get("model_type", ""))
    if not named or usual == GENERIC or model_type == "qwen2":
        return usual or GENERIC
    return GENERIC if named == "LlamaTokenizer" and _is_byte_level(described) else named


def named_class(settings: Mapping[str, Any], hf_config: Mapping[str, Any], default: str = GENERIC) -> str:
    named = str(settings.get("tokenizer_class") or hf_config.get("tokenizer_class") or default).removesuffix("Fast")
    return _ALIASES.get(named, named)


def with_mistral_regex(described: Json, found: Json, settings: Mapping[str, Any], hf_config: Mapping[str, Any]) -> Json:
    """The pre-tokenizer under fix_mistral_regex, which counts only for a large Mistral vocabulary of transformers 4."""
    given = found.get("pre_tokenizer", described["pre_tokenizer"])
    is_older = int(str(hf_config.get("transformers_version") or 0).partition(".")[0]) < 5
    if not (settings.get("fix_mistral_regex") and given and hf_config.get("model_type") in _MISTRALS and is_older):
        return {}
    if len(_ids_of(described)) <= 100_000:
        return {}
    if given["type"] == "Sequence":
        rest = given["pretokenizers"][1:]
    else:
        rest = [_bytes(use_regex=False) if given["type"] == "Metaspace" else given]
    fixed = _in_turn(_split({"Regex": _MISTRAL_WORDS}, "Isolated"), *rest)
    return {} if fixed == given else {"pre_tokenizer": fixed}


def parts_of(name: str, described: Json, settings: Mapping[str, Any]) -> Json | None:
    """The parts that the class builds. None if its kind of model is not the file's, so that it would garble text."""
    parts = CLASSES[name](described, settings)
    fits = (described | parts)["model"]["type"] == described["model"]["type"]
    return parts if fits and (not parts or _is_byte_level(parts) == _is_byte_level(described)) else None


def changed_parts(name: str, described: Json, settings: Mapping[str, Any]) -> Json:
    """Those of the class's parts that work otherwise than the file's. Under "model" are only the changed settings."""
    if (parts := parts_of(name, described, settings)) is None:
        warn_once(
            logger,
            f"transformers would read this model's tokenizer.json as a {name}, which does not fit its vocabulary and"
            " would garble text. It is used as it stands.",
        )
        return {}
    model = {
        key: x for key, x in parts.pop("model", {}).items() if (described["model"].get(key) or None) != (x or None)
    }
    changed = {key: part for key, part in parts.items() if _effect(part, key) != _effect(described[key], key)}
    return changed | ({"model": model} if model else {})


def _effect(part: Any, role: str) -> Any:
    """A part without the settings that change neither ids nor text."""
    if isinstance(part, list):
        return [_effect(each, role) for each in part]
    if not isinstance(part, dict):
        return part
    if role == "decoder" and part.get("type") == "ByteLevel":
        return "ByteLevel"
    return {key: _effect(value, role) for key, value in part.items() if key != "trim_offsets"}


def _is_byte_level(described: Json) -> bool:
    return '"ByteLevel"' in json.dumps([described["pre_tokenizer"], described["decoder"]])


def _bytes(prefix: Any = False, use_regex: bool = True) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": bool(prefix), "trim_offsets": True, "use_regex": use_regex}


def _split(pattern: Json, behavior: str, invert: bool = False) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def _replace(old: str, new: str, kind: str = "String") -> Json:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def _metaspace(scheme: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": split}


def _in_turn(*steps: Json) -> Json:
    return {"type": "Sequence", "pretokenizers": list(steps)}


def _ids_of(described: Json) -> dict[str, int]:
    vocabulary = described["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {piece: id_ for id_, (piece, _) in enumerate(vocabulary)}
    return ids | {token["content"]: token["id"] for token in described["added_tokens"]}


def _template(described: Json, single: list[str], pair: list[str], second: int = 0) -> Json:
    """The post-processor, with "$A" and "$B" for the texts. Tokens from "$B" on have the type `second`."""
    ids, names = _ids_of(described), {*single, *pair} - {"$A", "$B"}
    if not names <= ids.keys():  # The class would add tokens that have no embedding.
        return {}

    def slots(spelt: list[str]) -> list[Json]:
        types = [second * ("$B" in spelt[: place + 1]) for place in range(len(spelt))]
        return [
            {"SpecialToken": {"id": x, "type_id": type_}}
            if x in names
            else {"Sequence": {"id": x[1], "type_id": type_}}
            for x, type_ in zip(spelt, types, strict=True)
        ]

    specials = {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in sorted(names)}
    made = {"type": "TemplateProcessing", "single": slots(single), "pair": slots(pair), "special_tokens": specials}
    return {"post_processor": made}


def _as_roberta(described: Json, start: str, end: str) -> Json:
    return _template(described, [start, "$A", end], [start, "$A", end, end, "$B", end])


def _bert(described: Json, settings: Mapping[str, Any]) -> Json:
    start, end = settings.get("cls_token") or "[CLS]", settings.get("sep_token") or "[SEP]"
    model = {"type": "WordPiece", "unk_token": settings.get("unk_token") or "[UNK]"}
    return {
        "model": model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": bool(settings.get("tokenize_chinese_chars", True)),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": bool(settings.get("do_lower_case", True)),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    } | _template(described, [start, "$A", end], [start, "$A", end, "$B", end], second=1)


def _gpt2(described: Json, settings: Mapping[str, Any]) -> Json:
    words = _bytes(settings.get("add_prefix_space"))
    parts = {"model": _BPE, "normalizer": None, "pre_tokenizer": words, "decoder": _bytes()}
    start, end = (
        [settings.get(role) or "<|endoftext|>"] if settings.get(f"add_{role}") else []
        for role in ("bos_token", "eos_token")
    )
    single = [*start, "$A", *end]
    return parts | (_template(described, single, [*single, *start, "$B", *end]) if start or end else {})


def _roberta(described: Json, settings: Mapping[str, Any]) -> Json:
    start, end = settings.get("cls_token") or "<s>", settings.get("sep_token") or "</s>"
    return _gpt2(described, settings) | _as_roberta(described, start, end)


def _neox(described: Json, settings: Mapping[str, Any]) -> Json:
    return _gpt2(described, settings) | {"normalizer": _NFC} | _template(described, ["$A"], ["$A", "$B"], second=1)


def _qwen2(described: Json, settings: Mapping[str, Any]) -> Json:
    words = _in_turn(_split({"Regex": _QWEN_WORDS}, "Isolated"), _bytes(settings.get("add_prefix_space"), False))
    return _gpt2(described, settings) | {"normalizer": _NFC, "pre_tokenizer": words}


def _clip(described: Json, settings: Mapping[str, Any]) -> Json:
    start, end = settings.get("bos_token") or "<|startoftext|>", settings.get("eos_token") or "<|endoftext|>"
    return {
        "model": _BPE | {"end_of_word_suffix": "</w>", "unk_token": settings.get("unk_token") or "<|endoftext|>"},
        "normalizer": {
            "type": "Sequence",
            "normalizers": [_NFC, _replace(r"\s+", " ", "Regex"), {"type": "Lowercase"}],
        },
        "pre_tokenizer": _in_turn(_split({"Regex": _CLIP_WORDS}, "Removed", invert=True), _bytes()),
        "decoder": _bytes(),
    } | _as_roberta(described, start, end)


def _byte_fallback(unknown: str | None, strips: bool) -> Json:
    back = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    back += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strips else []
    model = _BPE | {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    return {"model": model, "decoder": {"type": "Sequence", "decoders": back}}


def _llama(described: Json, settings: Mapping[str, Any]) -> Json:
    prefix = settings.get("add_prefix_space") is not False
    scheme = "never" if not prefix else "always" if settings.get("legacy") else "first"
    return _byte_fallback(None, prefix) | {"normalizer": None, "pre_tokenizer": _metaspace(scheme, split=False)}


def _code_llama(described: Json, settings: Mapping[str, Any]) -> Json:
    spaces = _llama(described, {"add_prefix_space": settings.get("add_prefix_space")})
    start = settings.get("bos_token") or "<s>"
    template = _template(described, [start, "$A"], [start, "$A", start, "$B"], second=1)
    return spaces | _byte_fallback(settings.get("unk_token") or "<unk>", strips=True) | template


def _gemma(described: Json, settings: Mapping[str, Any]) -> Json:
    spaces = {"normalizer": _replace(" ", SPACE), "pre_tokenizer": _split({"String": " "}, "MergedWithPrevious")}
    return _byte_fallback(settings.get("unk_token") or "<unk>", strips=False) | spaces


def _unigram(described: Json, unknown: int, scheme: str) -> Json:
    given = described["normalizer"] or {}
    return {
        "model": {"type": "Unigram", "unk_id": unknown, "byte_fallback": False},
        "normalizer": next((x for x in given.get("normalizers", [given]) if x.get("type") == "Precompiled"), None),
        "pre_tokenizer": _in_turn({"type": "WhitespaceSplit"}, _metaspace(scheme, split=True)),
        "decoder": _metaspace(scheme, split=True),
    }


def _t5(described: Json, settings: Mapping[str, Any]) -> Json:
    end = settings.get("eos_token") or "</s>"
    return _unigram(described, 2, "always") | _template(described, ["$A", end], ["$A", end, "$B", end])


def _xlm_roberta(described: Json, settings: Mapping[str, Any]) -> Json:
    start, end = settings.get("bos_token") or "<s>", settings.get("eos_token") or "</s>"
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    return _unigram(described, 3, scheme) | _as_roberta(described, start, end)


CLASSES: dict[str, Callable[[Json, Mapping[str, Any]], Json]] = {
    GENERIC: lambda described, settings: {},
    "BertTokenizer": _bert,
    "CLIPTokenizer": _clip,
    "CodeLlamaTokenizer": _code_llama,
    "DistilBertTokenizer": _bert,
    "GemmaTokenizer": _gemma,
    "GPT2Tokenizer": _gpt2,
    "GPTNeoXTokenizer": _neox,
    "LlamaTokenizer": _llama,
    "Qwen2Tokenizer": _qwen2,
    "RobertaTokenizer": _roberta,
    "T5Tokenizer": _t5,
    "WhisperTokenizer": _gpt2,  # Its template is the forced prefix, which decoding supplies.
    "XLMRobertaTokenizer": _xlm_roberta,
}
