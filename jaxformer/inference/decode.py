"""A model as a source of next-token logits: over a cache, or by reading the whole row again for each token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int

from jaxformer.inference.model import LoadedModel
from jaxformer.inference.search import Logits
from jaxformer.kernels.few_rows import FEW_ROWS
from jaxformer.layers.cache import PAST, SOURCE, DecodeCache
from jaxformer.layers.linear import TRANSPOSED
from jaxformer.layers.precast import PRECAST
from jaxformer.models.config import ModelConfig
from jaxformer.models.heads import ModelOutput
from jaxformer.models.network import Network
from jaxformer.models.weights import Tree, count
from jaxformer.objectives.model import Features
from jaxformer.parallel.target import target

MAX_COPIED_WEIGHTS = 2**30
_BY_TOKEN = ("inputs", "padding_mask", "prefix", "types")  # The features that grow with a row.

Cache = dict[str, Any]  # Under PAST and SOURCE, arrays whose first axis is the rows.


def variables_of(model: LoadedModel) -> dict[str, Tree]:
    """On a CPU, a model of modest size gets a second copy of its kernels. See `times_few_rows`."""
    on_one_cpu = model.mesh.devices.flat[0].platform == "cpu" and model.mesh.size == 1
    if not (on_one_cpu and model.config.allows("kv_cache")) or count(model.params) > MAX_COPIED_WEIGHTS:
        return {"params": model.params}
    if TRANSPOSED not in model.derived:
        model.derived[TRANSPOSED] = model.call(transposed_kernels, (), model.params)
    return {"params": model.params, TRANSPOSED: model.derived[TRANSPOSED]}


def transposed_kernels(config: ModelConfig, params: Tree) -> Tree:
    return unflatten_dict(
        {path: x.T for path, x in flatten_dict(params).items() if path[-1] == "kernel" and x.ndim == 2}
    )


def with_precast(
    model: LoadedModel, variables: Tree, cache: Cache, rows: int, max_cache_len: int, cached: bool, length: int = 1
) -> Tree:
    """The variables with a copy of each weight that `decode_step` would cast. The model keeps it for later calls."""
    if model.config.dtype == "float32" or not model.config.allows("kv_cache"):
        return variables
    reads_transposed = TRANSPOSED in variables and rows * (length if cached else max_cache_len) <= FEW_ROWS
    if (key := f"{PRECAST} {reads_transposed}") not in model.derived:
        model.derived[key] = model.call(
            _precast, ((rows, length) if cached else (rows,), max_cache_len, cached), variables, cache
        )
    return variables | {PRECAST: model.derived[key]}


def _precast(
    config: ModelConfig, shape: tuple[int, ...], max_cache_len: int, cached: bool, variables: Tree, cache: Cache
) -> Tree:
    """The compiler drops the step itself, and keeps only the casts."""
    zeros = jnp.zeros(shape, jnp.int32)
    return decode_step(config, variables, cache, zeros, zeros, max_cache_len, cached, (PRECAST,))[1].get(PRECAST, {})


def prefill(
    config: ModelConfig, variables: Tree, features: Features, max_cache_len: int, cached: bool, lookahead: int = 0
) -> tuple[Logits, Cache]:
    """Reads the prompts. Without a cache it keeps the batch itself, to read it again with each new token."""
    cache = DecodeCache(max_cache_len, lookahead=lookahead) if cached else None
    output: Any = Network(config).apply(variables, features, cache=cache)
    logits = _logits(output, features["padding_mask"].sum(1) - 1)
    if cache:
        return logits, cache.states
    batch = {name: _widened(x, max_cache_len) if name in _BY_TOKEN else x for name, x in features.items()}
    return logits, {PAST: batch.pop("inputs"), SOURCE: batch}


def cache_bytes(config: ModelConfig, params: Tree, length: int) -> int:
    """The size of a lone decoder's KV cache for a row of this length. `params` may be just their shapes."""
    features = {"inputs": jnp.zeros((1, 1), jnp.int32), "padding_mask": jnp.ones((1, 1), bool)}
    _, cache = jax.eval_shape(lambda x: prefill(config, {"params": x}, features, length, True), params)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))


def decode_step(
    config: ModelConfig,
    variables: Tree,
    cache: Cache,
    tokens: Int[Array, "rows *length"],
    positions: Int[Array, "rows *length"],
    max_cache_len: int,
    cached: bool,
    filling: tuple[str, ...] = (),
) -> tuple[Float[Array, "rows *length vocab"], Cache]:
    """Reads a token of each row, or with a KV cache as many more as the prefill's `lookahead`.

    The cache that it returns also has the collections that it is `filling`.
    """
    network: Any = Network(dataclasses.replace(config, scan_layers=False))  # A scan would stack the weights each time.
    if not cached:
        inputs = cache[PAST].at[jnp.arange(len(tokens)), positions].set(tokens)
        batch = cache[SOURCE] | {"inputs": inputs, "padding_mask": jnp.arange(max_cache_len) <= positions[:, None]}
        output, filled = network.apply(variables, batch, mutable=filling)
        return _logits(output, positions), cache | filled | {PAST: inputs}
    inputs = tokens.reshape(len(tokens), -1)
    batch = {
        "inputs": inputs,
        "positions": positions.reshape(inputs.shape),
        "padding_mask": jnp.ones_like(inputs, bool),
    }
    step = DecodeCache(max_cache_len, cache)
    output, filled = network.apply(variables, batch, cache=step, mutable=filling)
    return _read_out(output, output.hidden.reshape(*tokens.shape, -1)), step.states | filled


def _widened(x: Array, max_cache_len: int) -> Array:
    return jnp.pad(x[:, :max_cache_len], ((0, 0), (0, max(max_cache_len - x.shape[1], 0))))


def _logits(output: ModelOutput, places: Int[Array, "rows"]) -> Logits:
    return _read_out(output, jnp.take_along_axis(output.hidden, places.clip(0)[:, None, None], axis=1)[:, 0])


def _read_out(output: ModelOutput, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
    return output.readout(hidden, few_rows=target().platform == "cpu")
