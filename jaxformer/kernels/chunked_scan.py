"""The recurrences of Mamba-2 and of the gated delta rule, in time and memory linear in the length.

Each head has a matrix S as its state. A token decays it, writes to it and reads it:

    S = exp(log_decay) S
    S = S + k u^T        u = v in Mamba-2 (arXiv 2405.21060), and beta (v - S^T k) in the delta rule (arXiv 2412.06464)
    out = S^T q

Within a chunk of tokens these steps are a few matmuls, so the loop takes one pass for each chunk.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxformer.kernels.chunks import from_chunks, to_chunks
from jaxformer.kernels.flops import is_counting
from jaxformer.parallel.mesh import shards
from jaxformer.parallel.precision import computing_in

FORGOTTEN = -128.0  # A log decay whose exponential is 0 in float32.
EXACT = jax.lax.Precision.HIGHEST


class _Tokens(NamedTuple):
    """The heads that share a query and a key are the members of a group."""

    q: Float[Array, "batch length groups features"]
    k: Float[Array, "batch length groups features"]
    v: Float[Array, "batch length groups members dim"]
    log_decay: Float[Array, "batch length groups members"]
    beta: Float[Array, "batch length groups members"] | None
    document: Int[Array, "batch length"]  # Counted from 0, which is that of the given state.


class _Weights(NamedTuple):
    """All of a chunk's work that does not depend on the state. Token j comes before token i."""

    since_start: Float[Array, "batch groups members i 1"]  # How much is left of the state that enters the chunk.
    until_end: Float[Array, "batch groups members j 1"]  # How much of what a token writes leaves the chunk.
    scores: Float[Array, "batch groups members i j"]  # q_i . k_j, decayed.
    corrections: Float[Array, "batch groups members i j"] | None  # From the entering state's errors to u.


def chunked_scan(
    q: Float[Array, "batch length groups features"],
    k: Float[Array, "batch length groups features"],
    v: Float[Array, "batch length heads dim"],
    log_decay: Float[Array, "batch length heads"],
    beta: Float[Array, "batch length heads"] | None = None,
    *,
    segment_ids: Int[Array, "batch length"] | None = None,
    state: Float[Array, "batch heads features dim"] | None = None,
    dtype: DTypeLike = jnp.float32,
) -> tuple[Float[Array, "batch length heads dim"], Float[Array, "batch heads features dim"]]:
    """Each token's output and the last state, in float32. With `beta` it is the delta rule, and without it Mamba-2.

    `log_decay` is at most 0. The delta rule is stable while beta |k|^2 lies in [0, 2]. Heads that are next to each
    other share a query and a key. A row's first document continues from `state`, and each later one starts from 0.
    Segment 0 is padding, which gives 0 and leaves the state as it is.

    `dtype` is the model's. Unless it is float32, an accelerator uses its fast matmuls, which round their operands.
    The decays, the state and all sums stay in float32.
    """
    (batch, length, heads, dim), (groups, features) = v.shape, k.shape[2:]
    if heads % groups:
        raise ValueError(f"chunked_scan cannot share {groups} heads of queries and keys among {heads} heads of values.")
    if heads % shards("heads") == 0:  # Each device needs whole groups, so some get the same query and key.
        copies = math.lcm(groups, shards("heads")) // groups
        q, k, groups = jnp.repeat(q, copies, axis=2), jnp.repeat(k, copies, axis=2), groups * copies
    segments = jnp.ones((batch, length), jnp.int32) if segment_ids is None else jnp.asarray(segment_ids)

    def grouped(x: Array) -> Array:
        x = x.astype(jnp.float32).reshape(batch, length, groups, -1, *x.shape[3:])
        return x if segment_ids is None else jnp.where(jnp.expand_dims(segments != 0, range(2, x.ndim)), x, 0)

    tokens = _Tokens(
        grouped(q)[:, :, :, 0],
        grouped(k)[:, :, :, 0],
        grouped(v),
        jnp.maximum(grouped(log_decay), FORGOTTEN),
        None if beta is None else grouped(beta),
        _documents(segments),
    )
    state = jnp.zeros((batch, heads, features, dim)) if state is None else state
    state = state.astype(jnp.float32).reshape(batch, groups, -1, features, dim)
    run = _by_token if length == 1 or is_counting() else computing_in(dtype, _by_chunk)
    out, state = run(tokens, state)
    return out.reshape(v.shape), state.reshape(batch, heads, features, dim)


def _documents(segments: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """How many times the segment has changed up to each token. Padding belongs to the document before it."""
    last_real = jax.lax.cummax(jnp.where(segments != 0, jnp.arange(segments.shape[1]), 0), axis=1)
    filled = jnp.take_along_axis(segments, last_real, axis=1)
    before = jnp.pad(filled[:, :-1], [(0, 0), (1, 0)])
    return jnp.cumsum((filled != before) & (before != 0), axis=1)


def _by_token(tokens: _Tokens, state: Array) -> tuple[Array, Array]:
    """For one document. It serves a decode step, and the count of FLOPs, which then does not depend on the chunks."""

    def step(state: Array, token: _Tokens) -> tuple[Array, Array]:
        state, written = state * jnp.exp(token.log_decay)[..., None, None], token.v
        if token.beta is not None:
            written = token.beta[..., None] * (token.v - jnp.einsum("bgf,bgmfd->bgmd", token.k, state))
        state += jnp.einsum("bgf,bgmd->bgmfd", token.k, written)
        return state, jnp.einsum("bgf,bgmfd->bgmd", token.q, state)

    state, out = jax.lax.scan(step, state, jax.tree.map(lambda x: x.swapaxes(0, 1), tokens))
    return out.swapaxes(0, 1), state


def _by_chunk(tokens: _Tokens, state: Array) -> tuple[Array, Array]:
    chunks = jax.tree.map(to_chunks, tokens)
    document = jax.lax.cummax(chunks.document, axis=2)  # What fills up the last chunk is padding too.
    entering = jnp.pad(document[:-1, :, -1:], [(1, 0), (0, 0), (0, 0)])
    # For all chunks at once, since an accelerator waits for each operation in a loop.
    weights = jax.vmap(_weights)(chunks._replace(document=document), entering)
    # The backward pass then keeps one state for each chunk, and nothing else of the loop.
    step = jax.checkpoint(_chunk_step, prevent_cse=False)
    state, out = jax.lax.scan(step, state, (chunks, weights))
    return from_chunks(out, tokens.v.shape[1]), state


def _chunk_step(state: Array, chunk: tuple[_Tokens, _Weights]) -> tuple[Array, Array]:
    (q, k, v, *_), (since_start, until_end, scores, corrections) = chunk
    written = jnp.einsum("bjgmd->bgmjd", v)
    if corrections is not None:
        written = corrections @ (written - since_start * jnp.einsum("bjgf,bgmfd->bgmjd", k, state))
    out = since_start * jnp.einsum("bigf,bgmfd->bgmid", q, state) + scores @ written
    state = since_start[..., -1:, :] * state + jnp.einsum("bjgf,bgmjd->bgmfd", k, until_end * written)
    return state, jnp.einsum("bgmid->bigmd", out)


def _weights(chunk: _Tokens, entering: Int[Array, "batch 1"]) -> _Weights:
    """`entering` is the document of the state that enters the chunk."""
    q, k, _, log_decay, beta, document = chunk
    visible = (document[:, :, None] == document[:, None]) & jnp.tri(document.shape[1], dtype=bool)
    since_start, between = _decays(log_decay, visible.astype(jnp.float32))
    since_start *= (document == entering)[:, None, None]
    corrections = None
    if beta is not None:
        # u_i = beta_i (error_i - the sum over j < i of overlap_ij u_j), which is a triangular system.
        beta = jnp.einsum("bjgm->bgmj", beta)
        overlaps = between * jnp.einsum("bigf,bjgf->bgij", k, k, precision=EXACT)[:, :, None]
        corrections = _unit_lower_inverse(beta[..., None] * overlaps) * beta[..., None, :]
    scores = between * jnp.einsum("bigf,bjgf->bgij", q, k)[:, :, None]
    return _Weights(since_start[..., None], between[..., -1, :, None], scores, corrections)


def _decays(
    log_decay: Float[Array, "batch j groups members"], visible: Float[Array, "batch i j"]
) -> tuple[Float[Array, "batch groups members i"], Float[Array, "batch groups members i j"]]:
    """The decay up to token i: from the start of the chunk or document, and from token j."""
    # One strong decay would round away the weak ones after it. Whole numbers add exactly, and the rest stays small.
    whole = jnp.round(log_decay)
    large, small = (jnp.einsum("bij,bjgm->bgmi", visible, x, precision=EXACT) for x in (whole, log_decay - whole))
    between = (large[..., None] - large[..., None, :]) + (small[..., None] - small[..., None, :])
    visible = visible[:, None, None]  # It masks the exponent too, which is positive for a later token.
    return jnp.exp(large + small), jnp.exp(between * visible) * visible


@jax.custom_jvp
def _unit_lower_inverse(matrix: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """The inverse of I plus the part under the diagonal. By substitution: a power series blows up if keys repeat."""
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    return jax.lax.linalg.triangular_solve(matrix, identity, left_side=True, lower=True, unit_diagonal=True)


@_unit_lower_inverse.defjvp
def _inverse_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Two matmuls, where JAX's rule would solve again."""
    inverse = _unit_lower_inverse(*primals)
    return inverse, -inverse @ jnp.tril(tangents[0], -1) @ inverse
