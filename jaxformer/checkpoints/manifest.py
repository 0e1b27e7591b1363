"""manifest.json: everything beside the config that decides a run's numbers."""

import hashlib
import logging
import platform
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

import jaxformer
from jaxformer.adaptation.layout import freezes
from jaxformer.adaptation.lora import Lora
from jaxformer.checkpoints.folder import FORMAT
from jaxformer.core import record
from jaxformer.core.errors import warn_once
from jaxformer.core.shipped import PACKAGE
from jaxformer.data.corpus import Corpus
from jaxformer.data.task import Task
from jaxformer.data.vocabulary import specials_of
from jaxformer.parallel import hosts
from jaxformer.parallel.runtime import core_count
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.config import Config
from jaxformer.training.precision import describe_precision

logger = logging.getLogger(__name__)

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "sentencepiece", "tokenizers", "numpy")

_packages = cache(metadata.packages_distributions)


@cache
def code_version() -> dict[str, Any]:
    content = hashlib.sha256()
    for file in sorted(PACKAGE.rglob("*.py")):
        if file.relative_to(PACKAGE).parts[0] not in ("shipped", "cli", "reporting"):  # They decide no result.
            content.update(file.read_bytes().replace(b"\r\n", b"\n"))
    checkout = not (PACKAGE / "shipped").is_dir()
    return {"version": jaxformer.__version__, "sha256": content.hexdigest(), "checkout": checkout}


def library_versions(modules: tuple[str, ...] = ()) -> dict[str, str]:
    """Of those that decide any result, and of the packages that these modules come from."""
    more = [name for module in modules for name in _packages().get(module, ())]
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in (*LIBRARIES, *more)}


def describe(config: Config, opened: OpenedModels, corpus: Corpus, mesh: Mesh) -> dict[str, Any]:
    """The manifest of a run that starts now."""
    source, leaks = (
        record.digest(config.user_source),
        [*_leaks(config, opened, corpus), *_doubts_of_base(config, opened)],
    )
    for leak in leaks:
        warn_once(logger, leak)
    return {
        "jaxformer_format": FORMAT,
        "code": code_version(),
        "libraries": library_versions(),
        "devices": {
            "kind": mesh.devices.flat[0].device_kind,
            "cores": core_count(),
            "hosts": hosts.count(),
            "mesh": dict(mesh.shape),
        },
        "precision": describe_precision(config),
        "hashes": corpus.hashes | {"source": source},
        "pretrained": opened.identities(config.cache),
        "first_source": source,
        "identity": record.identity(config),
        "model": describe_model(corpus.task, opened),
        "task": _task(config),
        "data": corpus.counts,
        "warnings": corpus.warnings + leaks,
        "directory": str(Path.cwd()),  # Where the config's relative paths start.
        "started_from": None,
        "history": [],
    }


def describe_model(task: Task, opened: OpenedModels) -> dict[str, Any]:
    """What the config leaves open, so that the model can be loaded without its data or its objective."""
    config, model = task.config, task.model
    return {
        "head": model.head,
        "labels": list(model.labels),
        "vocab_size": model.vocab_size,
        "max_positions": model.max_positions,
        "specials": list(specials_of(config)),
        **opened.usage(task, config.train.steps)._asdict(),
        "chat_template": task.tokenizer.given_template,
        "has_update": isinstance(config.adapt.method, Lora),
        "model_type": opened.base and opened.base.model_type,
    }


def _task(config: Config) -> dict[str, Any]:
    """What a comparison needs to tell whether two runs' metrics are on one scale."""
    objective = config.objective.name
    settings = objective.comparability_key(config)
    return {
        "settings": {name: value for name, value in settings.items() if name not in objective.scales},
        "of_loss": {name: settings[name] for name in objective.scales},
        "counts_tokens": not objective.keys or objective.head in ("vocabulary", "span"),
    }


def _leaks(config: Config, opened: OpenedModels, corpus: Corpus) -> list[str]:
    models, ours = [*filter(None, [opened.base]), *opened.frozen.values()], corpus.hashes
    return [
        f"{model.spec} trained on documents that are held out here. Keep its data.holdout and data.split_seed."
        for model in models
        if not config.data.eval
        and model.hashes.get("train_text") == ours["train_text"]
        and model.hashes["eval_data"] != ours["eval_data"]
    ]


def _doubts_of_base(config: Config, opened: OpenedModels) -> Iterator[str]:
    base, kind = opened.base, config.model.quantization
    if not (base and base.weights) and freezes(config.adapt) and config.train.steps:
        yield "This run has no model.pretrained, so the weights that it freezes are random."
    if base and base.has_update and kind != "none":
        yield f"The update of {base.spec} is merged and then rounded to {kind}, which undoes part of it. lora keeps it."


def stale_parts(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """What has changed that makes a stored run's results an answer to another question."""
    names = {"data": "the data", "tokenizer": "the tokenizer", "source": "your Python source"}
    names |= {"evaluation": "what eval.task reads", "retain_data": "retain.data"}
    parts = [name for key, name in names.items() if old["hashes"].get(key) != new["hashes"].get(key)]
    parts += [
        f"the {name} weights" for name, identity in new["pretrained"].items() if old["pretrained"].get(name) != identity
    ]
    if old["code"]["sha256"] != new["code"]["sha256"] and new["code"]["checkout"]:
        parts.append("the source of this jaxformer checkout")
    if new["started_from"] and new["started_from"]["checkpoint"] != old["started_from"]["checkpoint"]:
        parts.append("the checkpoint that it started from")
    return parts


def environment_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """What has changed that may move a result's last bits."""
    return {
        f"{section}.{key}": (old[section].get(key), value)
        for section in ("code", "libraries", "devices")
        for key, value in new[section].items()
        if old[section].get(key) != value
    }
