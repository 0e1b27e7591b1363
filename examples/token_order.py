"""Token order prediction (arXiv 2508.19228): a second readout ranks the tokens by how soon they come."""

import jax
import jax.numpy as jnp

from jaxformer import Experiment, grid, load_config, register, setting
from jaxformer.layers.linear import Linear
from jaxformer.layers.scores import Scores, Term
from jaxformer.objectives.causal_lm import CausalLm


@register("objective", "token_order")
class TokenOrder(CausalLm):
    """Adds a cross-entropy with softmax(-distance to each token's next occurrence), through a readout of its own."""

    window: int = setting(8, "Upcoming tokens that are ranked.", minimum=1)
    weight: float = setting(1.0, "Of the ranking loss.", minimum=0, traced=True)
    regularisers = (*CausalLm.regularisers, "window", "weight")  # eval/loss stays the next token's.

    def extra_head(self, config):
        return Linear(config, config.width, config.vocab_size, ("width", "vocab"), "readout")

    def __call__(self, model, features):
        prediction = self.predict(model, features)
        scores, weights = self.score(prediction, features), features["weights"]
        tokens = upcoming(features["targets"], self.window)
        # A weight is 0 where the next token is another document's, so the window stops at a document's end.
        in_document = jnp.cumprod(upcoming(weights, self.window), axis=-1)
        is_repeat = jnp.tril(tokens[..., :, None] == tokens[..., None, :], -1).any(-1)
        nearness = jnp.exp(-jnp.arange(self.window)) * in_document * ~is_repeat
        shares = nearness / nearness.sum(-1, keepdims=True).clip(1)
        log_probs = jax.nn.log_softmax(model.extra_head(prediction.hidden).astype(jnp.float32))
        nats = -(shares * jnp.take_along_axis(log_probs, tokens, axis=-1)).sum()
        return Scores(scores.losses | {"order_loss": Term(self.weight * nats, weights.sum())}, scores.metrics)


def upcoming(x, window):
    """[batch, length, window]: each place's value and those after it, with zeros beyond the row."""
    padded = jnp.pad(x, ((0, 0), (0, window)))
    return padded[:, jnp.arange(x.shape[1])[:, None] + jnp.arange(window)]


def get_experiment(steps: int = 150) -> Experiment:
    config = load_config(f"lm_tiny:steps={steps}")
    config.imports = [__file__]
    config.eval.task, config.eval.limit = "perplexity", 20  # Two objectives are compared on a task's metric.
    arms = grid({"objective.name": ["causal_lm", "token_order"]})
    return Experiment(config, arms, seeds=range(3), metric="eval/perplexity")
