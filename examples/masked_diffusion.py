"""Masked diffusion (MDLM; Sahoo et al., 2024): how near does an encoder's bound come to a decoder's loss?"""

import jax
import jax.numpy as jnp
import numpy as np
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from jaxformer import Experiment, load_config, register, setting
from jaxformer.inference.samplers import Sampler
from jaxformer.layers.scores import Scores, Term
from jaxformer.objectives import Objective


def denoised(model, batch):
    """Logits for the masked places. Their input is the mask token, which is never the answer."""
    logits = model.read(batch).logits()
    return logits - 1e9 * jax.nn.one_hot(batch["inputs"], logits.shape[-1])


@register("objective", "masked_diffusion")
class MaskedDiffusion(Objective):
    """The negative ELBO, with time integrated out: mask k of n tokens, for a uniform k, and weigh each by n / k."""

    sampler = "unmask"

    def specials(self, config):
        return ("<mask>",)

    def features(self, rows, task):
        weights = np.zeros(rows.tokens.shape, np.float32)
        for row, (tokens, _, rng) in zip(weights, rows.each(), strict=True):
            count = 1 + int(rng.random() * len(tokens))
            row[rng.permutation(len(tokens))[:count]] = len(tokens) / count
        inputs = np.where(weights > 0, task.tokenizer.specials["<mask>"], rows.tokens)
        features = {"inputs": inputs, "targets": rows.tokens, "weights": weights, "padding_mask": rows.documents != 0}
        return features | ({"segment_ids": rows.documents, "positions": rows.positions} if rows.isolated else {})

    def __call__(self, model, features):
        nats = cross_entropy(denoised(model, features), features["targets"])
        return Scores({"loss": Term((features["weights"] * nats).sum(), features["padding_mask"].sum(dtype=float))})


@register("sampler", "unmask")
class Unmask(Sampler):
    """Starts from masks alone. Each step reveals a random share of those that are left."""

    steps: int = setting(32, "Forward passes.", minimum=1)

    def generate(self, model, draft):
        mask = draft.tokenizer.specials["<mask>"]

        def reveal(step, tokens):
            guesses = draft.sample(denoised(model, {"inputs": tokens, "padding_mask": draft.padding_mask}), step)
            is_due = draft.uniform(step) < 1 / (self.steps - step)
            return jnp.where(draft.to_fill & (tokens == mask) & is_due, guesses, tokens)

        return jax.lax.fori_loop(0, self.steps, reveal, jnp.where(draft.to_fill, mask, draft.tokens))


def get_experiment(steps: int = 150) -> Experiment:
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__]})
    diffusion = {"objective.name": "masked_diffusion", "model.family": "encoder"}
    # One loss is exact and the other a bound, so the report shows both and gives no verdict.
    return Experiment(config, {"next token": {}, "masked diffusion": diffusion})
