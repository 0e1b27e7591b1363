"""From what the user wrote to the checked, frozen Config of a run, and the pretrained models that it names."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxformer import storage
from jaxformer.checkpoints import trust
from jaxformer.core import registry, user_code
from jaxformer.core.editable import unset_paths
from jaxformer.core.errors import UserError
from jaxformer.core.load import ConfigLike, warn_of_unused
from jaxformer.core.validate import Flat, build, flatten
from jaxformer.models.fields import OVERRIDES, merged_overrides, model_config
from jaxformer.objectives.kinds import (
    MediaObjective,
    as_kind,
    check_objective,
)
from jaxformer.objectives.online import OnlineObjective
from jaxformer.parallel import hosts
from jaxformer.pretrained.adapted import Adapted
from jaxformer.pretrained.configured import tokenizer_of
from jaxformer.pretrained.hf.peft import PeftAdapter
from jaxformer.pretrained.inherited import OF_EMBEDDERS, architecture_fields, inherited_fields
from jaxformer.pretrained.kept_models import open_or_copy
from jaxformer.pretrained.model import Pretrained
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.callbacks import files_named_by
from jaxformer.training.config import Config
from jaxformer.training.edits import run_choices
from jaxformer.training.generator_fields import generator_changes
from jaxformer.training.load import load_config, typed_overrides, with_overrides
from jaxformer.training.set_configs import set_configs


def resolve(
    config: ConfigLike,
    overrides: Mapping[str, Any] | None = None,
    base: Pretrained | None = None,
    kept_defaults: Flat | None = None,
    copies_in: Path | None = None,
) -> tuple[Config, OpenedModels]:
    """Loads a config, runs its imports, lets its pretrained models fill in what the user left unset, and validates.

    `base` stands in for model.pretrained, such as the result of a sweep's earlier stage that has yet to be trained.
    `kept_defaults` are an older folder's values for the fields that are still unset.
    `copies_in` is a run or a sweep, whose copies stand in for models that are gone.
    """
    fields = load_config(config, overrides)
    is_older = "data.layout" in (kept_defaults or {})  # A folder of format 1 or 2 goes on as it began.
    if spec := flatten(fields)["model.pretrained"]:
        base = base or open_or_copy(spec, copies_in)
        offered = _with_opened_targets(_as_first_read(base, copies_in), flatten(fields)["train.steps"])
        fields = _filled_from(offered, fields, merges=not is_older)
    if kept_defaults:
        unset = unset_paths(fields)
        fields = with_overrides(fields, {path: value for path, value in kept_defaults.items() if path in unset})
    typed = validate(fields := _with_chat_settled(fields, base))
    if typed.retain.replay and not (typed.retain.replay_from or is_older):
        raise UserError(
            "retain.replay would train on retain.data, whose score then could not show forgetting. Name other"
            " records of that kind in retain.replay_from."
        )
    opened = open_models(typed, base, copies_in)
    if (teacher := opened.tokenizer_source) and teacher is not base:  # A student from scratch takes its tokenizer.
        typed = validate(_filled_from(teacher, fields, "tokenizer."))
    typed = scored_as_trained(typed, opened)
    warn_of_unused(overrides or {}, [typed])
    trust.remember_own(typed)
    if typed.user_source:
        typed = dataclasses.replace(typed, user_choices=run_choices(typed, opened))
    return typed, opened


def validate(fields: ConfigDict) -> Config:
    """Checks every field of a loaded config, after the objective and the adaptation method have set theirs."""
    flat = flatten(fields)
    user_code.run_imports(flat["imports"])
    config = _build(flat)
    changes = as_kind(config.objective.name, MediaObjective).changes(config) | config.adapt.method.changes(config)
    if changes := changes | generator_changes(config):
        config = _build(flat | changes)
    check_objective(config)
    of_sets = set_configs(config).values()
    source = user_code.source_behind(config.imports, config, *config.model.layers)
    source = (*source, *files_named_by(config.train.callbacks).items())
    inputs = user_code.inputs_behind(config.imports, config, *config.model.layers, *of_sets)
    return dataclasses.replace(config, user_source=source, user_inputs=inputs)


def open_models(config: Config, base: Pretrained | None = None, copies_in: Path | None = None) -> OpenedModels:
    """model.pretrained, unless that `base` is open already, and the frozen models that the objective consults."""
    spec = config.model.pretrained
    base = base or (open_or_copy(spec, copies_in) if spec else None)
    named = config.objective.name.other_models(config)
    return OpenedModels(
        base, {name: base if base and x == spec else open_or_copy(x, copies_in) for name, x in named.items()}
    )


def scored_as_trained(config: Config, opened: OpenedModels) -> Config:
    """A model that learns to translate speech is scored on its translations."""
    if config.eval.task.modality != ("audio",):
        return config
    translates = opened.translates(config.objective.name, config.train.steps)
    if config.decode.translate and not translates:
        raise UserError(
            "decode.translate would score translations, and this run learns to transcribe. Leave it out, or set"
            " objective.transcribe.translate if the texts are translations."
        )
    return dataclasses.replace(config, decode=dataclasses.replace(config.decode, translate=translates))


def _build(flat: Flat) -> Config:
    config = build(Config, {path: value for path, value in flat.items() if not path.startswith("model.")})
    sampler = config.objective.name.sampler
    if sampler not in (None, "auto") and config.decode.sampler.option_name == "auto" and config.eval.generates:
        return _build(flat | {"decode.sampler": sampler})  # So that its settings count.
    return dataclasses.replace(config, model=model_config(flat, config.objective.name.head))


def _with_chat_settled(fields: ConfigDict, base: Pretrained | None) -> ConfigDict:
    """Online training asks in a chat if the model has a chat template, unless prompt.chat is set."""
    flat = flatten(fields)
    objective = registry.options("objective").get(flat["objective.name"], object)
    if not issubclass(objective, OnlineObjective) or "prompt.chat" not in unset_paths(fields):
        return fields
    tokenizer = base and tokenizer_of(base)
    has_template = flat["tokenizer.chat_template"] or (tokenizer and tokenizer.chat_template)
    return with_overrides(fields, {"prompt.chat": True}) if has_template else fields


def _as_first_read(base: Pretrained, folder: Path | None) -> Pretrained:
    """Without its prompts, truncation and similarity, if the run or the sweep in `folder` predates those fields.

    Nor did such a run read the pooling that sentence-transformers saved beside a LoRA.
    """
    if not (folder and base.head == "embedding"):
        return base
    of_run, of_sweep = (hosts.run_on_main(storage.read_json, folder / name) for name in ("config.json", "sweep.json"))
    stored = flatten(of_run) if of_run else (of_sweep or {}).get("base")
    if not stored or stored.keys() & OF_EMBEDDERS:
        return base
    fields = base.fields
    if isinstance(base.weights, Adapted) and isinstance(base.weights.trained, PeftAdapter):
        pooling, of_base = ("model.embedding_pooling", "model.unit_embeddings"), base.weights.base.fields
        fields = {path: x for path, x in fields.items() if path not in pooling}
        fields |= {path: of_base[path] for path in pooling if path in of_base}
    return dataclasses.replace(base, fields={path: x for path, x in fields.items() if path not in OF_EMBEDDERS})


def _with_opened_targets(base: Pretrained, steps: int) -> Pretrained:
    """transformers trains BART on targets that open with <s>, whether or not its generation forces that token."""
    if not steps or base.model_type != "bart" or base.hashes or base.fields.get("model.first_token") is not None:
        return base
    tokenizer = tokenizer_of(base)
    opening = tokenizer.template(False).before if tokenizer else ()
    if len(opening) != 1:
        return base
    return dataclasses.replace(base, fields=base.fields | {"model.first_token": opening[0]})


def _filled_from(model: Pretrained, fields: ConfigDict, prefix: str = "", merges: bool = False) -> ConfigDict:
    """The model's values in those fields under `prefix` that the user has not set. Special tokens add up."""
    present, unset = flatten(fields), unset_paths(fields)
    offered = {path: value for path, value in model.fields.items() if path.startswith(prefix)}
    added = typed_overrides({"tokenizer.specials": present["tokenizer.specials"]})["tokenizer.specials"]
    specials = list(dict.fromkeys([*offered.pop("tokenizer.specials", ()), *added]))
    if present["tokenizer.kind"] == "ids":  # The data has been through the model's tokenizer already.
        offered = {path: value for path, value in offered.items() if not path.startswith("tokenizer.")}
        offered["tokenizer.vocab_size"] = model.fields["model.vocab_size"]
    elif "tokenizer.kind" in offered:
        _check_same_tokenizer(model, {path: value for path, value in present.items() if path not in unset})
    if present["objective.name"] not in ("classify", "classify_image"):  # It describes a head that is not kept.
        offered.pop("model.multi_label", None)
    open_fields = unset - {"model.pretrained", *model.not_chosen}
    taken = {path: value for path, value in offered.items() if path in open_fields}
    # A run's config.json leaves nothing open, and already lists what its layers kept of the model's overrides.
    leaves_open = any(path in taken for path in architecture_fields().keys() - OF_EMBEDDERS if path.count(".") == 1)
    if not (merges and leaves_open):  # A run that predates these fields was trained without them.
        taken = {path: value for path, value in taken.items() if path not in OF_EMBEDDERS}
    if OVERRIDES in taken or (merges and leaves_open):
        given = {OVERRIDES, "model.num_layers"} - unset
        taken |= merged_overrides(offered, typed_overrides({path: present[path] for path in given}))
    return with_overrides(fields, taken | {"tokenizer.specials": specials})


def _check_same_tokenizer(model: Pretrained, chosen: Flat) -> None:
    known = inherited_fields()
    for path, value in chosen.items():
        decides_ids = path.startswith("tokenizer.") and not path.endswith((".specials", ".chat_template"))
        decides_ids &= path != "tokenizer.file.rebuild" or bool(model.hashes)  # Only a run has settled that.
        if decides_ids and value != model.fields.get(path, known[path].default):
            raise UserError(
                f"{model.spec} brings its own tokenizer, so {path}={value} would give its embeddings other tokens."
                " Leave the field out."
            )
