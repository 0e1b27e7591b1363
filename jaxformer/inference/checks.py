"""Shortcuts of inference, which a model with a part of the user's takes once they are found equal to the plain path."""

import dataclasses
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxformer.core.errors import in_brief, remedy_for
from jaxformer.inference.batches import bucket
from jaxformer.inference.decode import Cache, decode_step, prefill, transposed_kernels
from jaxformer.inference.model import LoadedModel
from jaxformer.layers.config import Shortcut
from jaxformer.layers.linear import TRANSPOSED
from jaxformer.models.checks import TOLERANCE, perturbed, quick_to_compile, relative_error
from jaxformer.models.config import ModelConfig
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features, Model
from jaxformer.parallel.spanning import whole
from jaxformer.parallel.target import target

logger = logging.getLogger(__name__)

ROWS = 4
MAX_LENGTH = 4096  # A shortcut that holds for so many tokens is trusted with more.
LOOKAHEAD = 3
MAX_DECODE_STEPS = 272  # Enough to cross the border of a chunk of 256 from anywhere.


def verified(model: LoadedModel, shortcut: Shortcut, length: int) -> LoadedModel:
    """The model, whose config allows the shortcut if it gives the plain path's result on rows of up to `length`.

    The verdict is kept with the compiled programs, so the trials of a sweep share it.
    """
    if model.config.allows(shortcut):
        return model
    length = min(bucket(max(length, min(model.usual_tokens, 256)), model.context, steps=1), MAX_LENGTH)
    checked_length, holds = model.compiled.get(shortcut, (0, True))
    if holds and checked_length < length:
        if fault := _fault(model, shortcut, length):
            parts = " and ".join(part.option_name for part in model.config.user_parts)
            logger.warning("%s, because with your %s %s.", _CHECKS[shortcut].consequence, parts, fault)
        model.compiled[shortcut] = length, (holds := not fault)
    return dataclasses.replace(model, config=_allowing(model.config, shortcut)) if holds else model


def padded_length(model: LoadedModel, size: int, most: int, steps: int = 4) -> int:
    """The length to pad `size` tokens to: the next bucket, or the training length if the output depends on it."""
    if not verified(model, "short_rows", model.usual_tokens).config.allows("short_rows"):
        size, most = max(size, model.usual_tokens), max(most, model.usual_tokens)
    return bucket(size, most, steps)


def _allowing(config: ModelConfig, shortcut: Shortcut) -> ModelConfig:
    return dataclasses.replace(config, verified=config.verified | {shortcut})


def _fault(model: LoadedModel, shortcut: Shortcut, length: int) -> str | None:
    # In float32, where rounding is far smaller than any mistake.
    exact = dataclasses.replace(model.config, dtype="float32", matmul_precision="highest", attention_backend="auto")
    model = dataclasses.replace(model, config=exact)
    features = _random_rows(exact, math.lcm(ROWS, model.row_multiple), length)
    options = quick_to_compile(model.mesh, model.params)
    try:
        error = float(whole(model.call(_error, (shortcut,), model.params, features, options=options)))
    except Exception as failure:
        if remedy_for(failure):
            raise
        return f"the check fails ({in_brief(failure)})"
    return None if error <= TOLERANCE else f"the output would change by {error:.2g} of its size"


def _random_rows(config: ModelConfig, rows: int, length: int) -> Features:
    random, family = np.random.default_rng(0), config.family
    inputs, source = random.integers(config.vocab_size or 1, size=(2, rows, length), dtype=np.int32)
    features: Features = {"inputs": inputs, "padding_mask": np.ones((rows, length), bool)}
    if family.modality == "audio":
        audio: Any = family
        features["frames"] = random.standard_normal((rows, 2 * audio.tokens, audio.mel_bins), np.float32)
    elif family.has_source and config.is_autoregressive:
        features |= {"source": source, "source_padding_mask": features["padding_mask"]}
    return features


def _error(config: ModelConfig, shortcut: Shortcut, params: Tree, features: Features) -> Array:
    return _CHECKS[shortcut].error(_allowing(config, shortcut), perturbed(params), features)


def _cache_error(config: ModelConfig, params: Tree, features: Features, lookahead: int = 0) -> Array:
    """Decodes each row from a prompt of another length, and compares every step with one pass over the whole row.

    With a `lookahead`, each step comes after two that read so many more tokens: the right ones, and then wrong ones.
    """
    tokens = features["inputs"]
    rows, length = tokens.shape
    steps = min(length - 1, MAX_DECODE_STEPS)
    starts = np.linspace(1, max(length - steps, length * 3 // 4), rows).astype(np.int32)
    prompt = jnp.arange(length) < starts[:, None]
    features = features | ({"prefix": prompt} if config.family.has_prefix else {})
    plain = Model.of(config, params).read(features)

    def error_at(logits: Array, positions: Array) -> Array:
        expected = plain.readout(plain.hidden[jnp.arange(rows), positions.clip(max=length - 1)])
        return relative_error(logits, expected, (positions < length)[:, None])

    def step(cache: Cache, positions: Array) -> tuple[Cache, Array]:
        inside = positions.clip(max=length - 1)
        error = jnp.zeros(())
        if lookahead:
            ahead = inside[:, None] + jnp.arange(lookahead + 1)
            right = jnp.take_along_axis(tokens, ahead, axis=1, mode="clip")
            logits, cache = decode_step(config, variables, cache, right, ahead, length, True)
            error = jax.vmap(error_at, 1)(logits, ahead).max()
            cache = decode_step(config, variables, cache, right.at[:, 1:].set(0), ahead, length, True)[1]
        logits, cache = decode_step(config, variables, cache, tokens[jnp.arange(rows), inside], inside, length, True)
        return cache, jnp.maximum(error, error_at(logits, positions))

    variables = {"params": params} | (
        {TRANSPOSED: transposed_kernels(config, params)} if target().platform == "cpu" else {}
    )
    prompts = features | {"inputs": tokens * prompt, "padding_mask": prompt}
    logits, cache = prefill(config, variables, prompts, length, True, lookahead)
    # Beam search reorders the rows, so all that is kept must have the rows as its first axis.
    assert all(x.shape[:1] == (rows,) for x in jax.tree.leaves(cache)), "the state's first axis is not the batch"
    errors = jax.lax.scan(step, cache, jnp.arange(steps)[:, None] + starts)[1]
    return jnp.maximum(error_at(logits, jnp.asarray(starts - 1)), errors.max(initial=0))


def _output_positions_error(config: ModelConfig, params: Tree, features: Features) -> Array:
    rows, length = features["inputs"].shape
    places, read = np.linspace(0, length - 1, 4).astype(np.int32), Model.of(config, params).read
    plain, fast = (read(features | more).hidden for more in ({}, {"output_positions": np.tile(places, (rows, 1))}))
    # A pooled head reads the first state or the last.
    return relative_error(fast[:, places], plain[:, places]) if plain.ndim == 3 else relative_error(fast, plain)


def _shared_rows_error(config: ModelConfig, params: Tree, features: Features) -> Array:
    """Each row holds two texts, and each is compared with itself alone."""
    rows, length = features["inputs"].shape
    read, places = Model.of(config, params).read, np.arange(length, dtype=np.int32)
    starts = np.linspace(1, length * 3 // 4, rows).astype(np.int32)[:, None]
    second = places >= starts
    layout = {"segment_ids": 1 + second.astype(np.int32), "positions": places - starts * second}
    shared = read(features | layout | {"texts": np.tile(np.array([1, 2], np.int32), (rows, 1))}).hidden

    def error(text: int, start: Any, stop: Any) -> Array:
        to_front, real = (np.arange(rows)[:, None], (places + start) % length), places < stop - start
        alone = read({"inputs": features["inputs"][to_front] * real, "padding_mask": real}).hidden
        if alone.ndim == 2:
            return relative_error(shared[:, text], alone)
        return relative_error(shared[to_front], alone, real[..., None])

    return jnp.maximum(error(0, 0, starts), error(1, starts, length))


def _short_rows_error(config: ModelConfig, params: Tree, features: Features) -> Array:
    length, read = features["inputs"].shape[1], Model.of(config, params).read
    size = min(8 * (length // 16 | 1), length - 1) or 1  # An odd multiple of 8, as a bucket may be.
    masks = {name: x & (np.arange(length) < size) for name, x in features.items() if name.endswith("padding_mask")}
    long = read(features | masks).hidden
    short = read({name: x if name == "frames" else x[:, :size] for name, x in features.items()}).hidden
    return relative_error(short, long[:, :size] if long.ndim == 3 else long)


class _Check(NamedTuple):
    error: Callable[[ModelConfig, Tree, Features], Array]
    consequence: str


_CHECKS: dict[Shortcut, _Check] = {
    "kv_cache": _Check(_cache_error, "The KV cache is off, and generation reads the whole row for each token"),
    "rollback": _Check(partial(_cache_error, lookahead=LOOKAHEAD), "Drafted tokens cannot be verified"),
    "output_positions": _Check(_output_positions_error, "The last layer runs at every position, read or not"),
    "shared_rows": _Check(_shared_rows_error, "Short texts do not share a row in scoring"),
    "short_rows": _Check(_short_rows_error, "Short texts are padded to the length in training"),
}
