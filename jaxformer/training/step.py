"""The one training step. It knows no model and no objective, only named terms."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxformer.adaptation.arrays import levels
from jaxformer.core.settings import join_traced
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.linear import NOISE
from jaxformer.layers.scores import Scores, Term, pooled
from jaxformer.models.heads import is_head
from jaxformer.models.network import CALL_KEY, NO_DROPOUT, Network
from jaxformer.models.weights import Tree, by_path, map_by_path, matches, nested
from jaxformer.objectives.model import Features, Model
from jaxformer.parallel.mesh import constrain, data_copies, per_shard
from jaxformer.training.static_config import Hyperparams, StaticConfig

INIT, DROPOUT, ADDED = range(3)  # Independent streams of the seed.
_VECTORS = ("bias", "lora_magnitude")  # They never decay, though the experts' have two axes.

Rows = tuple[Features, Array]  # With a dropout key for each.


class TrainState(NamedTuple):
    params: Tree  # Those that are trained, and frozen ones that no pretrained model has.
    optimizer: Tree
    step: Int[Array, ""]  # Updates applied so far.
    diverged: Bool[Array, ""]  # Once set, steps that the host has already queued change nothing.
    extra: Tree = None  # What callbacks keep. It is checkpointed, and never enters the compiled step.

    def durable(self) -> "TrainState":
        """The part that a checkpoint holds."""
        return self._replace(diverged=None)  # type: ignore[arg-type]


def initial_state(structure: StaticConfig, params: Tree, numbers: Hyperparams) -> TrainState:
    optimizer = _optimizer(structure, numbers, jnp.zeros(())).init(_trained(structure, params))
    return TrainState(params, optimizer, jnp.int32(0), jnp.bool(False))


def variables(structure: StaticConfig, params: Tree, numbers: Hyperparams) -> Tree:
    """All that the model computes with: a state's arrays, the borrowed ones, and the method's constants."""
    own = by_path(params) | numbers["base"]
    return nested(own | join_traced(structure.adapt.method, numbers["method"]).constants(own))


def train_step(
    structure: StaticConfig, state: TrainState, features: Features, numbers: Hyperparams, lr: Float[Array, ""]
) -> tuple[TrainState, dict[str, Array]]:
    gradients, scores = accumulate(structure, state, features, numbers)
    norm = optax.tree.norm(gradients)
    clipped = optax.tree.scale(jnp.minimum(1, numbers["clip_norm"] / norm), gradients)
    before = _trained(structure, state.params)
    updates, optimizer = _optimizer(structure, numbers, lr).update(clipped, state.optimizer, before)
    factors = _rate_factors(structure, numbers)

    def with_decay(path: str, update: Array, weight: Array) -> Array:
        decays = weight.ndim > 1 and not matches(path, [*_VECTORS, *structure.no_decay])
        if structure.model.base_width:  # Not the decay, whose share of a weight should stay as it was tuned.
            update *= structure.model.width_mult ** structure.optimizer.width_power(path)
        return factors[path] * (update - lr * numbers["weight_decay"] * weight if decays else update)

    updates = map_by_path(with_decay, updates, before)
    params = optax.apply_updates(before, updates)

    means = {name: _mean(term.sum, term.weight) for name, term in (scores.losses | scores.metrics).items()}
    size = optax.tree.norm(params)
    sound = jnp.isfinite(norm + size + sum(means[name] for name in scores.losses))
    sound &= (means["loss"] <= numbers["max_loss"]) & ~state.diverged
    params, optimizer = optax.tree.where(sound, (params, optimizer), (before, state.optimizer))

    metrics = {f"train/{name}": value for name, value in (means | {"grad_norm": norm, "weight_norm": size}).items()}
    metrics |= scores.peaks | {"diverged": ~sound}
    if structure.layer_norms:
        for name, tree in (("weight_norm", params), ("grad_norm", gradients), ("update_norm", updates)):
            metrics |= {f"{name}/{layer}": value for layer, value in _layer_norms(tree).items()}
    return TrainState(_with(state.params, params), optimizer, state.step + sound, ~sound), metrics


def accumulate(
    structure: StaticConfig, state: TrainState, features: Features, numbers: Hyperparams
) -> tuple[Tree, Scores]:
    """The gradient of the whole batch's loss, in which each term is divided by its own total weight."""
    rows = jnp.arange(len(jax.tree.leaves(features)[0]))
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.fold_in(key_of(numbers, DROPOUT), state.step)))(rows)
    if structure.microbatches == 1:
        return _gradient(structure, state.params, numbers, (features, keys), None)

    def interleaved(x: Array) -> Array:
        # Every micro-batch takes rows from every device, so no row has to move.
        return constrain(x.reshape(-1, structure.microbatches, *x.shape[1:]).swapaxes(0, 1), None, "batch")

    def summed(rows: Rows, params: Tree, numbers: Hyperparams, totals: dict[str, Array]) -> tuple[Tree, Scores]:
        def add_part(so_far: Tree, part: Rows) -> tuple[Tree, Scores]:
            gradients, scores = _gradient(structure, params, numbers, part, totals)
            return optax.tree.add(so_far, gradients), scores

        return jax.lax.scan(
            add_part, optax.tree.zeros_like(_trained(structure, params)), jax.tree.map(interleaved, rows)
        )

    # Weights seldom depend on the model's output, and then the compiler drops the forward pass from this loop.
    parts = jax.tree.map(interleaved, (features, keys))
    weights = jax.lax.map(lambda part: _weights(_training_scores(structure, state.params, numbers, part)), parts)
    shared = state.params, numbers, jax.tree.map(jnp.sum, weights)
    if (copies := data_copies()) == 1:
        gradients, each = summed((features, keys), *shared)
    else:  # Each copy of the model adds up its own micro-batches, so the copies exchange gradients only once.
        by_copy = jax.tree.map(lambda x: x.reshape(copies, -1, *x.shape[1:]), (features, keys))
        gradients, each = per_shard(summed, ("data",), by_copy, *shared)
        gradients = jax.tree.map(lambda x: x.sum(0), gradients)
    losses, metrics = jax.tree.map(jnp.sum, (each.losses, each.metrics))
    return gradients, Scores(losses, metrics, jax.tree.map(jnp.max, each.peaks))


def _gradient(
    structure: StaticConfig, params: Tree, numbers: Hyperparams, rows: Rows, totals: dict[str, Array] | None
) -> tuple[Tree, Scores]:
    """`totals` has each term's weight in the whole batch, if these rows are only a part of it."""

    def loss(trained: Tree) -> tuple[Array, Scores]:
        scores = _training_scores(structure, _with(params, trained), numbers, rows)
        weights = totals or jax.lax.stop_gradient(_weights(scores))
        return sum((_mean(term.sum, weights[name]) for name, term in scores.losses.items()), jnp.zeros(())), scores

    return jax.grad(loss, has_aux=True)(_trained(structure, params))


def _training_scores(structure: StaticConfig, params: Tree, numbers: Hyperparams, rows: Rows) -> Scores:
    features, keys = rows
    dropout = Dropout(keys, numbers["dropout"] if structure.model.dropout else None)
    watch = {"watch_logits": structure.attention_logits, "watch_load": structure.expert_load}
    return _score(structure, params, features, numbers, dropout if structure.objective.drops else NO_DROPOUT, **watch)


def eval_step(structure: StaticConfig, params: Tree, features: Features, numbers: Hyperparams) -> dict[str, Term]:
    scores = _score(structure, params, features, numbers)
    return {"loss": scores.losses["loss"]} | scores.metrics


def _score(
    structure: StaticConfig,
    params: Tree,
    features: Features,
    numbers: Hyperparams,
    dropout: Dropout = NO_DROPOUT,
    **options: Any,
) -> Scores:
    of_model: list[Scores] = []
    weights, method = variables(structure, params, numbers), join_traced(structure.adapt.method, numbers["method"])

    def model(*inputs: Any, **more: Any) -> Any:
        own = dropout.fork(CALL_KEY + len(of_model)) if of_model else dropout
        given = {"params": weights, NOISE: nested(method.noise(structure.layout.added, own))}
        output: Any = Network(structure.model).apply(given, *inputs, dropout=own, **options, **more)
        of_model.append(output.scores)
        return output

    objective = join_traced(structure.objective, numbers["objective"])
    return pooled([objective(Model(model, _others(structure, numbers)), features), *of_model])


def _others(structure: StaticConfig, numbers: Hyperparams) -> dict[str, Model]:
    return {name: Model.of(model, nested(numbers["frozen"][name])) for name, model in structure.others}


def _trained(structure: StaticConfig, params: Tree) -> Tree:
    return nested({path: x for path, x in by_path(params).items() if path in structure.layout.trained})


def _with(params: Tree, changed: Tree) -> Tree:
    return nested(by_path(params) | by_path(changed))


def _rate_factors(structure: StaticConfig, numbers: Hyperparams) -> dict[str, Any]:
    level, factors = levels(structure.layout.plain | structure.layout.added), {}
    top = 1 + max(own for path, own in level.items() if not is_head(path))
    for path in sorted(structure.layout.trained):
        scales = zip(structure.lr_patterns, numbers["lr_scales"], strict=True)
        factors[path] = math.prod(factor for pattern, factor in scales if matches(path, [pattern]))
        if structure.layer_decay:
            factors[path] *= numbers["layer_decay"] ** (top - level[path])
    return factors


def _optimizer(structure: StaticConfig, numbers: Hyperparams, lr: Array) -> optax.GradientTransformation:
    return join_traced(structure.optimizer, numbers["optimizer"]).build(lr)


def key_of(numbers: Hyperparams, stream: int) -> Array:
    return jax.random.fold_in(jax.random.key(numbers["seed"]), stream)


def _weights(scores: Scores) -> dict[str, Array]:
    return {name: jnp.asarray(term.weight, jnp.float32) for name, term in scores.losses.items()}


def _mean(total: Array, weight: Array) -> Array:
    return total / jnp.where(weight > 0, weight, 1)


def _layer_norms(tree: Tree) -> dict[str, Array]:
    layers: dict[str, list[Array]] = {}
    for path, leaf in by_path(tree).items():
        layers.setdefault("/".join(path.split("/")[:2]), []).append(leaf)
    return {layer: optax.tree.norm(leaves) for layer, leaves in layers.items()}
