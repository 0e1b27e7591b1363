"""One text or a pair as one row: cut to fit, and framed by the tokenizer's special tokens."""

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.data.examples import Batch, Example
from jaxformer.data.records import Role
from jaxformer.objectives.model import Features
from jaxformer.objectives.task import Task

FIRST = Role("text", ("text", "sentence1", "premise", "sentence_A", "question1", "query", "anchor", "sentence"))
SECOND = Role(
    "pair",
    ("text_pair", "sentence2", "hypothesis", "sentence_B", "question2", "positive", "passage", "document", "question"),
)
# Where a pair is optional, these two are as likely to be a label or a file's name.
OPTIONAL_SECOND = Role(
    "pair", tuple(n for n in SECOND.usual if n not in ("positive", "document")), required=False, filled=True
)
NEGATIVE = Role("negative", ("negative", "hard_negative"))
SCORE = Role("label", ("score", "label", "relatedness_score", "similarity_score", "similarity"), "number")


def room(task: Task, pair: bool) -> int:
    """Tokens of a row that are left for text."""
    left = task.seq_len - sum(map(len, task.tokenizer.template(pair)))
    if left <= pair:
        raise UserError(f"data.seq_len={task.seq_len} leaves no room beside the special tokens.")
    return left


def framed(task: Task, text: str, pair: str | None = None, **more: object) -> Example:
    """Frames a text or a pair, cutting the longer text first. `more` are further arrays of the example."""
    first, second = task.encode(text), None if pair is None else task.encode(pair)
    space, other = room(task, second is not None), 0 if second is None else len(second)
    keep = min(len(first), max(space - other, space // 2 + (space % 2) * (len(first) > other)))

    def kept(ids: np.ndarray, count: int) -> np.ndarray:
        return (
            ids[max(len(ids) - count, 0) :] if task.tokenizer.settings.get("truncation_side") == "left" else ids[:count]
        )

    inputs, types = task.tokenizer.frame(kept(first, keep), None if second is None else kept(second, space - keep))
    cut = max(len(first) + other - space, 0)
    return Example({"inputs": inputs, "types": types} | more, len(inputs) + cut, cut)


def prompted(task: Task, prompt: str, text: str, pair: str | None = None) -> Example:
    """Frames a text behind an embedding model's prompt. They are encoded together, and count toward one limit."""
    if not prompt:
        return framed(task, text, pair)
    if len(task.encode(prompt)) >= room(task, pair is not None):
        raise UserError(f"The prompt {prompt!r} leaves no room for a text in {task.seq_len} tokens. Allow more.")
    example = framed(task, prompt + text, pair)
    if not task.config.model.pool_prompt:
        example.arrays["pooling_mask"] = np.arange(len(example.arrays["inputs"])) >= prompt_length(task, prompt)
    return example


def prompt_length(task: Task, prompt: str) -> int:
    """As sentence-transformers counts: the tokens of the prompt as a row of its own, less one that closes the row."""
    closed = bool(task.tokenizer.template(False).after)
    return len(framed(task, prompt).arrays["inputs"]) - closed if prompt else 0


def inputs_of(batch: Batch, task: Task) -> Features:
    inputs, real = batch.padded("inputs", task.seq_len)
    return {"inputs": inputs, "padding_mask": real, "types": batch.padded("types", task.seq_len)[0]}


def one_target(batch: Batch, dtype: type = np.int32) -> Features:
    return {"targets": batch.numbers("target", dtype)[:, None], "weights": batch.real[:, None].astype(np.float32)}


def scaled(score: float, most: float, field: str, least: float = 0.0) -> float:
    if not least <= score / most <= 1:
        raise UserError(f"the score {score:g} is outside {least * most:g} to {most:g}. Set {field}.")
    return score / most
