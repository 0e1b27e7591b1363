"""From a ConfigDict to the typed Config, refusing anything unknown, ill-typed or impossible."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxformer.core import registry, user_code
from jaxformer.core.errors import UserError, suggestion
from jaxformer.core.settings import Field, all_fields, chosen_options, fields_of
from jaxformer.core.values import checked
from jaxformer.models.config import Head, ModelConfig
from jaxformer.training.config import Config

Flat = dict[str, Any]  # Values by dotted path.
_LEAVES = {bool, int, float, str, list, tuple, type(None)}

# What other codebases call our fields: too far in spelling for a suggestion by likeness alone.
_OTHER_NAMES = {
    "learning_rate": "optim.lr",
    "d_model": "model.width",
    "hidden_size": "model.width",
    "block_size": "data.seq_len",
    "max_steps": "train.steps",
    "beta1": "optim.adamw.b1",
    "beta2": "optim.adamw.b2",
    "grad_accum": "train.microbatches",
}


def validate(config: ConfigDict | Mapping[str, Any]) -> Config:
    """Runs the config's imports, then checks every field. Fields that it lacks take their defaults."""
    flat = flatten(config)
    user_code.run_imports(imports_of(flat))
    typed = with_head(flat, None)
    if changes := typed.objective.name.changes(typed) | typed.adapt.method.changes(typed):
        typed = with_head(flat | changes, None)
    typed.objective.name.check_config(typed)
    return dataclasses.replace(typed, user_source=user_source_of(typed))


def user_source_of(config: Config) -> tuple[tuple[str, str], ...]:
    source = user_code.run_imports(config.imports)
    for node in (config, *config.model.layers):
        for option in chosen_options(node):
            source |= user_code.source_of(type(option))
    return tuple(sorted(source.items()))


def with_head(flat: Flat, head: Head | None) -> Config:
    """The fields' own checks and the model's. Given a head, it suits a model that is not about to be trained."""
    known = dict(all_fields(Config))
    flat = {path: checked(value, field_at(path, known), path) for path, value in flat.items()}
    layer_overrides = flat.pop("model.layer_overrides", None) or {}
    typed = _build(Config, flat, "")
    model = _with_layers(typed.model, layer_overrides, flat, known)
    model = dataclasses.replace(model, head=head or typed.objective.name.head)
    model.check_stack()
    return dataclasses.replace(typed, model=model)


def flatten(tree: ConfigDict | Mapping[str, Any], prefix: str = "") -> Flat:
    """A nested config's values by dotted path, with references resolved."""
    flat: Flat = {}
    for key, value in tree.items():
        path = f"{prefix}{key}"
        if type(value) in _LEAVES:  # Asking whether each is a Mapping would slow a report of many runs.
            flat[path] = value
            continue
        if isinstance(value, ConfigDict):
            value = value.to_dict()
        if isinstance(value, Mapping) and path != "model.layer_overrides":
            flat |= flatten(value, f"{path}.")
        else:
            flat[path] = value
    return flat


def imports_of(flat: Flat) -> tuple[str, ...]:
    field = next(field for field in fields_of(Config) if field.name == "imports")
    return checked(flat.get("imports", ()), field, "imports")


def field_at(path: str, known: Mapping[str, Field]) -> Field:
    """The field at a dotted path, or an error that suggests what was meant."""
    if path in known:
        return known[path]
    if inside := [name for name in known if name.startswith(f"{path}.")]:
        raise UserError(f"{path} is a section, not a field. Set one of its fields, such as {inside[0]}.")
    leaf = path.rpartition(".")[2]
    meant = [name for name in known if name.rpartition(".")[2] == leaf]
    meant += [ours for theirs, ours in _OTHER_NAMES.items() if difflib.get_close_matches(leaf, [theirs], cutoff=0.85)]
    hint = f" Did you mean {meant[0]}?" if meant else suggestion(path, known)
    raise UserError(f"Unknown field {path}.{hint or ' `jaxformer list fields` shows them all.'}")


def _build(cls: Any, flat: Flat, prefix: str) -> Any:
    values = {}
    for field in fields_of(cls):
        path = prefix + field.name
        if field.is_section:
            values[field.name] = _build(field.type, flat, f"{path}.")
        elif field.kind:
            name = flat.get(path, field.default)
            option = registry.lookup(field.kind, name, path)
            if fields_of(option) and any(name == other.name for other in fields_of(cls)):
                raise UserError(f"The {field.kind} {name!r} has the name of the field {prefix}{name}. Rename it.")
            values[field.name] = _build(option, flat, f"{prefix}{name}.")
        else:
            values[field.name] = checked(flat.get(path, field.default), field, path)
    built = cls(**values)
    if hasattr(built, "check"):
        built.check()
    return built


def _with_layers(
    model: ModelConfig, overrides: Mapping[Any, Any], flat: Flat, known: Mapping[str, Field]
) -> ModelConfig:
    """Applies model.layer_overrides, and checks the shapes of every layer."""
    per_layer: list[Flat] = [{} for _ in range(model.num_layers)]
    for selector, change in overrides.items():
        if not isinstance(change, Mapping):
            raise UserError(f"model.layer_overrides[{selector!r}] must be a dict of fields, but it is {change!r}.")
        for path, value in flatten(change, "model.").items():
            if not field_at(path, known).per_layer:
                raise UserError(f"{path} belongs to the whole model, so model.layer_overrides cannot change it.")
            value = checked(value, known[path], path)
            for index in _selected_layers(str(selector), model.num_layers):
                if per_layer[index].setdefault(path, value) != value:
                    raise UserError(f"model.layer_overrides gives layer {index} two values of {path}.")

    changes, usual = [], model.layers
    for index, change in enumerate(per_layer):
        layer = _build(ModelConfig, flat | change, "model.") if change else model
        if layer.position != model.position and layer.position.acts_on_embeddings:
            raise UserError(
                f"{layer.position.option_name} positions are added to the embeddings, not to layer {index}."
            )
        try:
            layer.check_layer()
        except UserError as error:
            raise UserError(f"Layer {index}: {error}" if change else str(error)) from None
        own = {field.name: getattr(layer, field.name) for field in fields_of(ModelConfig)}
        # The model's own window is a change too, in a layer that model.full_attention_every has taken it from.
        restored = {n for n, x in own.items() if f"model.{n}" in change and x != getattr(usual[index], n)}
        changes.append(tuple((n, x) for n, x in own.items() if x != getattr(model, n) or n in restored))
    return dataclasses.replace(model, layer_changes=tuple(changes) if any(changes) else ())


def _selected_layers(selector: str, num_layers: int) -> range:
    layers = range(num_layers)
    try:
        if ":" in selector:
            selected = layers[slice(*(int(part) if part.strip() else None for part in selector.split(":")))]
        else:
            selected = layers[layers[int(selector)] :][:1]
    except (ValueError, TypeError, IndexError):
        selected = range(0)
    if not selected:
        raise UserError(
            f"model.layer_overrides: {selector!r} names none of the {num_layers} layers."
            ' Use an index such as "0" or "-1", or a slice such as "1::2".'
        )
    return selected
