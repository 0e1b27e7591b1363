"""A mixture of experts. Losses and any capacity are each row's own, so neither depends on devices or micro-batches."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformer.kernels.flops import counted_as
from jaxformer.layers.config import StackConfig
from jaxformer.layers.context import Context, States
from jaxformer.layers.feed_forward import FeedForward
from jaxformer.layers.linear import Linear
from jaxformer.layers.routing import Routing
from jaxformer.layers.running_state import RunningState
from jaxformer.layers.scores import Scores, Term, report
from jaxformer.parallel.mesh import constrain, shards

FEW_TOKENS = 64


def mixture_of_experts(config: StackConfig, x: States, context: Context) -> States:
    """The sum over a token's top k experts of gate x expert(x), plus the shared experts."""
    batch, length, _ = x.shape
    experts, top_k = config.num_experts, config.experts_per_token
    real = jnp.ones((batch, length), bool) if context.padding_mask is None else context.padding_mask
    logits = _router_logits(config, x, experts, "router")
    gates, chosen, counts = _choose(config, logits, real)

    network = FeedForward(config, config.mlp_size, experts, name="experts")
    if (capacity := capacity_of(config, batch, length)) is None:
        routing, dropped = Routing.of(chosen, real, experts), jnp.zeros(())
        with counted_as(routing.filled):  # The other slots are padding.
            results = routing.from_blocks(network(routing.to_blocks(x[:, :, None]), routing))
    else:
        slots = _assign(chosen, real, experts, capacity)
        dropped = (real[..., None] & (slots == experts * capacity)).sum()
        with counted_as(min(length * top_k / (experts * capacity), 1)):
            results = _from_experts(network(_to_experts(x, slots, experts, capacity)), slots)
    out = (gates[..., None] * results).sum(2).astype(x.dtype)
    if config.shared_experts:
        out += _shared_experts(config, x)
    report(_scores(config, logits, counts, real, dropped, context.watch_load))
    return out


def _router_logits(config: StackConfig, x: States, count: int, name: str) -> Float[Array, "batch length count"]:
    """In float32, because bfloat16 would tie experts that are merely close."""
    return Linear(config, config.width, count, ("width", None), "router", name=name)(x.astype(jnp.float32))


def _choose(config: StackConfig, logits: Array, real: Bool[Array, "batch length"]) -> tuple[Array, Array, Array]:
    """Each token's gates and its experts, both of [batch, length, top_k], and each row's count for each expert."""
    experts, top_k, has_bias = config.num_experts, config.experts_per_token, config.expert_balancing != "loss"
    affinities = jax.nn.sigmoid(logits) if config.router == "sigmoid" else jax.nn.softmax(logits)
    if has_bias:  # It decides which experts are chosen, and has no part in their gates.
        bias = RunningState((experts,), partial(_rebalanced, config.expert_bias_rate), name="expert_bias")
        chosen = jax.lax.top_k(affinities + bias(), top_k)[1]
        gates = jnp.take_along_axis(affinities, chosen, axis=-1)
    else:
        gates, chosen = jax.lax.top_k(affinities, top_k)
    counts = ((chosen[..., None] == jnp.arange(experts)).any(2) & real[..., None]).sum(1)
    if has_bias:
        bias.observe(counts.sum(0))  # Integers, so the total does not depend on the order of adding.
    if config.normalize_gates and top_k > 1:
        total = gates.sum(-1, keepdims=True)
        gates /= total + 1e-12 if has_bias or config.router == "sigmoid" else total  # Such gates may all underflow.
    return config.routed_scale * gates, chosen, counts


def _rebalanced(rate: float, bias: Float[Array, "experts"], counts: Int[Array, "experts"]) -> Float[Array, "experts"]:
    return bias + rate * jnp.sign(counts.sum() / len(counts) - counts)


def _shared_experts(config: StackConfig, x: States) -> States:
    y = FeedForward(config, config.shared_experts * (config.shared_expert_dim or config.mlp_size), name="shared")(x)
    if config.shared_expert_gate:
        y *= jax.nn.sigmoid(_router_logits(config, x, 1, "shared_gate")).astype(y.dtype)
    return y


def capacity_of(config: StackConfig, batch: int, length: int) -> int | None:
    """Tokens of one row that an expert takes. None if it takes any number, in the blocks of a `Routing`."""
    if config.capacity_factor is None:
        # A decode step spends its time on reading weights. If it needs many experts, each is best read once, in place.
        is_broad = batch <= FEW_TOKENS and 3 * batch * config.experts_per_token > config.num_experts
        return 1 if length == 1 and (is_broad or shards("experts") > 1) else None
    even_share = length * config.experts_per_token / config.num_experts
    return min(math.ceil(round(config.capacity_factor * even_share, 6)), length)


def _assign(
    chosen: Int[Array, "batch length top_k"], real: Bool[Array, "batch length"], experts: int, capacity: int
) -> Int[Array, "batch length top_k"]:
    """Each choice's slot among its row's experts x capacity, or one past the last."""
    is_routed = (chosen[..., None] == jnp.arange(experts)).any(2) & real[..., None]
    # First come, first served. Any other order would let later tokens decide an earlier one's output.
    queue = jnp.cumsum(is_routed, axis=1, dtype=jnp.int32)
    place = jnp.take_along_axis(queue, chosen, axis=2) - 1
    return jnp.where(real[..., None] & (place < capacity), chosen * capacity + place, experts * capacity)


def _to_experts(x: Array, slots: Array, experts: int, capacity: int) -> Float[Array, "experts batch capacity width"]:
    length = x.shape[1]

    def of_row(states: Array, slots: Array) -> Array:
        owners = jnp.full(experts * capacity, length).at[slots].set(jnp.arange(length)[:, None], mode="drop")
        return jnp.take(states, owners, axis=0, mode="fill", fill_value=0).reshape(experts, capacity, -1)

    by_row = constrain(jax.vmap(of_row)(x, slots).swapaxes(0, 1), None, "batch", "length")
    return constrain(by_row, "experts", "batch", "length")  # The all-to-all.


def _from_experts(results: Array, slots: Array) -> Float[Array, "batch length top_k width"]:
    results = constrain(constrain(results, "experts", "batch", "length"), None, "batch", "length")
    by_row = results.swapaxes(0, 1).reshape(len(slots), -1, results.shape[-1])
    picked = jax.vmap(lambda row, slots: jnp.take(row, slots, axis=0, mode="fill", fill_value=0))(by_row, slots)
    return constrain(picked, "batch", "length")


def _scores(config: StackConfig, logits: Array, counts: Array, real: Array, dropped: Array, watch_load: bool) -> Scores:
    """Every term is a mean over real tokens."""
    tokens = real.sum(1).astype(jnp.float32)
    total, choices = tokens.sum(), tokens.sum() * config.experts_per_token
    load = config.num_experts * counts / jnp.maximum(tokens[:, None] * config.experts_per_token, 1)  # 1 if even.
    log_affinities = jax.nn.log_sigmoid(logits) if config.router == "sigmoid" else logits
    probabilities = jax.nn.softmax(log_affinities)
    balance = (load[:, None] * probabilities * real[..., None]).sum()
    z = (jax.nn.logsumexp(logits, -1) ** 2 * real).sum()
    entropy = -(probabilities * jax.nn.log_softmax(log_affinities) * real[..., None]).sum()
    losses = {
        "balance_loss": Term(config.balance_loss * balance, total),
        "router_z_loss": Term(config.router_z_loss * z, total),
    }
    if config.expert_balancing == "bias":
        del losses["balance_loss"]
    metrics = {
        "router_balance": Term(balance, total),
        "router_busiest": Term((load.max(1) * tokens).sum(), total),
        "router_dropped": Term(dropped.astype(jnp.float32), choices),
        "router_entropy": Term(entropy, total),
    }
    for expert, count in enumerate(counts.sum(0).astype(jnp.float32)) if watch_load else ():
        metrics[f"expert_load/{expert}"] = Term(count, choices)
    return Scores(losses, jax.lax.stop_gradient(metrics))
