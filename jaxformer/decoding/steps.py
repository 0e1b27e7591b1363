"""A model as a source of next-token logits: over a cache, or by reading the whole row again for each token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int

from jaxformer import registry
from jaxformer.config.model import ModelConfig
from jaxformer.kernels.few_rows import FEW_ROWS
from jaxformer.layers.cache import PAST, SOURCE
from jaxformer.layers.linear import TRANSPOSED
from jaxformer.layers.precast import PRECAST
from jaxformer.models import Network, Output
from jaxformer.models.weights import Tree, count
from jaxformer.objectives.objective import ARGUMENTS, Features
from jaxformer.parallel.target import target
from jaxformer.runs.loaded import Loaded

MAX_COPIED_WEIGHTS = 2**30

Logits = Float[Array, "rows vocab"]
Memory = dict[str, Any]  # Under PAST and SOURCE, arrays whose first axis is the rows.


def can_cache(config: ModelConfig) -> bool:
    """Options from a user's file may look at other tokens in any way, unless their own class says `caches = True`."""
    kinds = {type(option) for layer in config.layers for option in (layer.family, layer.attention, layer.position)}
    return all(registry.can_cache(kind) for kind in kinds)


def variables_of(model: Loaded) -> dict[str, Tree]:
    """On a CPU, a model of modest size gets a second copy of its kernels. See `times_few_rows`."""
    if model.mesh.devices.flat[0].platform != "cpu" or model.mesh.size > 1 or count(model.params) > MAX_COPIED_WEIGHTS:
        return {"params": model.params}
    if TRANSPOSED not in model.derived:
        kernels = {path: x for path, x in flatten_dict(model.params).items() if path[-1] == "kernel" and x.ndim == 2}
        model.derived[TRANSPOSED] = model.call(_transposed, (), unflatten_dict(kernels))
    return {"params": model.params, TRANSPOSED: model.derived[TRANSPOSED]}


def _transposed(config: ModelConfig, kernels: Tree) -> Tree:
    return jax.tree.map(jnp.transpose, kernels)


def with_precast(model: Loaded, variables: Tree, memory: Memory, capacity: int, cached: bool) -> Tree:
    """The variables with a copy of each weight that `read_token` would cast. The model keeps it for later calls."""
    if model.config.dtype == "float32":
        return variables
    rows = len(jax.tree.leaves(memory)[0])
    reads_transposed = TRANSPOSED in variables and rows * (1 if cached else capacity) <= FEW_ROWS
    if (key := f"{PRECAST} {reads_transposed}") not in model.derived:
        model.derived[key] = model.call(_precast, (capacity, cached), variables, memory)
    return variables | {PRECAST: model.derived[key]}


def _precast(config: ModelConfig, capacity: int, cached: bool, variables: Tree, memory: Memory) -> Tree:
    """The compiler drops the step itself, and keeps only the casts."""
    zeros = jnp.zeros(len(jax.tree.leaves(memory)[0]), jnp.int32)
    return read_token(config, variables, memory, zeros, zeros, capacity, cached, (PRECAST,))[1].get(PRECAST, {})


def read_prompts(
    config: ModelConfig, variables: Tree, features: Features, capacity: int, cached: bool
) -> tuple[Logits, Memory]:
    arguments = {name: features[name] for name in ARGUMENTS if name in features}
    output, kept = Network(config).apply(
        variables, features["inputs"], **arguments, capacity=capacity * cached, mutable=[PAST, SOURCE]
    )
    if not cached:
        for name in arguments.keys() & {"real", "prefix"}:
            arguments[name] = _widened(arguments[name], capacity)
        kept = {PAST: _widened(features["inputs"], capacity), SOURCE: arguments}
    return _logits(output, features["real"].sum(1) - 1), {SOURCE: {}} | dict(kept)  # type: ignore[arg-type]


def cache_bytes(config: ModelConfig, params: Tree, length: int) -> int:
    """What a lone decoder keeps to write a row of this length. `params` may be just their shapes."""
    features = {"inputs": jnp.zeros((1, 1), jnp.int32), "real": jnp.ones((1, 1), bool)}
    _, memory = jax.eval_shape(lambda own: read_prompts(config, {"params": own}, features, length, True), params)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(memory))


def read_token(
    config: ModelConfig,
    variables: Tree,
    memory: Memory,
    tokens: Int[Array, "rows"],
    positions: Int[Array, "rows"],
    capacity: int,
    cached: bool,
    filling: tuple[str, ...] = (),
) -> tuple[Logits, Memory]:
    """The memory that it returns also has the collections that it is `filling`."""
    network: Any = Network(dataclasses.replace(config, scan_layers=False))  # A scan would stack the weights each time.
    if not cached:
        inputs = memory[PAST].at[jnp.arange(len(tokens)), positions].set(tokens)
        arguments = memory[SOURCE] | {"real": jnp.arange(capacity) <= positions[:, None]}
        output, kept = network.apply(variables, inputs, **arguments, mutable=filling)
        return _logits(output, positions), memory | kept | {PAST: inputs}
    output, kept = network.apply(
        variables | memory,
        tokens[:, None],
        positions=positions[:, None],
        real=jnp.ones((len(tokens), 1), bool),
        capacity=capacity,
        stepping=True,
        mutable=[PAST, *filling],
    )
    return _logits(output, jnp.zeros_like(positions)), memory | kept


def _widened(x: Array, capacity: int) -> Array:
    return jnp.pad(x[:, :capacity], ((0, 0), (0, max(capacity - x.shape[1], 0))))


def _logits(output: Output, places: Int[Array, "rows"]) -> Logits:
    hidden = jnp.take_along_axis(output.hidden, places.clip(0)[:, None, None], axis=1)[:, 0]
    return output.readout(hidden, few_rows=target().platform == "cpu")
