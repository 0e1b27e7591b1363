"""The one training step. It knows no model and no objective, only named terms."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxformer.core.settings import join_traced
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.linear import NOISE
from jaxformer.layers.projection import merge_bare_updates
from jaxformer.layers.scores import Scores, Term, collecting, pooled
from jaxformer.models.network import CALL_KEY, NO_DROPOUT, Network
from jaxformer.models.weights import EXTRA_HEAD, Tree, by_path, nested
from jaxformer.objectives.model import Features, Model
from jaxformer.parallel.mesh import constrain, data_copies, per_shard
from jaxformer.training.static_config import Hyperparams, KeyStream, StaticConfig, key_of
from jaxformer.training.update import UpdateRule

KeyedRows = tuple[Features, Array]  # With a dropout key for each.


class TrainState(NamedTuple):
    params: Tree  # The trained ones, averaged if the optimizer averages, and frozen ones that no pretrained model has.
    optimizer: Tree
    step: Int[Array, ""]  # Updates applied so far.
    diverged: Bool[Array, ""]  # Once set, steps that the host has already queued change nothing.
    extra: Tree = None  # What callbacks keep. It is checkpointed, and never enters the compiled step.

    def durable(self) -> "TrainState":
        """The part that a checkpoint holds."""
        return self._replace(diverged=None)  # type: ignore[arg-type]


def initial_state(static: StaticConfig, params: Tree, hyperparams: Hyperparams) -> TrainState:
    optimizer = UpdateRule(static, hyperparams).init(_trained(static, params))
    return TrainState(params, optimizer, jnp.int32(0), jnp.bool(False))


def train_step(
    static: StaticConfig, state: TrainState, features: Features, hyperparams: Hyperparams, lr: Float[Array, ""]
) -> tuple[TrainState, dict[str, Array]]:
    rule, before = UpdateRule(static, hyperparams), _trained(static, state.params)
    at = gradient_params(static, state, hyperparams)
    gradients, scores = accumulate(static, state._replace(params=at), features, hyperparams)
    grad_norm = optax.tree.norm(gradients)
    clipped = optax.tree.scale(jnp.minimum(1, hyperparams["clip_norm"] / grad_norm), gradients)
    params, optimizer, updates = rule.apply(clipped, before, state.optimizer, lr, state.step)
    running = _only(state.params, static.layout.running)
    advanced = rule.advance(running, scores.statistics)

    means = {name: _mean(term.sum, term.weight) for name, term in (scores.losses | scores.metrics).items()}
    norms = {"grad_norm": grad_norm, "weight_norm": optax.tree.norm(params)}
    is_finite = jnp.isfinite(grad_norm + norms["weight_norm"] + sum(means[name] for name in scores.losses))
    is_finite &= jnp.isfinite(optax.tree.norm(advanced))
    accepted = is_finite & (means["loss"] <= hyperparams["max_loss"]) & ~state.diverged
    params, optimizer = optax.tree.where(accepted, (params, optimizer), (before, state.optimizer))
    running = optax.tree.where(accepted, advanced, running)

    metrics = {f"train/{name}": value for name, value in (means | norms).items()}
    metrics |= scores.peaks | {"diverged": ~accepted}
    if static.layer_norms:
        for name, tree in (("weight_norm", params), ("grad_norm", gradients), ("update_norm", updates)):
            metrics |= {f"{name}/{layer}": value for layer, value in _layer_norms(tree).items()}
    return TrainState(_with(state.params, params, running), optimizer, state.step + accepted, ~accepted), metrics


def gradient_params(static: StaticConfig, state: TrainState, hyperparams: Hyperparams) -> Tree:
    """The state's weights where the gradient is taken, which under an optimizer that averages is not the average."""
    trained = UpdateRule(static, hyperparams).gradient_params(_trained(static, state.params), state.optimizer)
    return _with(state.params, trained)


def eval_step(static: StaticConfig, params: Tree, features: Features, hyperparams: Hyperparams) -> dict[str, Term]:
    scores = compute_scores(static, params, features, hyperparams)
    return {"loss": scores.losses["loss"]} | scores.metrics


def compute_scores(
    static: StaticConfig,
    params: Tree,
    features: Features,
    hyperparams: Hyperparams,
    dropout: Dropout = NO_DROPOUT,
    **options: Any,
) -> Scores:
    """Calls the objective, and adds the terms of each forward pass that it makes, such as a router's losses."""
    of_passes: list[Scores] = []
    weights, method = variables(static, params, hyperparams), join_traced(static.adapt.method, hyperparams["method"])

    def forward(*inputs: Any, **more: Any) -> Any:
        fork = dropout.fork(CALL_KEY + len(of_passes)) if of_passes else dropout
        collections = {"params": weights, NOISE: nested(method.noise(static.layout.added, fork))}
        output: Any = Network(static.model).apply(collections, *inputs, dropout=fork, **options, **more)
        of_passes.append(output.scores)
        return output

    objective = join_traced(static.objective, hyperparams["objective"])
    frozen = {name: Model.of(model, nested(hyperparams["frozen_models"][name])) for name, model in static.frozen_models}
    module = objective.extra_head(static.model)
    extra_head = None if module is None else partial(module.apply, {"params": params.get(EXTRA_HEAD, {})})
    with collecting(features.get("padding_mask")) as reported:
        scores = objective(Model(forward, frozen, extra_head, static.model), features)
    return pooled([scores, *of_passes, *(each.within(EXTRA_HEAD) for each in reported)])


def variables(static: StaticConfig, params: Tree, hyperparams: Hyperparams) -> Tree:
    """All that the model computes with: a state's weights, the pretrained base's, and the method's constants."""
    weights = by_path({name: tree for name, tree in params.items() if name != EXTRA_HEAD}) | hyperparams["base_params"]
    constants = join_traced(static.adapt.method, hyperparams["method"]).constants(weights)
    return nested(merge_bare_updates(weights | constants))


def accumulate(
    static: StaticConfig, state: TrainState, features: Features, hyperparams: Hyperparams
) -> tuple[Tree, Scores]:
    """The gradient of the whole batch's loss, in which each term is divided by its own total weight."""
    key = jax.random.fold_in(key_of(hyperparams, KeyStream.DROPOUT), state.step)
    rows = features, jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(len(jax.tree.leaves(features)[0])))
    if static.microbatches == 1:
        return _gradient(static, state.params, hyperparams, rows, None)

    def interleaved(x: Array) -> Array:
        # Every micro-batch takes rows from every device, so no row has to move.
        return constrain(x.reshape(-1, static.microbatches, *x.shape[1:]).swapaxes(0, 1), None, "batch")

    def summed(
        rows: KeyedRows, params: Tree, hyperparams: Hyperparams, totals: dict[str, Array]
    ) -> tuple[Tree, Scores]:
        def add_part(so_far: Tree, part: KeyedRows) -> tuple[Tree, Scores]:
            gradients, scores = _gradient(static, params, hyperparams, part, totals)
            return optax.tree.add(so_far, gradients), scores

        return jax.lax.scan(add_part, optax.tree.zeros_like(_trained(static, params)), jax.tree.map(interleaved, rows))

    # Weights seldom depend on the model's output, and then the compiler drops the forward pass from this loop.
    parts = jax.tree.map(interleaved, rows)
    weights = jax.lax.map(lambda part: _weights(training_scores(static, state.params, hyperparams, part)), parts)
    shared = state.params, hyperparams, jax.tree.map(jnp.sum, weights)
    if (copies := data_copies()) == 1:
        gradients, each = summed(rows, *shared)
    else:  # Each copy of the model adds up its own micro-batches, so the copies exchange gradients only once.
        by_copy = jax.tree.map(lambda x: x.reshape(copies, -1, *x.shape[1:]), rows)
        gradients, each = per_shard(summed, ("data",), by_copy, *shared)
        gradients = jax.tree.map(lambda x: x.sum(0), gradients)
    losses, metrics = jax.tree.map(jnp.sum, (each.losses, each.metrics))
    statistics = jax.tree.map(lambda x: x.sum(0 if copies == 1 else (0, 1)), each.statistics)
    return gradients, Scores(losses, metrics, jax.tree.map(jnp.max, each.peaks), statistics)


def _gradient(
    static: StaticConfig, params: Tree, hyperparams: Hyperparams, rows: KeyedRows, totals: dict[str, Array] | None
) -> tuple[Tree, Scores]:
    """`totals` has each term's weight in the whole batch, if these rows are only a part of it."""

    def loss(trained: Tree) -> tuple[Array, Scores]:
        scores = training_scores(static, _with(params, trained), hyperparams, rows)
        weights = totals or jax.lax.stop_gradient(_weights(scores))
        return sum((_mean(term.sum, weights[name]) for name, term in scores.losses.items()), jnp.zeros(())), scores

    return jax.grad(loss, has_aux=True)(_trained(static, params))


def training_scores(static: StaticConfig, params: Tree, hyperparams: Hyperparams, rows: KeyedRows) -> Scores:
    features, keys = rows
    dropout = Dropout(keys, hyperparams["dropout"] if static.model.dropout else None)
    watch = {"watch_logits": static.attention_logits, "watch_load": static.expert_load}
    return compute_scores(
        static, params, features, hyperparams, dropout if static.objective.drops else NO_DROPOUT, **watch
    )


def _trained(static: StaticConfig, params: Tree) -> Tree:
    return _only(params, static.layout.trained)


def _only(params: Tree, paths: frozenset[str]) -> Tree:
    return nested({path: x for path, x in by_path(params).items() if path in paths})


def _with(*trees: Tree) -> Tree:
    return nested({path: x for tree in trees for path, x in by_path(tree).items()})


def _weights(scores: Scores) -> dict[str, Array]:
    return {name: jnp.asarray(term.weight, jnp.float32) for name, term in scores.losses.items()}


def _mean(total: Array, weight: Array) -> Array:
    return total / jnp.where(weight > 0, weight, 1)


def _layer_norms(tree: Tree) -> dict[str, Array]:
    layers: dict[str, list[Array]] = {}
    for path, leaf in by_path(tree).items():
        layers.setdefault("/".join(path.split("/")[:2]), []).append(leaf)
    return {layer: optax.tree.norm(leaves) for layer, leaves in layers.items()}
