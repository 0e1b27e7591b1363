"""The log-probability of each token of each prompt's group of completions."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.kernels.cross_entropy import token_log_probs
from jaxformer.layers.groups import COMPLETIONS
from jaxformer.models.heads import ModelOutput
from jaxformer.objectives.model import Features, Model

ByToken = Float[Array, "batch group tokens"]
Predicting = tuple[ModelOutput, Int[Array, "rows places"]]  # A pass, and the places that predict the completions.


def completion_log_probs(model: Model, features: Features) -> tuple[ByToken, ByToken]:
    """At the temperature of sampling, with the entropy of each token's distribution. Padding gets any finite value."""
    batch, size, tokens = (targets := features["targets"]).shape
    length = features["prompts"].shape[1] + size * tokens
    shares = model.config is not None and model.config.family.reads_groups(model.config, length)
    output, places = (_sharing_the_prompt if shares else _one_row_each)(model, features)
    hidden = jnp.take_along_axis(output.hidden, places[..., None], axis=1).reshape(batch, size * tokens, -1)
    temperature = jnp.broadcast_to(features["temperature"][:, None], hidden.shape[:2])
    log_probs, entropy = token_log_probs(output.readout, hidden, targets.reshape(batch, -1), 1 / temperature)
    return log_probs.reshape(targets.shape), entropy.reshape(targets.shape)


def _sharing_the_prompt(model: Model, features: Features) -> Predicting:
    """A row is the prompt, once, and then each completion. The prompt is padded in front, so distances hold."""
    prompts, completions, is_sampled = features["prompts"], features["targets"], features["weights"] != 0
    (batch, size, tokens), width = completions.shape, prompts.shape[1]
    lengths = features["prompt_mask"].sum(1, keepdims=True)
    in_prompt = jnp.arange(width) - (width - lengths)

    def row(of_prompt: Array, of_completions: Array) -> Array:
        return jnp.concatenate([of_prompt, of_completions.reshape(batch, -1)], axis=1)

    inputs = {
        "inputs": row(jnp.take_along_axis(prompts, in_prompt.clip(0), axis=1), completions),
        "positions": row(in_prompt.clip(0), jnp.tile(lengths + jnp.arange(tokens), size)),
        "padding_mask": row(in_prompt >= 0, is_sampled),
        "segment_ids": row(1 + (in_prompt >= 0), 2 * is_sampled),  # Kernels expect segment 0 only at a row's end.
        COMPLETIONS: completions,
    }
    before = width - 1 + jnp.arange(size * tokens)
    places = jnp.where(jnp.arange(size * tokens) % tokens == 0, width - 1, before)
    return model.read(inputs), jnp.broadcast_to(places, (batch, size * tokens))


def _one_row_each(model: Model, features: Features) -> Predicting:
    """Each completion follows its own copy of the prompt."""
    size, tokens = features["targets"].shape[1:]
    prompts, lengths = (x.repeat(size, 0) for x in (features["prompts"], features["prompt_mask"].sum(1, keepdims=True)))
    completions, counts = features["targets"].reshape(-1, tokens), (features["weights"] != 0).sum(2).reshape(-1, 1)
    at = jnp.arange(prompts.shape[1] + tokens)
    source = jnp.where(at < lengths, at, (at - lengths + prompts.shape[1]).clip(max=len(at) - 1))
    inputs = jnp.take_along_axis(jnp.concatenate([prompts, completions], axis=1), source, axis=1)
    padding_mask, places = at < lengths + counts, (lengths - 1 + jnp.arange(tokens)).clip(0)
    return model(inputs * padding_mask, padding_mask=padding_mask, output_positions=places), places
