"""The forward pass: a tile of queries, with a running softmax over the keys that stream past."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxformer.kernels.block_table import block_table
from jaxformer.kernels.call import MASKED, AttentionCall
from jaxformer.kernels.flash import AttnOutput, PerQuery
from jaxformer.kernels.hopper.logits import LOG2_E, logits, mask_operands
from jaxformer.kernels.hopper.pipeline import ROWS, TILE, Operands, WorkerTile, sweep
from jaxformer.kernels.hopper.registers import accumulate, along, finished, per_row, zeros
from jaxformer.kernels.hopper.visits import plan_visits


@partial(jax.jit, static_argnames=("blocks", "interpret"))  # So that all layers share one trace and one lowering.
def forward(call: AttentionCall, *, blocks: tuple[int, int], interpret: bool) -> tuple[AttnOutput, PerQuery]:
    (batch, queries, heads, _), (of_queries, of_keys) = call.q.shape, mask_operands(call)
    out, log_sum = sweep(
        partial(_attend, call),
        name="flash_forward",
        # The zeros only reserve room for the result.
        resident={"q": call.q, "log_sum": jnp.zeros((batch, heads, queries), jnp.float32)} | of_queries,
        streams=[{"k": call.k} | of_keys, {"v": call.v}],
        slopes=call.slopes,
        visits=plan_visits(*block_table(call, TILE, blocks[1])),
        block=blocks[1],
        last_first=True,
        results=("q", "log_sum"),
        interpret=interpret,
        lag=1,
    )
    return out, log_sum


def _attend(call: AttentionCall, tile: WorkerTile) -> Operands:
    """Exponentials take about as long as the products, so the two overlap, as in FlashAttention-3.

    A step starts its own q k^T and the previous step's weights x v, and takes the softmax while the latter runs.
    """
    q, (keys, values) = tile.resident["q"], tile.streams

    def start_scores(step: Array, scores: Any) -> None:
        tile.take_turn()
        plgpu.wgmma(scores, tile.resident_at(step)["q"], keys.at(step)["k"].transpose((1, 0)))

    def start_values(step: Array, out: Any, weights: Array) -> None:
        values.wait(step)
        plgpu.wgmma(out, weights, values.at(step)["v"])

    def await_keys(step: Array) -> None:
        pl.when(step < tile.steps)(lambda: keys.wait(step))

    def softmax(masked: bool, step: Array, scores: Array, peak: Array, total: Array) -> tuple[Array, ...]:
        scores, factor, _ = logits(call, tile, step, scores, masked=masked, query_axis=0)
        keys.release(step, loaded=masked and len(keys.buffers) > 1)
        new_peak = jnp.maximum(peak, scores.max(1) * factor)
        weights, decay = jnp.exp2(scores * factor - along(new_peak, scores.shape, 0)), jnp.exp2(peak - new_peak)
        return weights, decay, new_peak, total * decay + weights.sum(1)

    def first_step(scores: Any) -> tuple[Array, ...]:
        step = jnp.int32(0)
        keys.wait(step)
        start_scores(step, scores)
        tile.pass_turn()
        # The peak starts finite, so a query that sees no key never subtracts one infinity from another.
        weights, _, peak, total = softmax(True, step, finished(scores), per_row(ROWS, MASKED), per_row(ROWS, 0))
        await_keys(step + 1)
        return zeros(*q.shape), weights.astype(q.dtype), peak, total

    def next_step(masked: bool, step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        out, previous, peak, total = carry

        def products(scores: Any, out: Any, *results: Any) -> None:
            start_scores(step, scores)
            start_values(step - 1, out, previous)
            tile.pass_turn()
            updated = lax.optimization_barrier(softmax(masked, step, finished(scores, 1), peak, total))
            # Without this branch between them, ptxas waits for the second product before the exponentials.
            await_keys(step + 1)
            for result, value in zip(results, updated, strict=True):
                result[...] = value

        zero_block = zeros(ROWS, tile.block)
        _, out, weights, decay, peak, total = accumulate(
            products, zero_block, out, carried=(zero_block, peak, peak, total)
        )
        values.release(step - 1, loaded=False)
        return out * along(decay, out.shape, 0), weights.astype(q.dtype), peak, total

    carry = pl.run_scoped(first_step, plgpu.ACC((ROWS, tile.block), jnp.float32))
    out, weights, peak, total = tile.loop(next_step, carry, first=1)
    (out,) = accumulate(lambda out: start_values(tile.steps - 1, out, weights), out)
    blind = total == 0
    total = jnp.where(blind, 1.0, total)
    log_sum = jnp.where(blind, MASKED, peak * (1 / LOG2_E) + jnp.log(total))
    return {"q": out * along(1 / total, out.shape, 0), "log_sum": log_sum}
