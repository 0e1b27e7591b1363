"""Between the fields under `model`, by dotted path, and a checked ModelConfig."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.core.settings import Field, all_fields, fields_of
from jaxformer.core.validate import Flat, build, field_at, flatten
from jaxformer.core.values import checked
from jaxformer.models.config import Head, ModelConfig

OVERRIDES = "model.layer_overrides"


def model_config(flat: Flat, head: Head) -> ModelConfig:
    """The model that the fields under `model` describe. Fields of other sections are ignored."""
    overrides = checked(flat.get(OVERRIDES), Field(None, type=dict), OVERRIDES)
    flat = flat | {OVERRIDES: None}  # A dict would make the config unhashable, so `layer_changes` holds its effect.
    model = _with_layers(build(ModelConfig, flat, "model."), overrides or {}, flat)
    model = dataclasses.replace(model, head=head)
    model.check_stack()
    return model


def model_fields(model: ModelConfig) -> Flat:
    """The fields that decide what a model, or one of its layers, computes. Its layers' overrides are not among them."""
    return record.deciding(dataclasses.replace(model, layer_changes=()), "model.")


def merged_overrides(pretrained: Flat, given: Flat) -> Flat:
    """model.layer_overrides if a pretrained model has some: those of the layers that are kept, under the user's."""
    if not pretrained.get(OVERRIDES):
        return {}
    depth = given.get("model.num_layers") or pretrained.get("model.num_layers", ModelConfig.num_layers)
    kept = {at: x for at, x in pretrained[OVERRIDES].items() if not str(at).isdigit() or int(at) < depth}
    if not given.get(OVERRIDES):
        return {OVERRIDES: kept or None}
    layers = map(operator.or_, _by_layer(kept, depth), _by_layer(given[OVERRIDES], depth))
    changes = ({path.removeprefix("model."): value for path, value in layer.items()} for layer in layers)
    return {OVERRIDES: {str(index): change for index, change in enumerate(changes)}}


def _by_layer(overrides: Mapping[Any, Any], num_layers: int) -> list[Flat]:
    known = dict(all_fields(ModelConfig, "model."))
    per_layer: list[Flat] = [{} for _ in range(num_layers)]
    for selector, change in overrides.items():
        if not isinstance(change, Mapping):
            raise UserError(f"model.layer_overrides[{selector!r}] must be a dict of fields, but it is {change!r}.")
        for path, value in flatten(change, "model.").items():
            if not field_at(path, known).per_layer:
                raise UserError(f"{path} belongs to the whole model, so model.layer_overrides cannot change it.")
            value = checked(value, known[path], path)
            for index in _selected_layers(str(selector), num_layers):
                if per_layer[index].setdefault(path, value) != value:
                    raise UserError(f"model.layer_overrides gives layer {index} two values of {path}.")
    return per_layer


def _with_layers(model: ModelConfig, overrides: Mapping[Any, Any], flat: Flat) -> ModelConfig:
    """Applies model.layer_overrides, and checks the shapes of every layer."""
    changes, usual = [], model.layers
    for index, change in enumerate(_by_layer(overrides, model.num_layers)):
        layer = build(ModelConfig, flat | change, "model.") if change else model
        if layer.position != model.position and layer.position.acts_on_embeddings:
            raise UserError(
                f"{layer.position.option_name} positions are added to the embeddings, not to layer {index}."
            )
        try:
            layer.check_layer()
        except UserError as error:
            raise UserError(f"Layer {index}: {error}" if change else str(error)) from None
        values = {field.name: getattr(layer, field.name) for field in fields_of(ModelConfig)}
        # The model's own window is a change too, in a layer that model.full_attention_every has taken it from.
        restored = {n for n, x in values.items() if f"model.{n}" in change and x != getattr(usual[index], n)}
        changes.append(tuple((n, x) for n, x in values.items() if x != getattr(model, n) or n in restored))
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
