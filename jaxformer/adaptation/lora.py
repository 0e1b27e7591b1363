"""Low-rank updates. `Projection` says what they compute."""

import dataclasses
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxformer.adaptation.arrays import Values
from jaxformer.adaptation.methods import Method, MethodSections
from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.core.settings import setting
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.projection import Projection, update_prefix, updated_matrix
from jaxformer.models.config import ModelConfig
from jaxformer.models.network import NOISE_KEY
from jaxformer.models.params import ParamInfo
from jaxformer.models.weights import matches, unmatched


def updated(paths: Collection[str]) -> list[str]:
    """The prefix of each low-rank update among these paths, such as "decoder/layer_0/attention/query/"."""
    return [path.removesuffix("lora_a") for path in paths if path.endswith("/lora_a")]


def scale_of(alpha: Any, rank: int, stabilized: bool) -> Any:
    return alpha / (rank**0.5 if stabilized else rank)


@register("method", "lora")
@dataclass(frozen=True)
class Lora(Method):
    """LoRA: each target matrix W acts as W + scale x A B, where A and B are low-rank and B starts at zero."""

    trains = ("lora_*",)
    rank: int = setting(8, "Rank of each update.", minimum=1)
    alpha: float = setting(16.0, "Updates are scaled by alpha / rank.", above=0, traced=True)
    rank_stabilized: bool = setting(
        False, "rsLoRA: scale by alpha / sqrt(rank), so that one learning rate suits any rank."
    )
    dropout: float = setting(
        0.0, "Dropout on the input of each update.", minimum=0, below=1, traced=True, zero_is_structure=True
    )
    targets: tuple[str, ...] = setting(
        (), "Path patterns of the projections to adapt, such as query,value. Empty: all in the blocks except routers."
    )
    dora: bool = setting(False, "DoRA: train each output's magnitude separately from its direction.")

    def added(self, weights: Mapping[str, ParamInfo]) -> dict[str, ParamInfo]:
        added = {}
        for path in self._targets(weights):
            info = weights[path]
            if self.dropout and not info.in_linear:
                raise UserError(
                    f"adapt.{self.option_name}.dropout needs a matrix's input, and only a Linear shows that. Make"
                    f" {path} with Linear, leave it out of the targets, or set the dropout to 0."
                )
            (*count, inputs, outputs), (*axis, of_inputs, of_outputs) = info.shape, info.axes
            prefix, like = (
                update_prefix(path, info.in_linear),
                partial(dataclasses.replace, info, role="lora", makes_logits=False, sides=(1, 1)),
            )
            added[f"{prefix}lora_a"] = like(shape=(*count, inputs, self.rank), axes=(*axis, of_inputs, None))
            added[f"{prefix}lora_b"] = like(shape=(*count, self.rank, outputs), axes=(*axis, None, of_outputs))
            if self.dora:
                added[f"{prefix}lora_magnitude"] = like(
                    shape=(*count, outputs), axes=(*axis, of_outputs), role="vector"
                )
        return added

    def _targets(self, weights: Mapping[str, ParamInfo]) -> list[str]:
        projections = [path for path, info in weights.items() if info.is_projection]
        for pattern in self.targets:
            if not any(matches(path, [pattern]) for path in projections):
                names = dict.fromkeys(name for path in projections for name in path.removesuffix("/kernel").split("/"))
                problem = unmatched(f"adapt.{self.option_name}.targets", pattern, "projection", names)
                raise UserError(f"{problem} Embeddings and a tied output projection cannot be targets.")
        return [
            path
            for path in projections
            if (matches(path, self.targets) if self.targets else weights[path].is_lora_target)
        ]

    def start(self, model: ModelConfig, weights: Values, new: Mapping[str, ParamInfo], key: jax.Array) -> Values:
        values = {}
        for prefix in updated(new):
            shape, fork = new[f"{prefix}lora_a"].shape, jax.random.fold_in(key, _number(prefix))
            values[f"{prefix}lora_a"] = jax.random.uniform(fork, shape, minval=-1) * shape[-2] ** -0.5  # As in PEFT.
            values[f"{prefix}lora_b"] = jnp.zeros(new[f"{prefix}lora_b"].shape)
            if self.dora:
                matrix = weights.get(updated_matrix(prefix, weights))  # None if it is quantised.
                base = Projection.of(weights, prefix) if matrix is None else Projection(matrix)
                values[f"{prefix}lora_magnitude"] = base.norms()
        return values

    def constants(self, paths: Collection[str]) -> Values:
        scale = jnp.float32(self.alpha) * scale_of(1.0, self.rank, self.rank_stabilized)
        return {f"{module}lora_scale": scale for module in updated(paths)}

    def noise(self, paths: Collection[str], dropout: Dropout) -> Values:
        if dropout.keys is None or (isinstance(self.dropout, float) and not self.dropout):
            return {}
        noise = Dropout(dropout.fork(NOISE_KEY).keys, self.dropout)
        return {f"{module}dropout": noise.fork(_number(module)) for module in updated(paths)}


@register("method", "qlora")
class QuantizedLora(Lora):
    """LoRA on a base model whose blocks are quantised to 4 bits, or as model.quantization says."""

    def changes(self, config: MethodSections) -> dict[str, Any]:
        return {"model.quantization": "nf4"} if config.model.quantization == "none" else {}


def _number(module: str) -> int:
    """A module's number for its random key, which does not depend on which others are targets."""
    return zlib.crc32(module.encode()) >> 1
