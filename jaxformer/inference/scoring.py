"""The probability that a model gives to a continuation."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxformer.core.errors import UserError
from jaxformer.inference.batches import batches, bucket, refuse_nans
from jaxformer.inference.checks import padded_length, verified
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import cut_prompt, require_autoregressive
from jaxformer.models.config import ModelConfig
from jaxformer.models.family import Lengths
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features, Model
from jaxformer.objectives.seq2seq import NOTHING, Pair, laid_out, start_token, with_first_token
from jaxformer.parallel.spanning import whole

TOKENS_AT_A_TIME = 512  # Whose logits exist at once.
MAX_ALTERNATIVES = 16


class Likelihood(NamedTuple):
    log_probabilities: np.ndarray  # Of each token, in float64.
    greedy: bool  # Greedy decoding would have generated exactly these.
    cut: int  # Tokens of the context that did not fit.

    @property
    def total(self) -> float:
        return float(self.log_probabilities.sum())


def rows_of(model: LoadedModel, pairs: Sequence[Pair], rows: int, lengths: Lengths) -> Features:
    """A batch of contexts with their continuations, laid out as in training."""
    filled = [*pairs, *[NOTHING] * (rows - len(pairs))]
    features = laid_out(filled, model.config.family, start_token(model.config, model.text), lengths)
    if not model.usage.reads_source:
        features.pop("prefix", None)
    return features


def likelihoods(
    model: LoadedModel, pairs: Sequence[Pair], batch_size: int, context: int | None = None
) -> list[Likelihood]:
    """Scores each pair of ids, (context, continuation). A row has at most `context` tokens, by default the model's."""
    require_autoregressive(model, "Scoring a continuation")
    has_source, most = model.config.family.has_source, context or model.context
    # Generation forces a first token, so it is read and not scored.
    pairs, forced = with_first_token(pairs, model.config), int(model.config.first_token is not None)
    # Continuations that differ only in their last token, such as labels, share a row.
    shared: dict[tuple[Any, Any], list[int]] = defaultdict(list)
    for index, (source, target) in enumerate(pairs):
        if not 0 < len(target) <= most:
            said = model.text.show(target)[:40] or f"after {model.text.show(source)[-40:]}"
            raise UserError(f"The text to score ({said!r}) has {len(target):,} tokens, and a row takes 1 to {most:,}.")
        kept = cut_prompt(model, source, most if has_source else most + 1 - len(target))
        shared[tuple(kept), tuple(target[:-1])].append(index)
    alternatives = min(max(map(len, shared.values()), default=1), MAX_ALTERNATIVES)
    groups = [
        (key, same[at : at + alternatives]) for key, same in shared.items() for at in range(0, len(same), alternatives)
    ]

    def lengths(source: int, target: int) -> Lengths:
        return Lengths(target, source or 1) if has_source else Lengths(max(source, 1) + target - 1, predicted=target)

    exact = [lengths(len(source), len(start) + 1) for (source, start), _ in groups]
    results: list[Any] = [None] * len(pairs)
    for chosen, rows in batches(model, [each.tokens for each in exact], batch_size):
        inputs, read, predicted = (max(exact[index][part] or 0 for index in chosen) for part in range(3))
        length = padded_length(model, inputs, most, steps=8)
        source_length = read and padded_length(model, read, most)
        padded = Lengths(length, source_length, None if has_source else bucket(predicted, length, 1))
        batch = [groups[index] for index in chosen]
        empty = [0] if has_source else []  # An encoder needs a token to read.
        features = rows_of(model, [(key[0] or empty, pairs[same[0]][1]) for key, same in batch], rows, padded)
        features["targets"] = np.repeat(features["targets"][..., None], alternatives, -1)
        for row, ((_, start), same) in enumerate(batch):
            features["targets"][row, len(start), : len(same)] = [pairs[index][1][-1] for index in same]
        if padded.predicted and 2 * padded.predicted <= length:
            model = verified(model, "output_positions", length)
            features["output_positions"] = features["places"]
        scores, best = map(whole, model.call(score_places, (), model.params, features))
        for row, ((source_ids, start), same) in enumerate(batch):
            model.meter.rows[exact[chosen[row]]] += 1
            for place, index in enumerate(same):
                size, (full, target) = len(start) + 1, pairs[index]
                greedy = best[row, forced:size].tolist() == list(target[forced:])
                results[index] = Likelihood(
                    refuse_nans(model, scores[row, forced:size, place].astype(np.float64)),
                    greedy,
                    len(full) - len(source_ids),
                )
    return results


def score_places(config: ModelConfig, params: Tree, features: Features) -> tuple[Array, Array]:
    """The log-probabilities of "targets", which are [batch, places, alternatives], and each place's likeliest token."""
    output = Model.of(config, params).read(features)
    hidden = output.hidden
    if "places" in features:
        hidden = jnp.take_along_axis(hidden, features["places"][..., None], axis=1)

    def at_place(place: tuple[Array, Array]) -> tuple[Array, Array]:
        logits = output.readout(place[0])
        chosen = jnp.take_along_axis(logits, place[1], axis=-1)
        return chosen - jax.nn.logsumexp(logits, axis=-1, keepdims=True), logits.argmax(-1)

    by_place = hidden.swapaxes(0, 1), features["targets"].swapaxes(0, 1)
    scores, best = jax.lax.map(at_place, by_place, batch_size=max(TOKENS_AT_A_TIME // len(hidden), 1))
    return scores.swapaxes(0, 1), best.T
