"""Multi-token prediction (Gloeckle et al., 2024), with Medusa's light heads, which only training needs."""

import flax.linen as nn
import jax.numpy as jnp

from jaxformer import Experiment, grid, load_config, register, setting
from jaxformer.layers.linear import Linear
from jaxformer.layers.scores import Scores, Term
from jaxformer.objectives.causal_lm import CausalLm


class Heads(nn.Module):
    """hidden + silu(hidden @ W), with one W for each further token."""

    config: object
    count: int

    @nn.compact
    def __call__(self, hidden):
        width = self.config.width
        return [hidden + nn.silu(Linear(self.config, width, width)(hidden)) for _ in range(self.count)]


@register("objective", "multi_token")
class MultiToken(CausalLm):
    """Predicts the next token and, through heads that share the model's readout, some after it."""

    further: int = setting(2, "Tokens to predict beyond the next.", minimum=1)
    weight: float = setting(0.3, "Of each further token's loss.", minimum=0, traced=True)
    regularisers = (*CausalLm.regularisers, "further", "weight")  # eval/loss stays the next token's.

    def extra_head(self, config):
        return Heads(config, self.further)

    def __call__(self, model, features):
        prediction = self.predict(model, features)
        scores, targets, weights = self.score(prediction, features), features["targets"], features["weights"]
        losses = dict(scores.losses)
        for distance, hidden in enumerate(model.extra_head(prediction.hidden), 2):
            # A weight is 0 where the next token is another document's, so no target lies beyond a document's end.
            targets, weights = shifted(targets), features["weights"] * shifted(weights)
            further = self.score(prediction._replace(hidden=hidden), {"targets": targets, "weights": weights})
            nats, count = further.losses["loss"]
            losses[f"token_{distance}_loss"] = Term(self.weight * nats, count)
        return Scores(losses, scores.metrics)


def shifted(x):
    return jnp.pad(x[:, 1:], ((0, 0), (0, 1)))


def get_experiment(steps: int = 150) -> Experiment:
    config = load_config(f"lm_tiny:steps={steps}")
    config.imports = [__file__]
    config.eval.task, config.eval.limit = "perplexity", 20  # Two objectives are compared on a task's metric.
    arms = grid({"objective.name": ["causal_lm", "multi_token"]})
    return Experiment(config, arms, seeds=range(3), metric="eval/perplexity")
