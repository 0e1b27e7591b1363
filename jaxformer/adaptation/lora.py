"""Low-rank updates. `Projection` says what they compute."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxformer.adaptation.arrays import Declared, Values, is_block_matrix
from jaxformer.adaptation.methods import Method
from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.core.settings import setting
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.projection import Projection
from jaxformer.models.config import ModelConfig
from jaxformer.models.network import NOISE_KEY
from jaxformer.models.weights import matches
from jaxformer.training.config import Config


def updated(paths: Collection[str]) -> list[str]:
    """The modules that have a low-rank update, each with its closing slash."""
    return [path.removesuffix("lora_a") for path in paths if path.endswith("/lora_a")]


def scale_of(alpha: Any, rank: int, stabilized: bool) -> Any:
    return alpha / (rank**0.5 if stabilized else rank)


@register("method", "lora")
@dataclass(frozen=True)
class Lora(Method):
    """Each target matrix W acts as W + scale x A B, where A and B are narrow and B starts at zero."""

    trains = ("lora_*",)
    rank: int = setting(8, "Columns of A and rows of B.", minimum=1)
    alpha: float = setting(16.0, "The scale is this over the rank.", above=0, traced=True)
    rank_stabilized: bool = setting(False, "Divide by the rank's root instead, so that a rate suits any rank.")
    dropout: float = setting(0.0, "Dropout on what A reads.", minimum=0, below=1, traced=True, zero_is_structure=True)
    targets: tuple[str, ...] = setting(
        (), "Path patterns of projections, such as query,value. Empty: all in the blocks but routers."
    )
    dora: bool = setting(False, "Train each output's length apart from its direction, as in DoRA.")

    def added(self, weights: Mapping[str, Declared]) -> dict[str, Declared]:
        kernels, added = [path for path in weights if path.endswith("/kernel")], {}
        for pattern in self.targets:
            if not any(matches(path, [pattern]) for path in kernels):
                names = dict.fromkeys(name for path in kernels for name in path.split("/")[:-1])
                raise UserError(
                    f"adapt.{self.option_name}.targets has {pattern!r}, which matches no projection. Their paths"
                    f" consist of: {', '.join(names)}. The embeddings, and a readout that is tied to them, are none."
                )
        for path in kernels:
            if matches(path, self.targets) if self.targets else is_block_matrix(path):
                (*count, inputs, outputs), (*axis, of_inputs, of_outputs) = weights[path][:2]
                module = path.removesuffix("kernel")
                added[f"{module}lora_a"] = Declared((*count, inputs, self.rank), (*axis, of_inputs, None))
                added[f"{module}lora_b"] = Declared((*count, self.rank, outputs), (*axis, None, of_outputs))
                if self.dora:
                    added[f"{module}lora_magnitude"] = Declared((*count, outputs), (*axis, of_outputs))
        return added

    def start(self, model: ModelConfig, weights: Values, new: Mapping[str, Declared], key: jax.Array) -> Values:
        values = {}
        for module in updated(new):
            shape, own = new[f"{module}lora_a"].shape, jax.random.fold_in(key, _number(module))
            values[f"{module}lora_a"] = jax.random.uniform(own, shape, minval=-1) * shape[-2] ** -0.5  # As in PEFT.
            values[f"{module}lora_b"] = jnp.zeros(new[f"{module}lora_b"].shape)
            if self.dora:
                values[f"{module}lora_magnitude"] = Projection.of(weights, module).norms()
        return values

    def constants(self, paths: Collection[str]) -> Values:
        scale = jnp.float32(self.alpha) * scale_of(1.0, self.rank, self.rank_stabilized)
        return {f"{module}lora_scale": scale for module in updated(paths)}

    def noise(self, paths: Collection[str], dropout: Dropout) -> Values:
        if dropout.keys is None or (isinstance(self.dropout, float) and not self.dropout):
            return {}
        own = Dropout(dropout.fork(NOISE_KEY).keys, self.dropout)
        return {f"{module}dropout": own.fork(_number(module)) for module in updated(paths)}


@register("method", "qlora")
class QuantizedLora(Lora):
    """The same on a base whose blocks are stored in 4 bits, or as model.quantization says."""

    def changes(self, config: Config) -> dict[str, Any]:
        return {"model.quantization": "nf4"} if config.model.quantization == "none" else {}


def _number(module: str) -> int:
    """So that a module's randomness does not depend on which others are targets."""
    return zlib.crc32(module.encode()) >> 1
