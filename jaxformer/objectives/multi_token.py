"""Multi-token prediction in DeepSeek-V3's sequential form, on top of a causal language model's objective."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxformer.core.errors import UserError
from jaxformer.layers.context import Context, States
from jaxformer.layers.linear import Linear
from jaxformer.layers.norms import Normalize
from jaxformer.layers.scores import Scores, collecting, pooled
from jaxformer.layers.stack import Stack
from jaxformer.models.config import ModelConfig
from jaxformer.models.family import Family
from jaxformer.models.weights import EXTRA_HEAD
from jaxformer.objectives.categorical import Prediction
from jaxformer.objectives.causal_lm import CausalLm
from jaxformer.objectives.model import Features, Model
from jaxformer.objectives.objective import Objective


class MtpModules(nn.Module):
    """At each depth: norm(layer(W [norm(embedding); norm(hidden)])), with a layer like the model's last."""

    config: ModelConfig
    depth: int

    @nn.compact
    def __call__(self, depth: int, hidden: States, embedded: States, context: Context) -> tuple[States, Scores]:
        config = dataclasses.replace(self.config, embedding_norm=False)
        if self.is_initializing():  # On one token, which a kernel may refuse.
            config = dataclasses.replace(config, attention_backend="reference")
        for each in range(1, self.depth + 1) if self.is_initializing() else (depth,):
            with collecting(context.padding_mask) as reported:
                parts = {"embedding": embedded, "hidden": hidden}
                normed = [Normalize(config, name=f"mtp_{each}_{name}_norm")(x) for name, x in parts.items()]
                merge = Linear(config, 2 * config.width, config.width, (None, "width"), name=f"mtp_{each}_merge")
                stack = Stack(config, config.max_positions or 0, (config.num_layers - 1,), name=f"mtp_{each}")
                x, scores = stack(merge(jnp.concatenate(normed, -1, config.dtype)), context, context.dropout)
        # Metrics, such as a router's, stay those of the model alone.
        return x, pooled([scores, *reported])._replace(metrics={}, peaks={}).within(EXTRA_HEAD)


@dataclass(frozen=True)
class MultiTokenPrediction(Objective):
    """Depth k at place i reads depth k - 1's state there and token i + k, and predicts token i + k + 1."""

    causal_lm: CausalLm
    next_token: Objective  # The same, with its teacher if it has one.

    @property
    def drops(self) -> bool:  # type: ignore[override]
        return self.next_token.drops

    def extra_head(self, config: ModelConfig) -> nn.Module:
        if self.causal_lm.extra_head(config) is not None:
            raise self._refusal("the objective has an extra_head of its own")
        if type(config.family).body is not Family.body:
            raise self._refusal(f"model.family={config.family.option_name} is no plain stack of blocks")
        return MtpModules(config, self.causal_lm.mtp_depth)

    def extra_head_inputs(self, config: ModelConfig) -> tuple[Any, ...]:
        states = np.zeros((1, 1, config.width), np.float32)
        return 1, states, states, Context.of(config.family.dummy_inputs()[0], None)

    def __call__(self, model: Model, features: Features) -> Scores:
        if "graded" in features or "places" in features:
            raise self._refusal("these rows score some answers, and not each next token")
        assert model.extra_head
        lm, shared = self.causal_lm, model.sharing_a_pass(features)
        hidden, scores = shared.read(features).hidden, self.next_token(shared, features)
        losses = dict(scores.losses)
        for depth in range(1, lm.mtp_depth + 1):
            features = _one_further(features)
            output = model.forward(features, body=partial(model.extra_head, depth, hidden))
            hidden = output.hidden
            loss = lm.score(Prediction(hidden, output.readout), features).losses["loss"]
            losses[f"token_{depth + 1}_loss"] = loss.following(lm.mtp_weight / lm.mtp_depth * loss.sum)
        return scores._replace(losses=losses)

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"objective.{self.causal_lm.option_name}.mtp_depth must be 0 here, because {cause}.")


def _one_further(features: Features) -> Features:
    """Each place reads its target and predicts the next one. One whose target is unscored takes no further part."""

    def shifted(x: Array) -> Array:
        return jnp.pad(x[:, 1:], ((0, 0), (0, 1)))

    goes_on = features["weights"] != 0  # Elsewhere the target may be another document's token, which must not be read.
    inputs = jnp.where(goes_on, features["targets"], features["inputs"])
    weights = jnp.where(goes_on, shifted(features["weights"]), 0)
    return features | {"inputs": inputs, "targets": shifted(features["targets"]), "weights": weights}
