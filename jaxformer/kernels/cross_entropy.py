"""Losses joined to the output projection, so that only a chunk of the logits ever exists."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxformer.kernels.few_rows import times_few_rows
from jaxformer.kernels.flops import is_counting
from jaxformer.parallel.mesh import constrain, flat_tokens, mesh_axes, per_shard, shards
from jaxformer.parallel.precision import precision_for
from jaxformer.parallel.target import target

# Logits that one device holds at a time. A CPU wants them in cache; an accelerator wants large matmuls.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**21, 2**28
FEWEST_TOKENS = 192  # With fewer in a chunk, a CPU spends its time reading the table again.

# (a chunk's logits, its part of the per-token arrays, constants) -> (a sum to differentiate, sums to report)
Loss = Callable[[Array, Any, Any], tuple[Array, Any]]


@struct.dataclass
class Readout:
    """The map from hidden states to logits, as a value, so a loss can apply it a chunk at a time."""

    table: Float[Array, "vocab width"]
    softcap: float | None = struct.field(pytree_node=False, default=None)
    bias: Float[Array, "vocab"] | None = None

    def __call__(self, hidden: Float[Array, "... width"], few_rows: bool = False) -> Float[Array, "... vocab"]:
        if few_rows:
            return self.finish(times_few_rows(self.table, hidden, jnp.float32))
        multiply = _product if hidden.dtype == jnp.float32 else _half_precision_product
        return self.finish(multiply(hidden, self.table.astype(hidden.dtype)))

    def finish(self, products: Float[Array, "... vocab"]) -> Float[Array, "... vocab"]:
        """The logits, from the products of states and table."""
        logits = products if self.bias is None else products + self.bias
        return logits if self.softcap is None else self.softcap * jnp.tanh(logits / self.softcap)

    def first(self, size: int) -> "Readout":
        """The readout of only the first entries of the vocabulary."""
        return jax.tree.map(lambda x: x[:size], self)


def _into_float32(equation: str, a: Array, b: Array) -> Array:
    return jnp.einsum(equation, a, b, precision=precision_for(a.dtype), preferred_element_type=jnp.float32)


def _product(hidden: Float[Array, "... width"], table: Float[Array, "vocab width"]) -> Float[Array, "... vocab"]:
    products = _into_float32("...w,vw->...v", flat_tokens(hidden), table)
    return products.reshape(*hidden.shape[:-1], -1)


def _product_gradients(hidden: Array, table: Array, d_products: Array) -> tuple[Array, Float[Array, "vocab width"]]:
    """The table's gradient is in float32. Left to JAX, both matmuls would take float32 operands, like the logits."""
    rounded = flat_tokens(d_products.astype(hidden.dtype))
    d_table = _into_float32("...v,...w->vw", rounded, flat_tokens(hidden))
    return jnp.matmul(rounded, table, precision=precision_for(rounded.dtype)).reshape(hidden.shape), d_table


@jax.custom_vjp
def _half_precision_product(hidden: Array, table: Array) -> Array:
    return _product(hidden, table)


def _half_precision_gradients(operands: tuple[Array, Array], d_products: Array) -> tuple[Array, Array]:
    d_hidden, d_table = _product_gradients(*operands, d_products)
    return d_hidden, d_table.astype(d_hidden.dtype)


_half_precision_product.defvjp(lambda *operands: (_product(*operands), operands), _half_precision_gradients)


class Sums(NamedTuple):
    """Weighted sums over tokens. They carry no gradient."""

    nats: Float[Array, ""]
    z_loss: Float[Array, ""]
    label_smoothing: Float[Array, ""]  # What it adds to the nats.
    correct: Float[Array, "batch"]  # For each row. The compiler drops it where it is not used.


def cross_entropy(
    readout: Readout | None,
    hidden: Float[Array, "batch length width"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    z_loss: Float[Array, ""] | float = 0.0,
    chunk_logits: int | None = None,
    label_smoothing: Float[Array, ""] | float | None = None,
) -> tuple[Float[Array, ""], Sums]:
    """The sum over tokens of weight x (-log p(target) + z_loss x log^2 Z), and its parts.

    `label_smoothing` moves that share of the target evenly onto the whole vocabulary. With no readout, `hidden` holds
    the logits.
    """
    return sum_over_logits(_cross_entropy, readout, hidden, (targets, weights), (z_loss, label_smoothing), chunk_logits)


def _cross_entropy(logits: Array, per_token: Any, constants: Any) -> tuple[Array, Sums]:
    (targets, weights), (z_loss, smoothing) = per_token, constants
    log_z = jax.nn.logsumexp(logits, axis=-1)
    of_target = _of_target(logits, targets)
    sums = Sums(
        (weights * (log_z - of_target)).sum(),
        z_loss * (weights * log_z**2).sum(),
        jnp.zeros(()) if smoothing is None else smoothing * (weights * (of_target - logits.mean(-1))).sum(),
        (weights * (logits.argmax(-1) == targets)).sum(1),
    )
    return sums.nats + sums.z_loss + sums.label_smoothing, sums


def divergence(
    readout: Readout | None,
    hidden: Float[Array, "batch length width"],
    teacher: tuple[Readout | None, Float[Array, "batch length teacher_width"]],
    weights: Float[Array, "batch length"],
    temperature: Float[Array, ""] | float,
    chunk_logits: int | None = None,
) -> Float[Array, ""]:
    """The sum over tokens of weight x KL(teacher || student), both at this temperature. The teacher is a constant."""
    its_readout, its_hidden = jax.lax.stop_gradient(teacher)
    constants = its_readout and _gathered(its_readout, its_hidden.dtype), temperature
    return sum_over_logits(_divergence, readout, hidden, (its_hidden, weights), constants, chunk_logits)[0]


def _divergence(logits: Array, per_token: Any, constants: Any) -> tuple[Array, None]:
    (hidden, weights), (readout, temperature) = per_token, constants
    taught = _logits(readout, hidden)
    student, teacher = jax.nn.log_softmax(logits / temperature), jax.nn.log_softmax(taught / temperature)
    return (weights * (jnp.exp(teacher) * (teacher - student)).sum(-1)).sum(), None


def sum_over_logits(
    loss: Loss, readout: Readout | None, hidden: Array, per_token: Any, constants: Any, chunk_logits: int | None = None
) -> tuple[Array, Any]:
    """`loss` summed over chunks of tokens. It must give zero where the per-token arrays are zero.

    What it reports are scalars, or have one entry for each row.
    """
    readout = readout and _gathered(readout, hidden.dtype)
    if readout is None or (count := _chunk_count(readout, hidden, chunk_logits)) == 1:
        return _chunk(loss, readout, hidden, per_token, constants)

    def of_tokens(tokens: tuple[Array, Any], readout: Readout, constants: Any) -> tuple[Array, Any]:
        return _over_chunks(loss, readout, *jax.tree.map(partial(_chunked, count), tokens), constants)

    of_devices = _on_each_device(of_tokens, (hidden, per_token), readout, constants)
    total, sums = jax.tree.map(lambda x: x.sum() if x.ndim == 2 else x.sum(1).reshape(-1), of_devices)
    return total, jax.lax.stop_gradient(sums)


def log_likelihoods(
    readout: Readout,
    hidden: Float[Array, "batch length width"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    chunk_logits: int | None = None,
) -> Float[Array, "batch"]:
    """Each row's sum of weight x log p(target). Its gradient's size is not known yet, so the logits are made twice."""

    chunked = partial(_chunked, _chunk_count(readout, hidden, chunk_logits))

    def of_tokens(tokens: tuple[Array, Array, Array], readout: Readout) -> Array:
        @jax.checkpoint
        def of_chunk(chunk: tuple[Array, Array, Array]) -> Array:
            logits = _logits(readout, chunk[0])
            return (chunk[2] * (_of_target(logits, chunk[1]) - jax.nn.logsumexp(logits, axis=-1))).sum(1)

        return jax.lax.map(of_chunk, jax.tree.map(chunked, tokens)).sum(0)

    # The table stays in float32, because its gradient is added up over the chunks in its own type.
    return _on_each_device(of_tokens, (hidden, targets, weights), _gathered(readout, jnp.float32)).sum(1).reshape(-1)


def token_log_probs(
    readout: Readout,
    hidden: Float[Array, "batch length width"],
    targets: Int[Array, "batch length"],
    scale: Float[Array, "batch length"],
    chunk_logits: int | None = None,
) -> tuple[Float[Array, "batch length"], Float[Array, "batch length"]]:
    """Under softmax(scale x logits), each target's log-probability, and the entropy, which carries no gradient."""
    count = _chunk_count(readout, hidden, chunk_logits)

    def of_chunk(readout: Readout, chunk: tuple[Array, Array, Array]) -> Array:
        logits = _logits(readout, chunk[0]) * chunk[2][..., None]
        shifted = logits - jax.lax.stop_gradient(logits).max(-1, keepdims=True)
        total = (weights := jnp.exp(shifted)).sum(-1)
        entropy = jax.lax.stop_gradient(jnp.log(total) - (weights * shifted).sum(-1) / total)
        return jnp.stack([_of_target(shifted, chunk[1]) - jnp.log(total), entropy], -1)

    def of_tokens(tokens: tuple[Array, Array, Array], readout: Readout) -> Array:
        if count == 1:
            return of_chunk(readout, tokens)
        chunks = jax.lax.map(partial(jax.checkpoint(of_chunk), readout), jax.tree.map(partial(_chunked, count), tokens))
        return jnp.moveaxis(chunks, 0, 2).reshape(len(tokens[1]), -1, 2)[:, : tokens[1].shape[1]]

    by_shard = _on_each_device(of_tokens, (hidden, targets, scale), _gathered(readout, jnp.float32))
    both = by_shard.swapaxes(1, 2).reshape(*targets.shape, 2)
    return both[..., 0], both[..., 1]


def _gathered(readout: Readout, dtype: DTypeLike) -> Readout:
    """All-gathers the width of the readout's table. The table is cast first, which halves the traffic."""
    return readout.replace(table=constrain(readout.table.astype(dtype), "vocab", None))  # type: ignore[attr-defined]


def _on_each_device(function: Callable[..., Any], tokens: Any, readout: Readout, *constants: Any) -> Any:
    """`function` of each device's own tokens. The results' first two axes are the shards of the batch and of a row.

    So the devices exchange the table and its gradient once. The compiler would have them do it for every chunk.
    """
    sizes = dict(zip(("batch", "length"), jax.tree.leaves(tokens)[0].shape, strict=False))
    split = [axis for axis, size in sizes.items() if size % shards(axis) == 0]
    if not (over := mesh_axes(*split)):
        return jax.tree.map(lambda x: x[None, None], function(tokens, readout, *constants))
    down, across = (shards(axis) if axis in split else 1 for axis in sizes)

    def by_shard(x: Array) -> Array:
        tiles = x.reshape(down, len(x) // down, across, -1, *x.shape[2:]).swapaxes(1, 2)
        return tiles.reshape(down * across, *tiles.shape[2:])

    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (down * across, *x.shape)), readout)
    parts = jax.tree.map(by_shard, tokens), copies
    results = per_shard(lambda part, *constants: function(*part, *constants), over, parts, *constants)
    return jax.tree.map(lambda x: x.reshape(down, across, *x.shape[1:]), results)


def _chunk_count(readout: Readout, hidden: Array, chunk_logits: int | None) -> int:
    if is_counting():  # Chunks are padded.
        return 1
    (batch, length, _), vocab = hidden.shape, len(readout.table)
    limit = chunk_logits or (max(CPU_CHUNK, FEWEST_TOKENS * vocab) if target().platform == "cpu" else ACCELERATOR_CHUNK)
    limit *= shards("batch") * shards("length") * shards("vocab")
    return min(-(-length // shards("length")), -(-batch * length * vocab // limit))


def _chunked(count: int, x: Array) -> Array:
    """Every chunk takes tokens from every device."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % count)] + [(0, 0)] * (x.ndim - 2))
    return constrain(jnp.moveaxis(x.reshape(len(x), -1, count, *x.shape[2:]), 2, 0), None, "batch", "length")


def _of_target(logits: Array, targets: Array) -> Array:
    return jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)


def _logits(readout: Readout | None, hidden: Array) -> Array:
    return constrain(readout(hidden), "batch", "length", "vocab") if readout else hidden


def _chunk(loss: Loss, readout: Readout | None, hidden: Array, per_token: Any, constants: Any) -> tuple[Array, Any]:
    total, sums = loss(_logits(readout, hidden), per_token, constants)
    return total, jax.lax.stop_gradient(sums)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _over_chunks(loss: Loss, readout: Readout, hidden: Array, per_token: Any, constants: Any) -> tuple[Array, Any]:
    results = jax.lax.map(lambda chunk: _chunk(loss, readout, chunk[0], chunk[1], constants), (hidden, per_token))
    return jax.tree.map(lambda x: x.sum(0), results)


def _forward(loss: Loss, readout: Readout, hidden: Array, per_token: Any, constants: Any) -> tuple[Any, Any]:
    # The result is a scalar, so each chunk's gradient can be taken while its logits exist and only scaled later.
    # Rematerialising instead would repeat the model's largest matmul.
    @partial(jax.value_and_grad, argnums=(0, 1), has_aux=True)
    def of_products(products: Array, bias: Array | None, per_token: Any) -> tuple[Array, Any]:
        return loss(readout.replace(bias=bias).finish(products), per_token, constants)  # type: ignore[attr-defined]

    def add_chunk(so_far: Readout, chunk: tuple[Array, Any]) -> tuple[Readout, Any]:
        products = constrain(_product(chunk[0], readout.table), "batch", "length", "vocab")
        result, (d_products, d_bias) = of_products(products, readout.bias, chunk[1])
        d_hidden, d_table = _product_gradients(chunk[0], readout.table, d_products)
        return jax.tree.map(jnp.add, so_far, Readout(d_table, readout.softcap, d_bias)), (result, d_hidden)

    zeros = jax.tree.map(partial(jnp.zeros_like, dtype=jnp.float32), readout)
    d_readout, (results, d_hidden) = jax.lax.scan(add_chunk, zeros, (hidden, per_token))
    d_readout = jax.tree.map(lambda gradient, x: gradient.astype(x.dtype), d_readout, readout)
    return jax.tree.map(lambda x: x.sum(0), results), (d_readout, d_hidden)


def _backward(loss: Loss, gradients: Any, cotangents: tuple[Array, Any]) -> tuple[Any, ...]:
    scaled = jax.tree.map(lambda gradient: (cotangents[0] * gradient).astype(gradient.dtype), gradients)
    return *scaled, None, None


_over_chunks.defvjp(_forward, _backward)
