"""What MODEL names, a run or a Hugging Face model, in one form."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints import checkpoints
from jaxformer.checkpoints.folder import check_format
from jaxformer.checkpoints.migration import FORMER_DEFAULTS, usage_in, with_effect
from jaxformer.checkpoints.stored import Checkpoint, Weights
from jaxformer.checkpoints.usage import Usage
from jaxformer.core import registry
from jaxformer.core.errors import UserError, suggestion, warn_once
from jaxformer.core.validate import Flat
from jaxformer.models.config import Head
from jaxformer.objectives.objective import Objective
from jaxformer.objectives.speech import Transcribe
from jaxformer.objectives.task import Task
from jaxformer.pretrained.adapted import Adapted, base_of
from jaxformer.pretrained.assembled import assembled
from jaxformer.pretrained.hf import hub, peft
from jaxformer.pretrained.hf.classifiers import REGRESSION
from jaxformer.pretrained.hf.common_keys import PASSED_ON
from jaxformer.pretrained.hf.decoding import kept_generation
from jaxformer.pretrained.hf.importing import Imported, under_model
from jaxformer.pretrained.hf.sentence import changed_from_default, read_sentence_model, shorter_limit, tokenizer_limit
from jaxformer.pretrained.inherited import INHERITED, OF_EMBEDDERS, inherited_fields
from jaxformer.pretrained.model import Pretrained
from jaxformer.tokenization.config import TokenizerKind, load_tokenizer
from jaxformer.tokenization.files import FromFile

logger = logging.getLogger(__name__)

MAX_BASES = 20
_KEPT_KEYS = (*PASSED_ON, "id2label", "pad_token_id")

_opening: list[str] = []


@dataclass(frozen=True)
class OpenedModels:
    """The pretrained models that a run's config names. They travel beside the config, which stays plain data."""

    base: Pretrained | None = None  # model.pretrained.
    frozen: Mapping[str, Pretrained] = field(default_factory=dict)  # A teacher or a reference, by the objective's name.

    @property
    def tokenizer_source(self) -> Pretrained | None:
        """The model whose tokenizer the run takes."""
        return next((model for model in (self.base, *self.frozen.values()) if model and model.tokenizer_model), None)

    def tokenizer_model(self, kind: TokenizerKind) -> bytes | None:
        source = self.tokenizer_source
        return kind.as_chosen(source.tokenizer_model) if source and source.tokenizer_model and kind.reads_text else None

    def label_sets(self, head: Head) -> list[tuple[str, ...]]:
        """The labels of each model that has this head, a teacher's first."""
        return [model.labels for model in (*self.frozen.values(), self.base) if model and model.head == head]

    def identities(self, cache: Path) -> dict[str, dict[str, str]]:
        """A manifest's record of every model that the run reads."""
        models = {"base": self.base, **self.frozen}
        return {name: model.weights.identity(cache) for name, model in models.items() if model and model.weights}

    def translates(self, objective: Objective, steps: int) -> bool:
        """Whether the model will write speech down in English, after so many steps."""
        inherited = bool(self.base and not steps and self.base.usage.translates)
        return inherited or (isinstance(objective, Transcribe) and objective.translate)

    def usage(self, task: Task, steps: int) -> Usage:
        """How the model will expect its rows after training on the task for so many steps."""
        base = self.base
        usage = Usage.of_run(task, base.usage.stop_tokens if base else ())
        if base and base.head == task.model.head:
            usage = usage._replace(sentence_settings=base.usage.sentence_settings)
        if base and not steps and base.head == task.model.head == "vocabulary":
            # It has learnt nothing of this objective's rows, and a T5 with no end to its source is lost.
            # It decodes as any run does, or a sweep's untrained arm would search while the others did not.
            return base.usage._replace(stop_tokens=usage.stop_tokens, decoding=())
        return usage._replace(generation=base.usage.generation) if base else usage


def open_model(spec: str, base: str | None = None) -> Pretrained:
    """RUN, RUN@STEP, RUN@best, a Hugging Face or PEFT folder, ID or ID@REVISION. `base` says where an adapter's is."""
    if len(_opening) > MAX_BASES:
        raise UserError(f"{_opening[0]} rests on more than the limit of {MAX_BASES} adapters, or on itself.")
    _opening.append(spec)
    try:
        model = _open(spec, base)
    finally:
        _opening.pop()
    if base and not (isinstance(model.weights, Adapted) and model.weights.base_paths):
        raise UserError(f"model.pretrained has no effect on {spec}, which holds all its weights itself.")
    return model


def _open(spec: str, base: str | None) -> Pretrained:
    name, revision = checkpoints.split_at(spec)
    folder = storage.path(name)
    if spec.count("+") == 1 and ("+" in revision or not folder.exists()):
        image, text = (open_model(part) if part else None for part in spec.split("+"))
        return assembled(spec, image, text)
    if (folder / "manifest.json").exists() and (folder / "checkpoints").exists():
        return _run(spec, base)
    if (folder / "sweep.json").exists() or (folder / "manifest.json").exists():
        raise UserError(f"{name} has no checkpoint of its own. Name a run that has saved one, such as a sweep's trial.")
    hub_id = None if folder.is_dir() else name
    if revision and not hub_id:
        raise UserError(f"{name} is a folder but no run, so it has no @{revision}.")
    if hub_id and (folder.exists() or storage.in_bucket(name) or name.startswith((".", "/", "~"))):
        raise UserError(
            f"{name} {'is a file' if folder.exists() else 'does not exist'}. Name a model's folder or its hub id."
        )
    try:
        folder = hub.fetch(hub_id, revision or None) if hub_id else folder
    except UserError:
        if "/" not in name or not folder.parent.is_dir():
            raise
        nearest = suggestion(name, map(str, folder.parent.iterdir()))
        raise UserError(f"{name} does not exist in {folder.parent}, nor could the hub supply it.{nearest}") from None
    if (folder / peft.SETTINGS).exists():
        return _from_peft(spec, hub.fetch(hub_id, folder.name, weights=True) if hub_id else folder, base)
    types = tuple(registry.options("hf_model").values())
    return _imported(spec, folder, hub_id, "" if hub_id else repr(storage.files_of(folder)), types)


def _run(spec: str, base: str | None) -> Pretrained:
    run, step = checkpoints.locate(spec)
    config, manifest, result = run.config() or {}, run.required_manifest(), run.result()
    if not checkpoints.split_at(spec)[1] and (status := result.status if result else "unfinished") != "done":
        warn_once(logger, f"The status of {spec} is {status}, so these are the weights of its step {step}.")
        spec = f"{spec}@{step}"  # Results carry this name, and must not pass for those of the finished run.
    weights: Weights = Checkpoint(run.checkpoints / str(step))
    if record := manifest.adaptation:
        weights = Adapted(
            spec,
            weights,
            lambda: open_model(base or base_of(manifest, run.path)),
            frozenset(record["borrowed"]),
            record["sha256"],
            config["model.quantization"],
            record["constants"],
        )
    facts = {"model": manifest.model, "hashes": manifest.hashes, "precision": manifest.actual_precision}
    return dataclasses.replace(of_run(spec, config, facts, run.tokenizer_model(), weights), run=run.path)


def _from_peft(spec: str, folder: Path, named: str | None) -> Pretrained:
    base = open_model(named or peft.base_named(spec, folder))
    described = _with_sentence_files(base, spec, folder)
    file = peft.PeftAdapter(spec, folder, described)
    notes = file.notes
    check_format(folder, notes.get("jaxformer_format", 1))
    fields, base_paths = dict(file.fields), file.base_paths
    template = file.chat_template
    if tokenizer_model := file.tokenizer_model():
        if load_tokenizer(FromFile(), tokenizer_model).named_templates:
            template = None  # It would take the place of all of them, also of the one for tools.
        fields = {path: value for path, value in fields.items() if not path.startswith("tokenizer.")}
        fields["tokenizer.kind"] = "file"
    if fields.get("model.multi_label") and not base.has_head(file.head, file.labels):
        fields["model.multi_label"] = False
    if notes.get("multi_label") or ("multi_label" in notes and "model.multi_label" in fields):
        fields["model.multi_label"] = notes["multi_label"]
    usage = described.usage
    if file.head == "sequence" and tokenizer_model and not usage.sentence_settings:
        usage = usage._replace(max_tokens=shorter_limit(tokenizer_limit(folder), fields.get("model.max_positions")))
    return dataclasses.replace(
        base,
        spec=spec,
        fields=fields | ({"tokenizer.chat_template": template} if template else {}),
        tokenizer_model=tokenizer_model or base.tokenizer_model,
        has_update=True,
        head=file.head,
        labels=file.labels,
        weights=Adapted(spec, file, lambda: base, base_paths, notes.get("sha256"), file.quantization, file.constants),
        usage=Usage.stored(notes["usage"]) if "usage" in notes else usage,
    )


def _with_sentence_files(base: Pretrained, spec: str, folder: Path) -> Pretrained:
    """The base, with the pooling, prompts and length limit that sentence-transformers saved beside an adapter."""
    try:
        saved = read_sentence_model(folder)
    except UserError as error:
        raise UserError(f"{spec}: {error}") from None
    if not saved.passed_on:
        return base
    fields = {path: value for path, value in base.fields.items() if path not in OF_EMBEDDERS}
    limit = saved.max_tokens(fields.get("model.max_positions"))
    return dataclasses.replace(
        base,
        fields=fields | under_model(changed_from_default(saved.fields)),
        head="embedding" if saved.fields else base.head,
        usage=base.usage._replace(max_tokens=limit, sentence_settings=saved.passed_on),
    )


@lru_cache(8)
def _imported(spec: str, folder: Path, hub_id: str | None, stamps: str, types: tuple[type, ...]) -> Pretrained:
    """The cache misses if the files' `stamps` change, or if the user registers a model type anew."""
    model = Imported(spec, folder, hub_id)
    fields = model.fields | ({"tokenizer.kind": "file"} if model.tokenizer_model else {})
    reads = model.model.family.has_source
    usage = Usage(
        reads,
        reads,
        model.stop_tokens,
        model.max_tokens,
        model.source_tokens,
        translates=model.translates,
        language=model.language,
        decoding=tuple(model.decoding.items()),
        sentence_settings=model.sentence.passed_on,
        regresses=model.hf_config.get("problem_type") == REGRESSION,
        generation=kept_generation(model.hf_config),
        hf_keys=json.dumps({key: x for key, x in model.hf_config.items() if key in _KEPT_KEYS}),
    )
    kind, dtype = model.hf_model.option_name, "auto" if model.dtype == "bfloat16" else "float32"
    return Pretrained(
        spec, fields, model.head, model.labels, model.tokenizer_model, model, kind, usage=usage, dtype=dtype
    )


def of_run(spec: str, config: Flat, manifest: dict[str, Any], tokenizer_model: bytes, weights: Weights) -> Pretrained:
    known, facts = inherited_fields(), manifest["model"]
    fields = {
        path: value
        for path, value in config.items()
        if path.startswith(INHERITED) and not (path in known and known[path].execution)
    }
    fields |= {f"model.{name}": facts[name] for name in ("vocab_size", "max_positions")}
    fields |= {"model.pretrained": None, "model.labels": [], "tokenizer.specials": facts["specials"]}
    fields |= {"model.quantization": "none", "tokenizer.chat_template": facts.get("chat_template")}
    prefix = f"model.{fields['model.family']}."  # A table of positions keeps its size, whatever the inputs' becomes.
    for table, inputs in (("table_size", "image_size"), ("table_seconds", "seconds")):
        if fields.get(prefix + table, 0) is None and fields.get(f"{prefix}image_width") in (
            None,
            fields[prefix + inputs],
        ):
            fields[prefix + table] = fields[prefix + inputs]
    precision = manifest["precision"]
    unused = [path for path in fields.keys() - with_effect(fields) if fields[path] == FORMER_DEFAULTS[path]]
    return Pretrained(
        spec,
        fields,
        facts["head"],
        tuple(facts["labels"]),
        tokenizer_model,
        weights,
        facts["model_type"],
        manifest["hashes"],
        Usage.stored(usage_in(config) | facts),
        has_update=facts.get("has_update", False),
        dtype="auto" if precision["dtype"] == "bfloat16" and "dtype" in precision["auto"] else precision["dtype"],
        not_chosen=(*(f"model.{name}" for name in precision["auto"]), *unused),
    )
