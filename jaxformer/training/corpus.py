"""A config's data, ready to train on. Each stage is built only if the cache lacks it."""

import contextlib
import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxformer.core.errors import UserError, warn_once
from jaxformer.core.record import digest
from jaxformer.data import generated, tokens
from jaxformer.data.batches import Dataset
from jaxformer.data.cleaning import clean
from jaxformer.data.copies import Copies, Excerpt, Side, copies_among, copies_in, excerpts_of, without_copies
from jaxformer.data.examples import records_of
from jaxformer.data.ingest import read_sources
from jaxformer.data.label_lists import check_single
from jaxformer.data.records import Document, Keyed, Reading, Record, Role
from jaxformer.data.row_source import source_of
from jaxformer.data.sources import parts_of
from jaxformer.data.split import Split, choose_split
from jaxformer.data.text import TextShard, hash_of
from jaxformer.data.unlabelled import has_classes
from jaxformer.data.vocabulary import learn_tokenizer
from jaxformer.objectives.datasets import Encoded, count_labels, reading_of, tokenizer_of
from jaxformer.objectives.kinds import LabelObjective, RecordObjective, StreamObjective, as_kind, reads_labels
from jaxformer.objectives.online import is_online
from jaxformer.objectives.prompts import needed_texts
from jaxformer.objectives.task import Task, choose_labels
from jaxformer.tokenization.simple import GivenIds
from jaxformer.tokenization.tokenizer import Tokenizer
from jaxformer.training import replay
from jaxformer.training.config import Config
from jaxformer.training.parts import PARTS, read_parts

logger = logging.getLogger(__name__)

HOW_COPIED = "as exact, near or partial copies"


@dataclass(frozen=True)
class Corpus:
    task: Task[Config]
    tokenizer_model: bytes
    train: list[Dataset]  # One for each source, and then for each that is replayed.
    weights: Sequence[float]  # Their shares of the rows. Empty: by size.
    held_out: dict[str, Dataset]  # "eval", and "test" if the config has one.
    hashes: dict[str, str]  # Of content, not of paths or file formats.
    counts: dict[str, Any]
    warnings: list[str]  # Reasons to doubt the held-out loss. Reports repeat them.
    split: Split
    texts: list[TextShard]  # Of the training sources, with what the split holds out.
    # Each held-out part that is text: its shards by source, their split, and the side of it.
    sides: dict[str, tuple[dict[str, list[TextShard]], Split, bool]] = field(default_factory=dict)

    def held_out_documents(self) -> Iterator[Record]:
        """What the split holds out, as records by role."""
        if self.task.config.objective.name.keys:
            yield from records_of(self.texts, self.split, True)
            return
        parts: list[str] = []
        for shard in self.texts:
            windows = (shard.window(at, at + tokens.SHARD_BYTES) for at in range(0, shard.size, tokens.SHARD_BYTES))
            for piece in (piece for window in windows for piece in self.split.pieces(window) if piece.held_out):
                parts.append(piece.text)
                if piece.closes:
                    yield {"text": "".join(parts)}
                    parts = []

    @property
    def training_side(self) -> Side:
        return Side(self.texts, reading_of(self.task.config), self.split)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.tokenizer


def prepare(
    config: Config,
    workers: int | None = None,
    tokenizer_model: bytes | None = None,
    label_sets: Sequence[tuple[str, ...]] = (),
) -> Corpus:
    """Reads, cleans, splits, tokenises and packs. Given `tokenizer_model`, it uses that instead of training one.

    `workers` is the most processes to use. None: one for each core. `label_sets` are the labels of pretrained heads,
    whose order is kept if the data has the same ones.
    """
    if config.data.is_generated:
        return _generated(config)
    if not config.data.train:
        raise UserError(
            "data.train is empty. Name a file, a folder or a glob with --config.data.train=PATH, or set data.generator."
        )
    parts = read_parts(config, reading := reading_of(config), workers)
    asked, config, texts = config.data, parts.config, dict(parts.texts)
    data, objective = config.data, config.objective.name
    texts["train"], removed = clean(config, texts["train"], reading)
    content = {part: [[shard.digest for shard in shards] for shards in texts[part]] for part in PARTS}
    split = Split() if data.eval else choose_split(config, texts["train"], reading)
    training = [shard for shards in texts["train"] for shard in shards]
    training_key = [content["train"], split.training_key]
    trained = Side(training, reading, split)
    if not data.eval and data.holdout_copies == "drop":
        split = without_copies(config, trained, workers)

    needed = needed_texts(config.prompt) if is_online(config) else None
    model = (
        tokenizer_model or config.tokenizer.kind.ready() or learn_tokenizer(config, training, split, reading, needed)
    )
    seen = count_labels(config, training, split, False) if reads_labels(objective) else Counter()
    of_lists = _check_label_lists(config, seen, trained) if has_classes(reading) else []
    labels = choose_labels(config.model, seen, label_sets) if seen else as_kind(objective, LabelObjective).labels
    task = Task(config, tokenizer_of(config, model), labels)
    replayed = read_sources(config.retain.replayed, *replay.reading(config), workers) if config.retain.replayed else {}
    named = [source for part in PARTS for source in zip(getattr(data, part), texts[part], strict=True)]
    all_texts = [(name, shard) for name, shards in (*named, *replayed.items()) for shard in shards]
    make = Encoded(task, model, all_texts, workers).side
    each = [{name: shards} for name, shards in zip(data.train, texts["train"], strict=True)]
    train = [filled(make(source, split, False), config, min(source)) for source in each]
    sides = {"eval": (dict(zip(data.train, texts["train"], strict=True)), split, True)}
    sides |= {p: (dict(zip(getattr(data, p), texts[p], strict=True)), Split(), False) for p in PARTS[1:] if texts[p]}
    held_out = {part: filled(make(*side), config, f"The {part} data") for part, side in sides.items()}
    everything = _counts([*train, *held_out.values()])
    if 0 < everything.get("pairs", 0) < everything["documents"]:
        raise UserError(
            f"Only {everything['pairs']:,} of the {everything['documents']:,} training and held-out records have a"
            " second text. Give every file the same columns, or read single texts with --config.data.fields.pair=-."
        )

    if "pairs" in everything:
        task = replace(task, has_pairs=everything["pairs"] > 0)

    counts: dict[str, Any] = {"vocab_size": task.tokenizer.vocab_size, "train": _counts(train)}
    counts |= parts.counts | {"removed": removed, "labels": list(task.labels)}
    old = [filled(make({name: shards}, Split(), False), config, name) for name, shards in replayed.items()]
    counts |= {"replay": _counts(old)} if old else {}
    if any(getattr(data, part) != getattr(asked, part) for part in PARTS):  # A folder has brought its splits.
        counts["sources"] = {part: list(getattr(data, part)) for part in PARTS}
    label_counts, scored = {"train": seen}, dict[str, Side]()
    for part, (sources, its_split, side) in sides.items():
        shards = [shard for shards in sources.values() for shard in shards]
        scored[part] = Side(shards, reading, its_split, side)
        counts[part] = _counts([held_out[part]]) | copy_counts(config, scored[part], trained, workers)
        label_counts[part] = count_labels(config, shards, its_split, side) if seen else seen
    if seen:
        counts["label_counts"] = {part: _by_label(task, each) for part, each in label_counts.items()}
        shares_of_labels = (count / counts["train"]["documents"] for count in counts["label_counts"]["train"].values())
        task = replace(task, label_shares=tuple(shares_of_labels))
    hashes = {
        "data": digest([content, training_key, *(shard.digest for shards in replayed.values() for shard in shards)]),
        "train_text": digest(content["train"]),
        "train_data": digest(training_key),
        "eval_data": digest(content["eval"] or [*training_key, *filter(None, [split.dropped, split.dropped_passages])]),
        "test_data": digest(content["test"]),
        "tokenizer": hashlib.sha256(model).hexdigest(),
    }
    uncovered = [min(source) for source in each if each[1:] and not data.eval and not make(source, split, True).count]
    warnings = [
        *parts.warnings,
        *of_lists,
        *_doubts(config, counts, uncovered),
        *replay.leaks(config, scored, replayed),
    ]
    for warning in warnings:
        warn_once(logger, warning)
    shares = replay.shares(config, train, old)
    return Corpus(task, model, train + old, shares, held_out, hashes, counts, warnings, split, training, sides)


def _generated(config: Config) -> Corpus:
    data, source = config.data, source_of(config.data)
    model = GivenIds.of_size(source.vocab_size)
    task = Task(config, tokenizer_of(config, model))
    train, held_out = generated.training(data, source), generated.held_out(data, data)
    counts = {"vocab_size": task.tokenizer.vocab_size, "train": train.counts, "eval": held_out.counts}
    hashes = generated.training_hashes(data, source, train) | {"eval_data": held_out.digest, "test_data": digest([])}
    hashes["tokenizer"] = hashlib.sha256(model).hexdigest()
    return Corpus(task, model, [train], (), {"eval": held_out}, hashes, counts, [], Split(), [])


def copy_counts(config: Config, scored: Side, trained: Side, workers: int | None) -> dict[str, int]:
    """Documents that the split has dropped or shortened, or else those that are scored and trained on."""
    if dropped := Copies(scored.split.dropped, scored.split.dropped_passages).documents:
        return {"also_in_train": 0, "copies_dropped": scored.count(config, dropped)}
    return {"also_in_train": scored.count(config, copies_in(config, scored, trained, workers).documents)}


def count_trained(
    config: Config, training: Side, records: Sequence[Record], roles: Sequence[Role], sources: Sequence[str]
) -> tuple[int, int]:
    """How many of a task's records, which have its `roles`, are trained on, whole or in part, and of how many.

    A task may name fields or cut text in its own way, so its `sources` are also read as the objective reads them.
    """
    reading = training.reading

    def count(each: list[list[Excerpt]]) -> tuple[int, int]:
        copied = copies_among(config, (part for parts in each for part in parts), training).documents
        return sum(parts[0].document in copied for parts in each), len(each)

    found = count([_task_excerpts(record, roles, reading) for record in records])
    if not found[0]:
        with contextlib.suppress(UserError):  # Then they lack the objective's fields, and could not be trained on.
            parts = (part for name in sources for part in parts_of(name, config, reading))
            found = count([_excerpts(document, reading) for part in parts for document in part.read()])
    return found


def _task_excerpts(record: Record, roles: Sequence[Role], reading: Reading) -> list[Excerpt]:
    """A record of another form than the objective's, such as a language model's quiz, is compared by its own texts."""
    if (reading.keys or ("text",))[0] in record:
        return _excerpts(Keyed.of(record, reading.keys) if reading.keys else record["text"] or "", reading)
    own = Reading(tuple(roles), keys=tuple(role.name for role in roles if role.name in record)[:1])
    return excerpts_of(record, hash_of(Keyed.of(record, ()).json), own)


def _excerpts(document: Document, reading: Reading) -> list[Excerpt]:
    if isinstance(document, Keyed):
        return excerpts_of(document.record, hash_of(document.key), reading)
    return [Excerpt(hash_of(text := "".join(document)), text)]


def filled(data: Dataset, config: Config, name: str) -> Dataset:
    if data.counts.get("dropped") == data.counts["documents"] > 0:
        raise UserError(
            f"{name} leaves nothing to learn from: each of its {data.counts['documents']:,} records"
            f" {as_kind(config.objective.name, RecordObjective).dropped_if(config)}."
        )
    stream = as_kind(config.objective.name, StreamObjective)
    if not data.count or (not stream.keys and data.counts["tokens"] <= data.counts["documents"] * stream.lookahead):
        raise UserError(f"{name} is too small: it leaves no token to predict. Add data, or change data.holdout.")
    return data


def _counts(sources: Sequence[Dataset]) -> dict[str, int]:
    return {key: sum(source.counts[key] for source in sources) for key in sources[0].counts}


def _check_label_lists(config: Config, seen: Counter[str], trained: Side) -> list[str]:
    """Refuses labels that do not suit model.multi_label, or warns of them."""
    if not config.model.multi_label:
        return [] if config.model.labels else check_single(seen, config.data.label_separators)
    if not seen:
        raise UserError("No training record has any label. Check data.fields.label.")
    lists = {tuple(record["label"]) for record in records_of(trained.shards, trained.split, False)}
    if len(lists) == 1:
        raise UserError(f"Every training record has the labels {', '.join(seen)}. List only those that apply to it.")
    if all(len(labels) == 1 for labels in lists):
        return ["Every training record has exactly one label. If that is the rule, set model.multi_label=False."]
    return []


def _by_label(task: Task, seen: Counter[str]) -> dict[str, int]:
    counts = dict.fromkeys(task.labels, 0)
    for label, count in seen.items():
        counts[task.labels[task.label_id(label)]] += count
    return counts


def doubts_of(config: Config, counts: dict[str, int], whose: str) -> Iterator[str]:
    """What the `counts` of one part say against it."""
    among = f"of the {counts['documents']:,} {'records' if config.objective.name.keys else 'documents'} {whose}"
    if shared := counts.get("also_in_train"):
        among_held = among if config.data.eval else among.replace("of data.eval", "that are held out")
        yield f"{shared:,} {among_held} are in data.train too, {HOW_COPIED}."
    if truncated := counts.get("truncated"):
        yield f"{truncated:,} {among} are too long, and lose {counts['tokens_cut']:,} tokens."
    if dropped := counts.get("dropped"):
        why = as_kind(config.objective.name, RecordObjective).dropped_if(config)
        yield f"{dropped:,} {among} are left out: each {why}."
    if unlabelled := counts.get("unlabelled"):
        yield f"Records {whose} that have no label are left out: {unlabelled:,}."


def _doubts(config: Config, counts: dict[str, Any], uncovered: list[str]) -> Iterator[str]:
    data, of_records = config.data, bool(config.objective.name.keys)
    for part in (part for part in (*PARTS, "replay") if part in counts):
        yield from doubts_of(config, counts[part], "that are replayed" if part == "replay" else f"of data.{part}")
    seen = counts.get("label_counts", {}).get("train", {})
    if (once := [label for label, count in seen.items() if count == 1]) and 2 * len(once) <= len(seen):
        yield f"These labels occur once in data.train, as a header or a slip would: {', '.join(once[:10])}."
    if data.eval:
        return
    remedy = "Documents are held out whole: make them smaller with data.text_unit=paragraph, or set data.eval."
    copies = counts["eval"].get("copies_dropped", 0)
    if not of_records:
        held, total = counts["eval"]["bytes"], counts["eval"]["bytes"] + counts["train"]["bytes"]
        if not min(data.holdout * total, data.holdout_max_bytes) / 2 <= held <= 2 * data.holdout * total:
            advice = (
                "Copies of training text were dropped from it." if copies and held < data.holdout * total else remedy
            )
            yield f"{held:,} of {total:,} bytes are held out, far from data.holdout={data.holdout}. {advice}"
    elif copies > counts["eval"]["documents"]:
        yield (
            f"Only {counts['eval']['documents']:,} held-out records are scored, since {copies:,} were in the training"
            " text too. Raise data.holdout, or set data.eval."
        )
    for name in uncovered:
        advice = "Set data.eval." if of_records else remedy
        yield f"Nothing of {name} is held out, so eval/loss does not cover it. {advice}"
