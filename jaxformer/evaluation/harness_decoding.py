"""How transformers generates and decodes under lm-evaluation-harness, in the terms of `decode`."""

import json
from collections.abc import Mapping
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.samplers import Sampler
from jaxformer.pretrained.hf.common_keys import FIXED_DECODING, NOT_DECODING
from jaxformer.tokenization.tokenizer import Ids, Tokenizer

USUAL_TOP_K = 50  # transformers samples from so many tokens unless it is told otherwise.
_SEARCH = {"num_beams": "beams"} | {
    name: name for name in ("length_penalty", "early_stopping", "no_repeat_ngram_size", "repetition_penalty")
}
_READ = (*_SEARCH, "until", "max_gen_toks", "max_length", "min_length", "min_new_tokens")
# Ways to sample that have no counterpart, each with the value at which it does nothing.
_FIXED_SAMPLING = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def decoding_of(model: LoadedModel, of_task: Mapping[str, Any], prompt_tokens: int, sampler: Sampler) -> DecodeConfig:
    """The settings for one prompt.

    `of_task` is a task's generation_kwargs as the harness normalises them. They go over the model's own settings.
    """
    if unknown := of_task.keys() - {*_READ, *NOT_DECODING, *FIXED_DECODING}:
        raise UserError(f"The task's generation_kwargs has {min(unknown)}, which the adapter does not know.")
    # HFLM always passes a temperature and a max_length, so the model's own never count.
    of_model = json.loads(model.usage.generation) | {"temperature": None, "max_length": None}
    given = {key: value for key, value in (of_model | dict(of_task)).items() if value is not None}
    for key, idle in (
        FIXED_DECODING | {"num_return_sequences": 1} | (_FIXED_SAMPLING if given["do_sample"] else {})
    ).items():
        if given.get(key, idle) != idle:
            raise UserError(
                f"{'The task' if key in of_task else model.name} generates with {key}={given[key]!r}, which the"
                f" adapter cannot. To do without, give --gen_kwargs {key}=None."
            )
    fields = {field: given[key] for key, field in _SEARCH.items() if key in given}
    if given["do_sample"]:
        fields |= {"temperature": float(given.get("temperature", 1)), "top_p": given.get("top_p")}
        fields["top_k"] = top_k if (top_k := given.get("top_k", USUAL_TOP_K)) > 0 else None
    # Their lengths are those of the decoder's row. HFLM adds the prompt's length also where an encoder reads it.
    in_row, forced = 1 if model.config.family.has_source else prompt_tokens, int(model.config.first_token is not None)
    most = given.get("max_new_tokens", given.get("max_length", prompt_tokens + given["max_gen_toks"]) - in_row) - forced
    least = given.get("min_new_tokens", given.get("min_length", 0) - in_row) - forced
    if most < 1:
        raise UserError(f"The task leaves no room for a new token after a prompt of {prompt_tokens}. Set max_gen_toks.")
    settings = DecodeConfig(
        max_new_tokens=most,
        sampler=sampler,
        stop=tuple(filter(None, given["until"])),
        min_new_tokens=max(least, 0),
        force_end="forced_eos_token_id" in given,
        **fields,
    )
    settings.check()
    return settings


def decoded(tokenizer: Tokenizer, ids: Ids) -> str:
    """With no special token, and with the spaces that transformers' clean_up_tokenization_spaces leaves."""
    skipped = {*tokenizer.specials.values(), tokenizer.unknown}
    text = tokenizer.decode([id_ for id_ in ids if id_ not in skipped])
    if tokenizer.settings.get("clean_up_tokenization_spaces"):
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
    return text
