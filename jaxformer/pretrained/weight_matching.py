"""Matching a pretrained model's weights to another model's.

A new head, new tokens and fewer layers are allowed. Any other weight that is missing, spare or misshapen is an error.
"""

import dataclasses
import logging
import re
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxformer.adaptation.arrays import Quantizable
from jaxformer.checkpoints.stored import Arrays
from jaxformer.core.errors import UserError, warn_once
from jaxformer.core.validate import Flat
from jaxformer.models import heads
from jaxformer.models.config import Head, ModelConfig
from jaxformer.models.fields import merged_overrides, model_config, model_fields
from jaxformer.models.params import ParamInfo
from jaxformer.models.weights import matches
from jaxformer.pretrained.inherited import NOT_ARCHITECTURE
from jaxformer.pretrained.model import Pretrained

logger = logging.getLogger(__name__)

VOCABULARY_AXIS = {"embedding": 0, "readout/kernel": 1, "readout_bias": 0}


def model_of(base: Pretrained, head: Head, overrides: Flat) -> ModelConfig:
    """The pretrained model's config under this head, with some fields changed."""
    model = model_config(base.fields | overrides | merged_overrides(base.fields, overrides), head)
    return dataclasses.replace(model, labels=base.labels if head == base.head else ())


def to_read(
    base: Pretrained, model: ModelConfig, infos: dict[str, ParamInfo], mesh: Mesh, new: Sequence[str] | None = None
) -> Arrays:
    """The stored arrays that `model` takes, with the shardings of its own.

    For a model that will be trained, `new` has the patterns of what the base may lack, beside a head, new tokens
    and running state.
    """
    if base.weights is None:
        return {}
    stored, offered, new_head = base.weights.shapes, base.offers(model.head, model.labels), new is not None
    may_be_new = () if new is None else (*new, *base.lacks)
    may_be_new += tuple(path for path, info in infos.items() if new_head and info.role == "state")
    if new_head and not base.fields.get("model.projection_dims"):
        may_be_new += (heads.PROJECTION,)
    shapes = {path: info.shape for path, info in infos.items() if path in offered or not matches(path, may_be_new)}
    same_head = base.has_head(model.head, model.labels)
    problems, fresh = [], []
    for path, shape in shapes.items():
        if path not in offered and heads.is_head(path) and new_head and not same_head:
            fresh.append(path.partition("/")[0])
        elif path not in offered:
            problems.append(f"it has no trained {path}")
        elif not _grows(path, offered[path], shape, new_head):
            problems.append(f"its {path} is {offered[path]}, not {shape}")
    original = model_of(base, base.head, {})
    pairs = [] if "decoder" in base.lacks else list(zip(original.layers, model.layers, strict=False))
    if (
        "vision" not in base.lacks
        and (towers := (original.family.tower(original), model.family.tower(model)))
        and all(towers)
    ):
        pairs.append(towers)  # type: ignore[arg-type]
    for before, after in pairs:
        if before.head_size != after.head_size:  # The matrices may keep their shapes, and mean something else.
            problems.append(f"its attention heads have {before.head_size} features, not {after.head_size}")
    spare = [path for path in stored if path not in shapes and not _may_be_dropped(path, model, same_head)]
    if problems := problems + [f"its {path} would have no place" for path in spare]:
        raise UserError(f"The weights of {base.spec} do not fit: {_some(problems)}. {_cause(base, model)}")
    if fresh:
        why = (
            f"has the labels [{_some(base.labels)}], not [{_some(model.labels)}]"
            if base.head == model.head
            else "was not trained for this task"
        )
        warn_once(logger, f"{base.spec} {why}, so it gets new layers, which start at random: {_some(fresh)}.")
    if unused := [found[0] for path in stored if path not in shapes and (found := re.match(r"\w+/layer_\d+", path))]:
        warn_once(logger, f"Not used from {base.spec}: {_some(unused)}.")
    return {path: _abstract_array(infos[path], offered[path], mesh) for path in shapes if path in offered}


def _abstract_array(info: ParamInfo, shape: tuple[int, ...], mesh: Mesh) -> jax.ShapeDtypeStruct:
    array = dataclasses.replace(info, shape=shape).on(mesh)
    return Quantizable(shape, array.dtype, sharding=array.sharding) if info.is_quantizable else array


def grown(path: str, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A new token starts as the mean of the others, so that the model's predictions hardly move."""
    if array.shape == shape:
        return array
    axis = VOCABULARY_AXIS[path]
    return jnp.concatenate([array, array.mean(axis, keepdims=True).repeat(shape[axis] - array.shape[axis], axis)], axis)


def _grows(path: str, stored: tuple[int, ...], needed: tuple[int, ...], allowed: bool) -> bool:
    axis = VOCABULARY_AXIS.get(path) if allowed else None
    same_rank = len(stored) == len(needed)
    return same_rank and all(
        a <= b if i == axis else a == b for i, (a, b) in enumerate(zip(stored, needed, strict=True))
    )


def _may_be_dropped(path: str, model: ModelConfig, same_head: bool) -> bool:
    if heads.is_head(path):
        return not (same_head and path.partition("/")[0] in heads.PARTS[model.head])
    if model.family.has_source and model.head != "vocabulary" and path.startswith("decoder/"):
        return True
    found = re.match(r"(\w+)/layer_(\d+)", path)
    depths = {"encoder": model.encoder_layers, "vision": (model.family.tower(model) or model).num_layers}
    return bool(found and int(found[2]) >= (depths.get(found[1]) or model.num_layers))


def differences(base: Pretrained, model: ModelConfig) -> list[str]:
    """The fields of the architecture that have other values than the base's own."""
    before, after = model_fields(model_of(base, base.head, {})), model_fields(model)
    return [
        f"{path}={after[path]} (it has {value})"
        for path, value in before.items()
        if after.get(path, value) != value and path.removeprefix("model.") not in NOT_ARCHITECTURE
    ]


def _cause(base: Pretrained, model: ModelConfig) -> str:
    if model.family.tower(model) and model.family.option_name != base.fields["model.family"] and not base.lacks:
        return "To take parts of a model, name IMAGE_ENCODER+TEXT_MODEL, and leave out a side that starts at random."
    if changed := differences(base, model):
        return f"These fields differ from its own: {', '.join(changed)}."
    if base.head != model.head:
        return f"It has a {base.head} head, not a {model.head} head."
    return "Its files do not match its settings."


def _some(items: Iterable[str], most: int = 3) -> str:
    distinct = list(dict.fromkeys(items))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")
