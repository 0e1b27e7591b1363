"""The fields under `data` and `retain`: what is trained on, and what the model should not forget."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from jaxformer.core.errors import UserError
from jaxformer.core.settings import MAX_SEED, choice, setting
from jaxformer.data.generator import DataGenerator, NoGenerator
from jaxformer.data.label_lists import SEPARATORS
from jaxformer.data.modalities import AugmentConfig
from jaxformer.tokenization.config import TokenizerConfig
from jaxformer.tokenization.templates import DATE, check_date


@dataclass(frozen=True)
class RecordFields:
    text: str | None = setting(
        None, "The column or key of a record's text, or a path such as review.body. None, here and below: a usual name."
    )
    pair: str | None = setting(None, "The second text of a pair. A dash reads none, whatever columns there are.")
    negative: str | None = setting(None, "A text that does not go with the first.")
    label: str | None = setting(None, "A class or a score.")
    tokens: str | None = setting(None, "A list of words to tag.")
    tags: str | None = setting(None, "Their tags.")
    question: str | None = setting(None, "A question.")
    context: str | None = setting(None, "The passage that may answer it, or an instruction's input.")
    answers: str | None = setting(None, "Its answers, each with `text` and `answer_start`.")
    source: str | None = setting(None, "The text that a sequence-to-sequence model reads.")
    target: str | None = setting(None, "The text that it should write.")
    choices: str | None = setting(None, "The list of a question's possible answers.")
    prompt: str | None = setting(None, "A user's request.")
    response: str | None = setting(None, "The reply to learn.")
    system: str | None = setting(None, "A system message.")
    messages: str | None = setting(None, "A whole conversation, in place of those three.")
    tools: str | None = setting(None, "The JSON schemas of the functions that the assistant may call.")
    documents: str | None = setting(None, "Documents for the chat template, each with `title` and `text`.")
    chat_template_kwargs: str | None = setting(None, "Other variables of the chat template, such as enable_thinking.")
    chosen: str | None = setting(None, "The better of two replies.")
    rejected: str | None = setting(None, "The worse.")
    image: str | None = setting(None, "An image: its file's name, or its bytes.")
    audio: str | None = setting(None, "A clip, likewise.")
    offset: str | None = setting(None, "The second of the clip at which the record starts.")
    duration: str | None = setting(None, "The seconds that it has from there.")
    language: str | None = setting(None, "The code of the language that is spoken.")


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = setting((), "Training sources: files, folders, globs, or tfds:, public: and parallel:.")
    weights: tuple[float, ...] = setting((), "Each training source's share of the rows. Empty: by size.", minimum=0)
    eval: tuple[str, ...] = setting((), "Validation sources. Empty: hold out part of the training data.")
    test: tuple[str, ...] = setting((), "Test sources, scored once at the end as test/loss.")
    seq_len: int = setting(128, "Tokens in a row.", minimum=1, known_as=("block_size",))
    generator: DataGenerator = choice("generator", "none", "Makes rows of token ids, in place of data.train.")
    min_len: int | None = setting(
        None,
        "Generated rows have lengths from this to data.seq_len, equally often. None: only that.",
        minimum=1,
    )
    train_rows: int | None = setting(
        None, "Train on only so many different generated rows. None: all that are not held out.", minimum=1
    )
    eval_rows: int | None = setting(
        None, "The most generated rows to score. None: 1,000, or all the held-out ones of a listed task.", minimum=1
    )
    holdout: float = setting(
        0.1, "Share of the training text, or of a generator's rows, held out when data.eval is empty.", above=0, below=1
    )
    holdout_max_bytes: int = setting(16_000_000, "Aim at this much held-out text if the share is more.", minimum=1)
    holdout_copies: Literal["drop", "keep"] = setting(
        "drop", "Whether to score what data.holdout takes if it is a near copy or a passage of the training text."
    )
    stratify: bool = setting(True, "Of a classifier's records, data.holdout takes the same share of each class.")
    split_seed: int = setting(
        0, "Decides what is held out and what a tokenizer learns from.", minimum=0, maximum=MAX_SEED
    )
    packing: Literal["concat", "whole", "none"] = setting(
        "concat", "Fill every row and split documents, pack only whole documents, or give each document its own row."
    )
    mask_documents: bool = setting(
        True, "Documents that share a row cannot see each other, unless the objective reads a source."
    )
    layout: Literal["auto", "flat"] = setting(
        "auto", "auto finds a folder's splits by their names, and leaves out its README. flat reads every file."
    )
    unlabelled: tuple[str, ...] = setting(
        ("auto",), "Labels that mean a record has none, beside a blank. auto: such as -1 and -100, unless a class."
    )
    label_names: bool = setting(
        True, "A class or a tag that is a number means the name that a Hugging Face or TFDS data set gives it."
    )
    chat_date: str = setting(DATE, "The day that a chat template takes for today in sft and dpo, as YYYY-MM-DD.")
    chat_rules: Literal["transformers", "legacy"] = setting(
        "transformers", "legacy: as runs of format 1 and 2 read conversations, without tools or a reply's thinking."
    )
    label_separators: str = setting(
        SEPARATORS, "Each of these characters stands between a cell's labels. Several labels need model.multi_label."
    )
    text_unit: Literal["file", "paragraph", "line"] = setting("file", "What counts as one document in a text file.")
    format: Literal["auto", "text", "json", "csv", "tsv", "conll", "parquet", "arrow", "spreadsheet"] = setting(
        "auto", "The files' format. auto goes by each name's ending, or else by how the file starts."
    )
    columns: tuple[str, ...] = setting((), "Names for the columns of a table with no header, or of a CoNLL file.")
    min_chars: int = setting(0, "Leave out training records with less text.", minimum=0)
    max_chars: int | None = setting(None, "Leave out training records with more text.", minimum=1)
    drop_pattern: str | None = setting(None, "Leave out training records in which this regular expression is found.")
    deduplicate: bool = setting(False, "Keep only the first of equal training records.")
    encoding: str = setting(
        "utf-8-sig", "Encoding of the files. The default is UTF-8, with or without a byte-order mark."
    )
    quoting: bool | None = setting(None, "Whether quotes in a table enclose cells. None: yes in CSV, no in TSV.")
    dir: str | None = setting(
        None, "The folder of the public: sets. None: $JAXFORMER_DATA, or data in the cache.", execution=True
    )
    tfds_dir: str | None = setting(None, "Where TFDS keeps its data sets. None: its own default.", execution=True)
    media_dir: str | None = setting(None, "Where the names of images and clips start. None: beside the records.")
    name_pattern: str | None = setting(
        None, "A regular expression whose named groups take fields from the names of a folder's images or clips."
    )
    class_caption: str = setting("a photo of a {}.", "The caption of an image that has only a class, which {} marks.")
    fields: RecordFields = field(default_factory=RecordFields)
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    @property
    def is_generated(self) -> bool:
        return not isinstance(self.generator, NoGenerator)

    def for_other_files(self) -> "DataConfig":
        """For files of another kind than the training data: without the fields that describe that data's form."""
        kept: tuple[str, ...] = (
            "dir",
            "tfds_dir",
            "layout",
            "unlabelled",
            "label_names",
            "seq_len",
            "packing",
            "mask_documents",
        )
        kept += ("chat_date", "chat_rules")
        return DataConfig(**{name: getattr(self, name) for name in (*kept, "label_separators")})

    def check(self) -> None:
        check_date(self.chat_date, "data.chat_date")
        if self.min_len and self.min_len > self.seq_len:
            raise UserError(f"data.min_len={self.min_len} is more than data.seq_len={self.seq_len}, the longest row.")
        if not self.is_generated and (self.min_len or self.train_rows or self.eval_rows):
            raise UserError("data.min_len, data.train_rows and data.eval_rows need data.generator.")
        if self.weights and len(self.weights) != len(self.train):
            raise UserError(
                f"data.weights has {len(self.weights)} entries for {len(self.train)} sources in data.train."
            )
        if self.weights and not any(self.weights):
            raise UserError("data.weights are all zero. Give at least one source a share.")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"data.encoding={self.encoding!r} is no text encoding. Try utf-16 or cp1252.") from None
        for name, pattern in (("drop_pattern", self.drop_pattern), ("name_pattern", self.name_pattern)):
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise UserError(f"data.{name}={pattern!r} is no regular expression: {error}.") from None
        if "{}" not in self.class_caption:
            raise UserError("data.class_caption needs {} where the class goes, or all classes would have one caption.")


class DataSections(Protocol):
    """What reading a source needs of a config. The root config satisfies this protocol and the next."""

    @property
    def data(self) -> DataConfig: ...
    @property
    def cache(self) -> Path: ...


class EncodingSections(DataSections, Protocol):
    """What tokenising needs too. Worker processes run the `imports`, to have the user's options."""

    @property
    def tokenizer(self) -> TokenizerConfig: ...
    @property
    def imports(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class RetainConfig:
    data: tuple[str, ...] = setting((), "Sources that are scored before and after training, to measure forgetting.")
    task: str | None = setting(None, "What they are scored on. None: what the base's head is for, such as perplexity.")
    limit: int | None = setting(None, "Score only the first so many records.", minimum=1)
    max_tokens: int | None = setting(None, "Tokens of a row. None: what the base was made for.", minimum=2)
    by_place: bool = setting(False, "A label or a tag that is a number is that place among the base's labels.")
    replay: float = setting(0.0, "Share of the training rows that are replayed from old data.", minimum=0, below=1)
    replay_from: tuple[str, ...] = setting((), "That data, which is trained on. Keep it apart from retain.data.")

    @property
    def replayed(self) -> tuple[str, ...]:
        return (self.replay_from or self.data) if self.replay else ()

    def check(self) -> None:
        if self.replay and not self.replayed:
            raise UserError("retain.replay needs something to replay. Set retain.replay_from.")
        if not self.data and (self.task or self.limit or self.max_tokens):
            raise UserError("retain.task, retain.limit and retain.max_tokens are for scoring retain.data. Set that.")
