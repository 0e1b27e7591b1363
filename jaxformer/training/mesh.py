"""Checks that a run's batch and model can be split over its mesh."""

import math
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from jaxformer.core.errors import UserError
from jaxformer.parallel.mesh import BATCH_AXES, PLACEMENT, make_mesh
from jaxformer.training.config import Config


def checked_mesh(config: Config, devices: Sequence[Any] | None = None) -> Mesh:
    mesh = make_mesh(config.mesh, devices)
    check_fits_mesh(config, dict(mesh.shape))
    return mesh


def check_fits_mesh(config: Config, sizes: dict[str, int]) -> None:
    """`sizes` holds the size of each mesh axis."""
    model, train, parts = config.model, config.train, math.prod(sizes[name] for name in BATCH_AXES)
    if train.batch_size % (parts * train.microbatches):
        raise UserError(
            f"train.batch_size={train.batch_size} cannot be split over {parts} devices (mesh.data x fsdp x expert) and"
            f" train.microbatches={train.microbatches}. Use a multiple of {parts * train.microbatches}."
        )
    if sizes["context"] > 1 and not model.family.splits_rows:
        raise UserError(f"model.family={model.family.option_name} reads a row token by token. Set mesh.context=1.")
    dimensions = [
        ("model.width", model.width, "width"),
        ("data.seq_len", config.data.seq_len, "length"),
        ("The length of the rows with the objective's targets", config.objective.name.lengths(config).inputs, "length"),
    ]
    for layer in model.layers:
        dimensions += [("model.num_heads", layer.num_heads, "heads"), ("model.mlp_dim", layer.mlp_size, "hidden")]
        if layer.num_experts > 1:
            dimensions.append(("model.num_experts", layer.num_experts, "experts"))
    for field, size, axis in dimensions:
        if size % math.prod(sizes[name] for name in PLACEMENT[axis]):
            over = " x ".join(f"mesh.{name}={sizes[name]}" for name in PLACEMENT[axis] if sizes[name] > 1)
            raise UserError(f"{field}={size} cannot be split over {over} devices.")
