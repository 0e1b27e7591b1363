"""Config fields that a user's layer leaves unread, though the run's record shows them."""

import dataclasses
import logging
import re
from typing import Any

import jax

from jaxformer.core.errors import warn_once
from jaxformer.layers.block import Block
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.options import Mixer, Mlp
from jaxformer.layers.positions import NoPosition
from jaxformer.models.config import ModelConfig
from jaxformer.models.network import Network
from jaxformer.objectives.model import Features
from jaxformer.training.checks.probing import row_count

logger = logging.getLogger(__name__)

# The fields that each kind of part is expected to apply.
_APPLIED_BY = {
    Mixer: (
        "position",
        "window",
        "num_kv_heads",
        "qk_norm",
        "qk_norm_across_heads",
        "attention_scale",
        "attention_softcap",
        "attention_dropout",
        "attention_gate",
        "attention_sinks",
        "value_residuals",
    ),
    Mlp: ("activation", "mlp_dim", "num_experts"),
    Block: ("norm_placement", "parallel_residual"),
}


def warn_of_unread_fields(config: ModelConfig, batch: Features) -> None:
    """A field has no effect if the model traces to the same computation without it."""
    plain = ModelConfig(position=NoPosition())
    suspects = {
        name: part
        for part in config.user_parts
        for kind, names in _APPLIED_BY.items()
        for name in names
        if isinstance(part, kind) and getattr(config, name) != getattr(plain, name)
    }
    as_set = _trace(config, batch) if suspects else None
    for name, part in suspects.items():
        if as_set and _trace(dataclasses.replace(config, **{name: getattr(plain, name)}), batch) == as_set:
            value = getattr(getattr(config, name), "option_name", getattr(config, name))
            warn_once(
                logger,
                f"model.{name}={value} has no effect on a model with {part.option_name}, which does not apply it. An"
                " arm that does apply it differs from this one in that too.",
            )


def _trace(config: ModelConfig, batch: Features) -> str | None:
    def run(key: jax.Array, batch: Features) -> Any:
        dropout = Dropout(jax.random.split(key, row_count(batch)))
        network = Network(dataclasses.replace(config, attention_backend="reference", remat="none"))
        return network.init_with_output(key, batch, dropout=dropout)[0]

    try:
        return re.sub("0x[0-9a-f]+", "", str(jax.make_jaxpr(run)(jax.random.key(0), batch)))
    except Exception:  # The part needs the field, and so has read it.
        return None
