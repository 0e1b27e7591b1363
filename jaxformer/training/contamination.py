"""How many of an evaluation's records the scored run was trained on.

The run may be a stranger's. So its config only names local files here, and its code and its cache are never used.
"""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.checkpoints import split_at
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.manifest import Manifest
from jaxformer.checkpoints.saved_code import where_started
from jaxformer.core import registry
from jaxformer.core.errors import in_brief, warn_once
from jaxformer.core.record import digest
from jaxformer.core.validate import Flat, build
from jaxformer.data.cleaning import clean
from jaxformer.data.copies import Side
from jaxformer.data.folders import files_in
from jaxformer.data.ingest import read_sources
from jaxformer.data.split import Split, choose_split
from jaxformer.data.unlabelled import without_unlabelled
from jaxformer.evaluation.records import labelled
from jaxformer.evaluation.scoring import Evaluation
from jaxformer.inference.model import LoadedModel
from jaxformer.objectives.datasets import reading_of
from jaxformer.pretrained.configured import PathLike
from jaxformer.training.config import Config
from jaxformer.training.corpus import HOW_COPIED, count_trained

logger = logging.getLogger(__name__)

MAX_BYTES = 2**30  # About two minutes on one core.
NOT_CHECKED = "The scored records were not checked against"


class NotSearched(Exception):
    """Its message says why, as the end of a sentence about the training data."""


def run_of(model: PathLike | LoadedModel) -> Path | None:
    """The model's folder, if it is a run."""
    if isinstance(model, LoadedModel):
        return model.run_folder
    folder = storage.path(split_at(str(model))[0])
    return folder if model and (folder / "manifest.json").exists() and (folder / "checkpoints").exists() else None


def with_trained_count(run: Path | None, name: str, evaluation: Evaluation, result: dict[str, Any]) -> dict[str, Any]:
    """The result with `also_in_train`, which is None if the search could not be made. Warnings call the run `name`."""
    if run is None or result.get("also_in_train") is not None:
        return result
    count = None
    try:
        count, warnings = _searched(RunFolder(run), name, evaluation, bool(result.get("unlabelled")))
    except NotSearched as reason:
        warnings = [f"{NOT_CHECKED} the training data of {name}: {reason}."]
    except Exception as error:  # The scores stand, whatever the run's record or its files hold.
        # The cause stays out of the result, which gets published: it may quote any file that the run names.
        logger.info("Reading the training data of %s: %s", name, in_brief(error))
        warnings = [f"{NOT_CHECKED} the training data of {name}: it is absent, or cannot be read here."]
    for warning in warnings:
        warn_once(logger, warning)
    earlier = [warning for warning in result["warnings"] if not warning.startswith(NOT_CHECKED)]
    return result | {"also_in_train": count, "warnings": earlier + warnings}


def _searched(run: RunFolder, name: str, evaluation: Evaluation, has_unlabelled: bool) -> tuple[int, list[str]]:
    manifest, fields, settings = run.required_manifest(), run.config() or {}, evaluation.config
    if not fields["train.steps"]:
        raise NotSearched("it took no steps, so its weights were trained elsewhere, if at all")
    config = _reading_config(fields, manifest, storage.absolute(settings.cache))
    with where_started(manifest.directory, None):
        training = _training_side(config, manifest)

    records, roles = evaluation.records, evaluation.task.roles(settings)
    if has_unlabelled:
        records = labelled(records, roles, manifest.model["labels"], settings.data, name)
    scored = [item.fields for item in records.items[: settings.eval.limit]]
    # Read whole, the sources would count records that were not scored.
    sources = evaluation.sources if len(scored) == len(evaluation.records.items) else ()
    config = dataclasses.replace(config, data=dataclasses.replace(config.data, dir=settings.data.dir))
    count, total = count_trained(config, training, scored, roles, sources)

    among = f"of the {total:,} records of {', '.join(evaluation.sources)}"
    warnings = [f"{count:,} {among} are in the training data of {name} too, {HOW_COPIED}."] if count else []
    if fields.get("retain.replay"):
        warnings.append(f"{NOT_CHECKED} the text that {name} replayed.")
    return count, warnings


def _reading_config(fields: Flat, manifest: Manifest, cache: Path) -> Config:
    """Of the stored fields, only those that decide which documents were trained on."""
    if fields["objective.name"] not in registry.options("objective"):
        raise NotSearched("reading it needs the run's own code")
    if fields["tokenizer.kind"] == "ids":
        raise NotSearched("it holds token ids, and no text")
    kept = {path: value for path, value in fields.items() if path.startswith(("data.", "objective."))}
    kept |= {f"data.{part}": names for part, names in manifest.data.get("sources", {}).items()}
    config = build(Config, kept | {"cache_dir": str(cache)})
    of_labels: Flat = {"labels": tuple(fields["model.labels"]), "multi_label": fields.get("model.multi_label", False)}
    return dataclasses.replace(config, model=dataclasses.replace(config.model, **of_labels))


def _training_side(config: Config, manifest: Manifest) -> Side:
    """As `corpus.prepare` makes it, which the run's hashes confirm. Its validation and test files are not needed."""
    reading, names = reading_of(config), config.data.train
    if reading.medium:  # A record may name a file anywhere, in a bucket too.
        raise NotSearched("images and clips are searched only during training")
    _check_size(sum(_size_on_disk(name, config) for name in names))
    read = read_sources(names, config, reading)
    sources = [[shard for shard in read[name] if shard.size] for name in names]
    _check_size(sum(shard.size for shards in sources for shard in shards))  # The files may be compressed.
    sources = without_unlabelled(config, names, sources, reading, config.model.labels)[0]
    sources = clean(config, sources, reading)[0]
    split = Split() if config.data.eval else choose_split(config, sources, reading)
    content = [[shard.digest for shard in shards] for shards in sources]
    if digest([content, split.training_key]) != manifest.hashes["train_data"]:
        raise NotSearched("it has changed since")
    return Side([shard for shards in sources for shard in shards], reading, split)


def _size_on_disk(source: str, config: Config) -> int:
    """It refuses any source but local files, before anything is opened."""
    if storage.in_bucket(source) or ("public:" in source and storage.in_bucket(config.data.dir or "")):
        raise NotSearched("it is not on this machine's disks")
    kind, colon, argument = source.partition(":")
    if not colon or kind == "public" or kind not in registry.options("source"):
        patterns = [source]
    elif kind in ("files", "parallel"):
        patterns = argument.split("+") if kind == "parallel" else [argument]
    else:
        raise NotSearched(f"only files are searched, and it comes from the source {kind}")
    return sum(stamp[0] for pattern in patterns for stamp in files_in(pattern, config).stamps.values())


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise NotSearched(f"it has over {MAX_BYTES:,} bytes. The task overlap searches any amount")
