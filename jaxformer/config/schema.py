"""Every config field, with its default and its meaning. docs/config.md is generated from these classes."""

import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jaxformer import storage
from jaxformer.config.adaptation import AdaptConfig, RetainConfig
from jaxformer.config.fields import choice, derived, setting
from jaxformer.config.inference import DecodeConfig, EvalConfig, PromptConfig
from jaxformer.config.model import ModelConfig
from jaxformer.config.rag import RagConfig
from jaxformer.config.senses import AugmentConfig
from jaxformer.config.values import literal
from jaxformer.errors import UserError

if TYPE_CHECKING:
    from jaxformer.data.records import Reading
    from jaxformer.objectives import Objective
    from jaxformer.runs.pretrained import Pretrained
    from jaxformer.tokenization import TokenizerKind
    from jaxformer.training.optimizers import Optimizer
    from jaxformer.training.schedules import Schedule

MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class TokenizerConfig:
    kind: "TokenizerKind" = choice("tokenizer", "byte", "How text becomes token ids.")
    vocab_size: int | None = setting(
        None, "Pieces to learn, most symbols to keep (char, word), or how many ids exist (ids).", minimum=2
    )
    sample_bytes: int = setting(8_000_000, "Most training text that words and pieces are learnt from.", minimum=1000)
    specials: tuple[str, ...] = setting((), "Tokens to add if they are missing. An objective adds those that it needs.")
    chat_template: str | None = setting(
        None, "Jinja over `messages`, as in transformers. None: the tokenizer's own, or in training a plain one."
    )


@dataclass(frozen=True)
class RecordFields:
    text: str | None = setting(None, "The column or key of a record's text. None, here and below: a usual name.")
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
    seq_len: int = setting(128, "Tokens in a row.", minimum=1)
    holdout: float = setting(0.1, "Share of the training text held out when data.eval is empty.", above=0, below=1)
    holdout_max_bytes: int = setting(16_000_000, "Aim at this much held-out text if the share is more.", minimum=1)
    split_seed: int = setting(
        0, "Decides what is held out and what a tokenizer learns from.", minimum=0, maximum=MAX_SEED
    )
    packing: Literal["concat", "whole", "none"] = setting(
        "concat", "Fill every row and split documents, pack only whole documents, or give each document its own row."
    )
    mask_documents: bool = setting(
        True, "Documents that share a row cannot see each other, unless the objective reads a source."
    )
    text_unit: Literal["file", "paragraph", "line"] = setting("file", "What counts as one document in a text file.")
    format: Literal["auto", "text", "json", "csv", "tsv", "conll", "parquet"] = setting(
        "auto", "The files' format. auto goes by each name's ending."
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

    def check(self) -> None:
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


@dataclass(frozen=True)
class ObjectiveConfig:
    name: "Objective" = choice("objective", "causal_lm", "What the model is trained to do.")
    teacher: str | None = setting(None, "A model to distil, named as in model.pretrained. It has the same tokenizer.")
    teacher_weight: float = setting(0.5, "The teacher's share of the loss.", minimum=0, maximum=1)
    teacher_temperature: float = setting(2.0, "Softens both models' distributions before they are compared.", above=0)


@dataclass(frozen=True)
class OptimConfig:
    name: "Optimizer" = choice("optimizer", "adamw", "The update rule.")
    lr: float = setting(1e-3, "Peak learning rate.", minimum=0, traced=True)
    schedule: "Schedule" = choice("schedule", "cosine", "How the rate falls after the warm-up.")
    warmup_steps: int = setting(0, "Steps over which the rate rises linearly to its peak.", minimum=0, traced=True)
    final_lr_fraction: float = setting(
        0.1, "The last step's rate, as a share of the peak.", minimum=0, maximum=1, traced=True
    )
    weight_decay: float = setting(
        0.1, "Each step shrinks matrices by rate x this, under every optimizer.", minimum=0, traced=True
    )
    no_decay: tuple[str, ...] = setting((), "Path patterns of matrices to leave undecayed, such as embedding.")
    lr_scales: tuple[str, ...] = setting((), "Factors of the rate by path pattern, as in lora_b=16,embedding=0.1.")
    layer_decay: float = setting(1.0, "Each block's rate over that of the one above it.", above=0)
    clip_norm: float | None = setting(
        1.0, "Scale gradients down to this global norm. None: no clipping.", above=0, traced=True
    )

    @property
    def scales(self) -> list[tuple[str, float]]:
        pairs = [(pattern.strip(), literal(x)) for pattern, _, x in (each.rpartition("=") for each in self.lr_scales)]
        if not all(pattern and type(x) in (int, float) and 0 < x < math.inf for pattern, x in pairs):
            raise UserError(
                f"optim.lr_scales lists PATTERN=FACTOR, each factor above 0, not {','.join(self.lr_scales)}."
                " adapt.freeze stops a weight altogether."
            )
        return pairs

    def check(self) -> None:
        _ = self.scales


@dataclass(frozen=True)
class TrainConfig:
    steps: int = setting(1000, "Optimizer steps. 0: only evaluate.", minimum=0, maximum=2**31 - 1)
    batch_size: int = setting(16, "Rows in a step, over all devices and micro-batches.", minimum=1)
    microbatches: int = setting(1, "Accumulate each step's gradient over this many parts.", minimum=1, execution=True)
    max_loss: float | None = setting(
        100.0, "A higher training loss counts as divergence, as a non-finite one does.", above=0
    )
    deterministic: bool = setting(False, "Use only repeatable GPU kernels. CPUs and TPUs always do.", execution=True)

    def check(self) -> None:
        if self.batch_size % self.microbatches:
            raise UserError(
                f"train.batch_size={self.batch_size} is not a multiple of train.microbatches={self.microbatches}."
            )


@dataclass(frozen=True)
class CardConfig:
    intended_use: str | None = setting(None, "What the model is meant for, in your words.", execution=True)
    limits: str | None = setting(None, "What it should not be used for, and where it fails.", execution=True)
    licence: str | None = setting(None, "The licence that you give the model.", execution=True)
    data_licence: str | None = setting(None, "The licence of the data that is no public: set.", execution=True)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = setting(500, "Steps between saves. 0: only at the end or when stopped.", minimum=0, execution=True)
    keep: int = setting(2, "Newest checkpoints to keep, beside the milestones.", minimum=1, execution=True)
    milestones: tuple[int, ...] = setting((), "Steps that are saved and never deleted.", minimum=1, execution=True)


@dataclass(frozen=True)
class LogConfig:
    every: int = setting(10, "Steps between lines of metrics.jsonl.", minimum=1, execution=True)
    layer_norms: bool = setting(False, "Log each layer's weight, gradient and update norm.", execution=True)
    attention_logits: bool = setting(False, "Log each layer's largest attention logit.", execution=True)
    expert_load: bool = setting(False, "Log each expert's share of its layer's tokens.", execution=True)
    tensorboard: bool = setting(True, "Write TensorBoard events too.", execution=True)
    wandb: str | None = setting(None, "A Weights & Biases project to log to as well.", execution=True)
    profile: tuple[int, ...] = setting(
        (), "Steps to trace into the run's folder profile, for XProf or Perfetto.", minimum=1, execution=True
    )
    progress: bool = setting(True, "Show progress on stderr.", execution=True)


@dataclass(frozen=True)
class MeshConfig:
    data: int = setting(-1, "Copies of the model. -1: as many as the devices allow.", minimum=-1, execution=True)
    fsdp: int = setting(
        1, "Devices that share one copy's weights and optimizer state. -1: likewise.", minimum=-1, execution=True
    )
    expert: int = setting(1, "Devices that share the experts, and otherwise act as fsdp.", minimum=-1, execution=True)
    context: int = setting(1, "Devices that share each row, and attend in a ring.", minimum=-1, execution=True)
    tensor: int = setting(1, "Devices that share the heads, feed-forwards and vocabulary.", minimum=-1, execution=True)


@dataclass(frozen=True)
class Config:
    seed: int = setting(0, "Decides initial weights, data order, dropout and sampling.", minimum=0, maximum=MAX_SEED)
    imports: tuple[str, ...] = setting((), "Python files that register options of your own.", execution=True)
    cache_dir: str | None = setting(
        None,
        "Token and compilation caches: a folder or a bucket. None: $JAXFORMER_CACHE, or ~/.cache/jaxformer.",
        execution=True,
    )
    model: ModelConfig = field(default_factory=ModelConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    adapt: AdaptConfig = field(default_factory=AdaptConfig)
    retain: RetainConfig = field(default_factory=RetainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)
    prompt: PromptConfig = field(default_factory=PromptConfig)
    rag: RagConfig = field(default_factory=RagConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    card: CardConfig = field(default_factory=CardConfig)
    # The user's code as it was when it ran, as (file name, text). A later edit cannot change what a run records.
    user_source: tuple[tuple[str, str], ...] = derived(())
    base: "Pretrained | None" = derived(None)  # What model.pretrained names.
    others: "tuple[tuple[str, Pretrained], ...]" = derived(())  # The models that the objective consults, by its names.
    settled: tuple[str, ...] = derived(())  # The fields of the model's precision that were "auto" and now have a value.
    reading: "Reading | None" = derived(None)  # What is read from a source, if not what the objective needs.

    def reading_as_usual(self) -> "Config":
        """For files of another kind than the training data: without what `data` says of that one's form."""
        kept = {name: getattr(self.data, name) for name in ("dir", "tfds_dir", "seq_len", "packing", "mask_documents")}
        return replace(self, data=DataConfig(**kept))

    @property
    def cache(self) -> Path:
        return storage.path(self.cache_dir or os.environ.get("JAXFORMER_CACHE") or storage.DEFAULT_CACHE)
