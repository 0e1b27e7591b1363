"""For each kind of model: what it reads of a row, and the columns that it adds. All run the code that `eval` runs."""

import dataclasses
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxformer.data.messages import as_conversation
from jaxformer.data.records import TEXT, Role
from jaxformer.evaluation.records import Item
from jaxformer.evaluation.settings import EvalSettings
from jaxformer.evaluation.task import EvalJob
from jaxformer.evaluation.tasks.generation import Generating
from jaxformer.evaluation.tasks.spans import SpanQaTask
from jaxformer.evaluation.tasks.speech import transcripts
from jaxformer.evaluation.tasks.tagging import word_logits
from jaxformer.inference.generation import settings_for
from jaxformer.inference.images import describe, image_outputs
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.probabilities import THRESHOLD, label_probabilities
from jaxformer.inference.prompts import as_chat, conversation, source_ids
from jaxformer.inference.speech import Clip
from jaxformer.objectives.conversations import OF_DEMONSTRATIONS
from jaxformer.objectives.framing import FIRST, OPTIONAL_SECOND
from jaxformer.objectives.images import IMAGE, QUESTION
from jaxformer.objectives.seq2seq import SOURCE
from jaxformer.objectives.span_qa import SpanQa
from jaxformer.objectives.speech import CLIP, LANGUAGE, span_of
from jaxformer.objectives.tagging import Tag
from jaxformer.prediction.writers import Added, Joined

Values = Iterable[Sequence[Any]]  # For each of the job's items, a value for each added column.
WINDOW = 2048  # Rows. More would save little padding, and the progress bar would stand still for longer.
_SOURCES = (*SOURCE.usual, "instruction", "question")
_WRITTEN: Added = {"prediction": str, "stop_reason": str}


class Predictor(NamedTuple):
    roles: tuple[Role, ...]
    columns: Added
    run: Callable[[EvalJob], Values]
    reads: tuple[str, ...] = ()  # The config fields that only this kind of model has a use for.
    window: int = WINDOW


def predictor_of(model: LoadedModel, config: EvalSettings) -> Predictor:
    head, modality = model.config.head, model.config.family.modality
    if head == "vocabulary":
        settings_for(model, config.decode, "Predicting text")
        return _writing(model, config)._replace(window=16 * config.eval.batch_size)
    if head == "token":
        words = Tag().roles[0]._replace(unless=TEXT.usual)
        columns: Added = {"prediction": [str], "confidence": [float], "predicted_words": [str]}
        return Predictor((words, TEXT._replace(required=False)), columns, _tags)
    if head == "span":
        columns = {"prediction": str, "confidence": float, "prediction_start": int, "no_answer_probability": float}
        return Predictor(SpanQa().roles[:2], columns, _answers, ("eval.span_qa.",))
    roles: tuple[Role, ...] = (FIRST, OPTIONAL_SECOND) if head == "sequence" else (FIRST,)
    if modality == "image":
        either = IMAGE._replace(unless=TEXT.usual), TEXT._replace(required=False)
        roles = either if model.config.family.takes_text_alone else (IMAGE,)
    if head == "embedding":
        return Predictor(roles, {"embedding": [float]}, lambda job: zip(_short(_outputs(job))))
    if not model.labels:
        return Predictor(roles, {"prediction": float}, lambda job: _short(_outputs(job)))
    each = {f"probability_{label}": float for label in model.labels}
    if len(each) < len(model.labels):  # ImageNet has two classes called "crane".
        each = {f"probability_{place}_{label}": float for place, label in enumerate(model.labels)}
    if model.config.multi_label:
        return Predictor(roles, {"prediction": [str], **each}, _label_sets)
    return Predictor(roles, {"prediction": str, "confidence": float, **each}, _classes)


def _writing(model: LoadedModel, config: EvalSettings) -> Predictor:
    if model.config.family.modality == "audio":
        roles = *(role for role in CLIP if role.name != "text"), LANGUAGE
        return Predictor(roles, _WRITTEN | {"predicted_language": str}, _transcripts, ("decode.",))
    if model.config.family.modality == "image":
        reads = "decode.", "prompt.instruction", "prompt.chat", "prompt.system"  # A system message needs prompt.chat.
        return Predictor((IMAGE, QUESTION), _WRITTEN, _captions, reads)
    if config.prompt.chat and not (config.prompt.template or config.prompt.instruction):
        prompt, *beside = (role for role in OF_DEMONSTRATIONS if role.name != "response")
        roles = prompt._replace(usual=(*prompt.usual, "source", "text")), *beside
        return Predictor(roles, _WRITTEN, _replies, ("decode.", "prompt."))
    roles = tuple(role._replace(usual=_SOURCES) if role == SOURCE else role for role in Generating().roles(config))
    return Predictor(roles, _WRITTEN, _texts, ("decode.", "prompt."))


def _short(values: Any) -> Any:
    """As Python's floats, with only the digits that float32 has."""
    return np.asarray(values, np.float32).astype(str).astype(np.float64).tolist()


def _outputs(job: EvalJob) -> list[np.ndarray]:
    """A dual encoder reads a row's image if it has one, and otherwise its text."""
    files = [item.fields["image"] for item in job.items if "image" in item.fields]
    items = [item for item in job.items if "image" not in item.fields]
    seen = iter(image_outputs(job.model, files, job.batch_size) if files else ())
    read = iter(job.outputs([(item.fields["text"], item.fields.get("pair")) for item in items], items) if items else ())
    return [next(seen if "image" in item.fields else read) for item in job.items]


def _classes(job: EvalJob) -> Values:
    probabilities = label_probabilities(job.model.config, np.array(_outputs(job), np.float64))
    for best, row in zip(probabilities.argmax(1), _short(probabilities), strict=True):
        yield job.model.labels[best], row[best], *row


def _label_sets(job: EvalJob) -> Values:
    probabilities = label_probabilities(job.model.config, np.array(_outputs(job), np.float64))
    for chosen, row in zip(probabilities > THRESHOLD, _short(probabilities), strict=True):
        yield Joined(job.model.labels[place] for place in np.flatnonzero(chosen)), *row


def split_words(text: str) -> Iterator[str]:
    """Splits at spaces, and takes the punctuation off a word's ends, as tagged data sets do."""

    def is_punctuation(sign: str) -> bool:
        return unicodedata.category(sign).startswith("P") and sign not in "#@"

    for word in text.split():
        opening = list(takewhile(is_punctuation, word))
        closing = list(takewhile(is_punctuation, word[len(opening) :][::-1]))[::-1]
        yield from filter(None, (*opening, word[len(opening) : len(word) - len(closing)], *closing))


def _tags(job: EvalJob) -> Values:
    words = [item.fields.get("tokens") or list(split_words(item.fields["text"])) for item in job.items]
    items = [Item(item.place, {"tokens": each}) for item, each in zip(job.items, words, strict=True)]
    of_words = dataclasses.replace(job, records=dataclasses.replace(job.records, items=items))
    for each, logits in zip(words, word_logits(of_words), strict=True):
        tags = [job.model.labels[best] for best in logits.argmax(1)]
        yield tags, _short(scipy.special.softmax(logits, axis=1).max(1)), each


def _answers(job: EvalJob) -> Values:
    task = job.config.eval.task if isinstance(job.config.eval.task, SpanQaTask) else SpanQaTask()
    for span in task.spans(job):
        confidence, no_answer = _short([span.probability, scipy.special.expit(-span.margin)])
        if task.may_abstain and span.margin < 0:
            yield "", no_answer, None, no_answer
        else:
            yield span.text, confidence, span.start, no_answer


def _texts(job: EvalJob) -> Values:
    return [(row["prediction"].strip(), row["stop_reason"]) for row in Generating().generated(job)]


def _replies(job: EvalJob) -> Values:
    """A conversation that ends with the assistant's reply gets another in its place."""
    room, prompts = Generating().room(job), []
    for item in job.items:
        record = item.fields if item.fields.get("messages") else as_conversation(item.fields | {"response": "?"})
        messages = record["messages"][: -1 if record["messages"][-1]["role"] == "assistant" else None]
        if not messages:
            raise item.wrong("it has no message to reply to.")
        system = [] if messages[0]["role"] == "system" else conversation(job.config.prompt.system)
        options = job.config.prompt.chat_options({"chat_template_kwargs": record.get("variables")})
        ids, is_cut = source_ids(job.model, as_chat(job.model, [*system, *messages], options=options), room)
        prompts.append(ids)
        job.cut |= {item.place} if is_cut else set()
    return [(output["text"].strip(), output["stop_reason"]) for output in job.generate(prompts, Generating.new_tokens)]


def _captions(job: EvalJob) -> Values:
    questions = [item.fields.get("question", "").strip() or job.config.prompt.instruction or "" for item in job.items]
    outputs = describe(job.model, [item.fields["image"] for item in job.items], questions, job.config)
    return [(output["text"], output["stop_reason"]) for output in outputs]


def _transcripts(job: EvalJob) -> Values:
    outputs = transcripts(job, [Clip(item.fields["audio"], *span_of(item.fields)) for item in job.items])
    return [(output["text"], output["stop_reason"], output["language"]) for output in outputs]
