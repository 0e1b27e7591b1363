"""generation_config.json, beside the fields under `decode`. Its ways to sample are never taken."""

import json
from typing import Any

from jaxformer.checkpoints.usage import Usage
from jaxformer.pretrained.hf.common_keys import FIXED_DECODING, GENERATION_KEYS, OF_THE_FILE, TOKEN_IDS
from jaxformer.pretrained.hf.keys import GENERATION, HfConfig, check_keys, unsupported
from jaxformer.tokenization.markup import language_code

_SAME = ("length_penalty", "early_stopping", "no_repeat_ngram_size", "repetition_penalty")
_FIELDS = {"num_beams": "beams"} | {name: name for name in _SAME}
_LENGTHS = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
# An export writes these anew, from the tokenizer and from what the model has learnt last.
_REWRITTEN = (*OF_THE_FILE, *TOKEN_IDS, "language", "task", "forced_decoder_ids")


def generation_of(hf_config: HfConfig) -> HfConfig:
    """The keys that are set. Where there is no such file, config.json has them."""
    given = hf_config.get(GENERATION) or {key: value for key, value in hf_config.items() if key in GENERATION_KEYS}
    return {key: value for key, value in given.items() if value is not None}


def kept_generation(hf_config: HfConfig) -> str:
    """The settings that exports of the model will have, whether or not we decode by them, as JSON."""
    return json.dumps({key: value for key, value in generation_of(hf_config).items() if key not in _REWRITTEN})


def read_decoding(hf_config: HfConfig) -> dict[str, Any]:
    """Of an encoder-decoder. Their lengths count its start token and a forced first one, and ours count neither."""
    given, file = generation_of(hf_config), GENERATION if hf_config.get(GENERATION) else "config.json"
    start = {"decoder_start_token_id": hf_config.get("decoder_start_token_id", given.get("decoder_start_token_id"))}
    known = {*GENERATION_KEYS, *OF_THE_FILE} - FIXED_DECODING.keys() - start.keys()
    check_keys(given, known, FIXED_DECODING | start, file)
    fields = {field: given[key] for key, field in _FIELDS.items() if key in given}
    forced = "forced_bos_token_id" in given
    for key, field in _LENGTHS.items():
        if field in given or key in given:
            fields[field] = max((given[field] if field in given else given[key] - 1) - forced, 0)
    if "forced_eos_token_id" in given:
        end = given.get("eos_token_id", hf_config.get("eos_token_id"))
        if _listed(given["forced_eos_token_id"]) != _listed(end):  # Trainer makes a list of one end token.
            raise unsupported("forced_eos_token_id", given["forced_eos_token_id"], end, file=file)
        fields["force_end"] = True
    return fields


def write_generation(own: HfConfig, hf_config: HfConfig, usage: Usage) -> HfConfig:
    """The file of a model that generates. `own` has the keys that its model type writes."""
    kept = json.loads(usage.generation)
    written = kept | {key: hf_config[key] for key in TOKEN_IDS if hf_config.get(key) is not None} | own
    if "max_length" in kept and "max_length" in own:
        written["max_length"] = min(kept["max_length"], own["max_length"])
    ends = [id_ for id_ in dict.fromkeys((written.get("eos_token_id"), *usage.stop_tokens)) if id_ is not None]
    written |= {"eos_token_id": ends} if len(ends) > 1 else {}
    written |= {"task": "translate"} if usage.translates else {}
    return written | ({"language": f"<|{language_code(usage.language)}|>"} if usage.language else {})


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]
