"""`generate`: from prompts to texts."""

import datetime
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.core.validate import flatten
from jaxformer.data import media
from jaxformer.data.files import File
from jaxformer.data.messages import FOR_TEMPLATE, template_variables
from jaxformer.inference.generation import TextCallback, generate_from_ids, settings_for
from jaxformer.inference.images import describe
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import Marked, Messages, as_chat, conversation, date_used, source_ids
from jaxformer.inference.request import Request
from jaxformer.inference.settings import InferenceSettings, Settings
from jaxformer.inference.speech import Clip, transcribe
from jaxformer.parallel import hosts
from jaxformer.tokenization.tokenizer import Ids

logger = logging.getLogger(__name__)

MAX_OUTPUTS = 1_000_000
FIELDS: tuple[str, ...] = (
    "seed",
    "decode.",
    "prompt.chat",
    "prompt.system",
    "prompt.date",
    "prompt.chat_template_kwargs",
)
FIELDS += ("eval.batch_size", "eval.max_tokens")
_PATHS = {"seed": "seed", "chat": "prompt.chat", "system": "prompt.system", "batch_size": "eval.batch_size"}
_PATHS |= {"max_tokens": "eval.max_tokens", "date": "prompt.date"}


@hosts.on_all("generate")
def generate(
    model: PathLike | LoadedModel,
    prompts: str | Mapping[str, Any] | Sequence[str | Messages | Mapping[str, Any]] = (),
    *,
    images: PathLike | Sequence[PathLike] | None = None,
    audio: PathLike | Sequence[PathLike] | None = None,
    samples: int = 1,
    stream: TextCallback | None = None,
    overrides: Mapping[str, Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Generates `samples` outputs for each prompt, which is a text, a list of messages, or a record with `messages`.

    With `images`, a prompt is a question about one, and a lone image or question goes with all the others. With
    `audio` there are no prompts, and each clip is transcribed.
    `settings` are the fields under `decode`, such as sampler, and seed, chat, system, batch_size and max_tokens.
    A chat template is given `tools`, `documents`, `chat_template_kwargs` and `date`. A record may have its own of the
    first three.
    A schema may be a dict, and a draft_model a loaded one.
    `stream` is called with an output's index and each new piece of its text.
    """
    listed: Any = (
        list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping) else [prompts]
    )
    listed = [listed] if listed and isinstance(listed[0], Mapping) and "messages" not in listed[0] else listed
    if not (stream is None or callable(stream)):
        raise UserError("stream must be a function of an output's index and its new text.")
    files = _files(images, audio, listed, stream)
    if not 0 < samples * (count := max(len(listed), len(files))) <= MAX_OUTPUTS:
        raise UserError(f"{count:,} prompts x {samples:,} samples must make 1 to {MAX_OUTPUTS:,} outputs.")
    for number, prompt in enumerate(listed, 1):
        asked = prompt.get("messages") if isinstance(prompt, Mapping) else prompt
        if not isinstance(asked, Sequence) or not len(asked):
            raise UserError(f"Prompt {number} is empty, or no text. Give the model something to go on from.")
        if re.search(
            "[\ud800-\udfff]",
            prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str),
        ):
            raise UserError(f"Prompt {number} holds bytes that are not UTF-8.")
    loaded, config = prepared(model, overrides, settings)
    config.prompt.require_chat(not files and (config.prompt.chat or not any(isinstance(x, str) for x in listed)))
    sampler = settings_for(loaded, config.decode).sampler
    if samples > 1 and not sampler.stochastic:
        raise UserError("Without a temperature every sample would be the same. Set one, such as 0.8.")

    def for_each_output(items: Sequence[Any]) -> list[Any]:
        return [items[index // samples % len(items)] for index in range(count * samples)]

    room, truncated = config.eval.max_tokens or loaded.source_tokens, 0
    dated: dict[str, str] = {}
    if config.eval.max_tokens and files:
        raise UserError("max_tokens cuts prompts of text alone, so it has no effect with images or audio.")
    if audio is not None:
        outputs = transcribe(loaded, for_each_output(list(map(Clip, files))), config)
    elif images is not None:
        outputs = describe(loaded, for_each_output(files), for_each_output(listed or [""]), config, stream)
    else:
        texts = [_text_of(loaded, prompt, config) for prompt in listed]
        ids, cut = zip(*(source_ids(loaded, text, room) for text in texts), strict=True)
        _warn_of_unknown(loaded, ids)
        replies, truncated = all(isinstance(text, Marked) for text in texts), loaded.warn_of_cut(sum(cut), room)
        dated = date_used(loaded, config.prompt.date) if any(isinstance(text, Marked) for text in texts) else {}
        outputs = generate_from_ids(
            loaded, for_each_output(ids), config.decode, config.seed, config.eval.batch_size, stream, replies
        )
    if full := sum(output["stop_reason"] == "context" for output in outputs):
        logger.warning(
            "%d outputs stop early, at the end of the context of %d tokens.", full, loaded.config.max_positions
        )
    return {
        "outputs": [{"prompt": index // samples} | output for index, output in enumerate(outputs)],
        "truncated": truncated,
        "cost": loaded.meter.report(loaded.config, loaded.params),
    } | dated


def _warn_of_unknown(model: LoadedModel, prompts: Sequence[Ids]) -> None:
    if (unknown := model.unknown_id) is None:
        return
    if numbers := [number for number, ids in enumerate(prompts, 1) if unknown in ids]:
        first = list(prompts[numbers[0] - 1])
        place = first.index(unknown)
        logger.warning(
            "Prompts with text that is not in %s's vocabulary: %s. Prompt %d is read as %r.",
            *(model.name, f"{len(numbers):,}", numbers[0], model.text.show(first[max(place - 20, 0) : place + 20])),
        )


def _files(images: Any, audio: Any, prompts: list[Any], stream: TextCallback | None) -> list[File]:
    if audio is not None and (prompts or images is not None or stream):
        raise UserError("Audio is transcribed as it is: with no prompt, no image and no streaming.")
    if images is None and audio is None:
        return []
    files = media.named(images if audio is None else audio)
    if min(len(files), len(prompts)) > 1 and len(files) != len(prompts):
        raise UserError(
            f"There are {len(files)} images and {len(prompts)} prompts. Give as many, or just one of either."
        )
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise UserError("A question about an image is a text, not a conversation.")
    return files


def prepared(
    model: PathLike | LoadedModel, overrides: Mapping[str, Any] | None, settings: Mapping[str, Any]
) -> tuple[LoadedModel, InferenceSettings]:
    """The model, and a config with `generate`'s settings. Those that are not given follow its training."""
    fields = dict(overrides or {})
    if variables := template_variables(settings):
        fields["prompt.chat_template_kwargs"] = json.dumps(variables, default=str)
    draft = settings.get("draft_model")
    for name, value in settings.items():
        if name == "draft_model" and isinstance(value, LoadedModel | os.PathLike):
            value = value.name if isinstance(value, LoadedModel) else os.fspath(value)
        if name == "schema" and value is not None:
            value = json.dumps(value) if isinstance(value, Mapping) else os.fspath(value)
        if value is not None and name not in FOR_TEMPLATE:
            fields[_PATHS.get(name, f"decode.{name}")] = [value] if name == "stop" and isinstance(value, str) else value
    request = Request.of(model, InferenceSettings, fields, FIELDS, chats_as_trained=True)
    loaded = replace(request.load().metered(), draft=draft if isinstance(draft, LoadedModel) else None)
    if not loaded.usage.chat_date:  # As in transformers. Only what is stored needs a day that stays.
        loaded = replace(loaded, usage=loaded.usage._replace(chat_date=datetime.date.today().isoformat()))
    return loaded, as_trained(loaded, request.config, flatten(fields))


def as_trained(loaded: LoadedModel, config: Settings, given: Mapping[str, Any]) -> Settings:
    """The config with the model's own way to generate, in the fields that the user has not `given`."""
    config = replace(config, decode=config.decode.filled_from(dict(loaded.usage.decoding), given))
    if loaded.usage.translates and "decode.translate" not in given:
        config = replace(config, decode=replace(config.decode, translate=True))
    if loaded.usage.chats and "prompt.chat" not in given:
        config = replace(config, prompt=replace(config.prompt, chat=True))
    return config


def _text_of(model: LoadedModel, prompt: str | Messages | Mapping[str, Any], config: InferenceSettings) -> str:
    if isinstance(prompt, str) and not config.prompt.chat:
        return prompt
    record = prompt if isinstance(prompt, Mapping) else {"messages": prompt}
    messages = conversation(None, prompt) if isinstance(prompt, str) else record["messages"]
    return as_chat(model, [*conversation(config.prompt.system), *messages], options=config.prompt.chat_options(record))
