"""The backward pass, as two kernels that each rebuild the weights: one for the queries, one for keys and values.

One kernel would take five products for a block, not seven, but would add to the queries' gradient in no fixed order.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxformer.kernels.block_table import block_table
from jaxformer.kernels.call import MASKED, AttentionCall
from jaxformer.kernels.flash import AttnOutput, PerQuery
from jaxformer.kernels.hopper.logits import LOG2_E, logits, mask_operands
from jaxformer.kernels.hopper.pipeline import ROWS, TILE, Operands, WorkerTile, sweep
from jaxformer.kernels.hopper.registers import accumulate, finished, load_along, zeros
from jaxformer.kernels.hopper.visits import plan_visits


@partial(jax.jit, static_argnames=("blocks", "interpret"))
def backward(
    call: AttentionCall,
    d_out: AttnOutput,
    log_sum: PerQuery,
    delta: PerQuery,
    *,
    blocks: tuple[int, int],
    interpret: bool,
) -> tuple[Array, Array, Array]:
    of_queries, of_keys = mask_operands(call)
    # Queries past the end get weights of zero.
    log_sum = jnp.pad(log_sum, [(0, 0), (0, 0), (0, -log_sum.shape[2] % TILE)], constant_values=-MASKED)
    of_queries |= {"q": call.q, "d_out": d_out.astype(call.q.dtype), "log_sum": log_sum * LOG2_E, "delta": delta}
    run = partial(sweep, slopes=call.slopes, interpret=interpret)
    (dq,) = run(
        partial(_query_gradient, call),
        name="flash_dq",
        resident=of_queries,
        streams=[{"v": call.v}, {"k": call.k} | of_keys],
        visits=plan_visits(*block_table(call, TILE, blocks[1])),
        block=blocks[1],
        last_first=True,
        results=("q",),
    )
    dk, dv = run(
        partial(_key_gradients, call),
        name="flash_dkv",
        resident={"k": call.k, "v": call.v} | of_keys,
        streams=[of_queries],
        visits=plan_visits(*(table.swapaxes(1, 2) for table in block_table(call, blocks[0], TILE))),
        block=blocks[0],
        last_first=False,
        results=("k", "v"),
    )
    return dq, dk, dv


def _query_gradient(call: AttentionCall, tile: WorkerTile) -> Operands:
    q, (values, keys) = tile.resident["q"], tile.streams
    shape = ROWS, tile.block
    log_sum, delta = (load_along(tile.resident[name], shape, 0) for name in ("log_sum", "delta"))

    def add_block(masked: bool, step: Array, dq: Array) -> Array:
        def products(scores: Any, d_weights: Any, dq: Any) -> None:
            resident, k, v = tile.resident_at(step), keys.at(step)["k"], values.at(step)["v"]
            keys.wait(step)
            values.wait(step)
            tile.take_turn()
            plgpu.wgmma(scores, resident["q"], k.transpose((1, 0)))
            plgpu.wgmma(d_weights, resident["d_out"], v.transpose((1, 0)))
            tile.pass_turn()
            scores, factor, cap_slope = logits(call, tile, step, finished(scores, 1), masked=masked, query_axis=0)
            weights = _times(jnp.exp2(scores * factor - log_sum), cap_slope)
            d_scores = weights * (finished(d_weights) - delta)
            values.release(step, loaded=False)
            plgpu.wgmma(dq, d_scores.astype(q.dtype), k)

        *_, dq = accumulate(products, zeros(*shape), zeros(*shape), dq)
        keys.release(step, loaded=masked and len(keys.buffers) > 1)
        return dq

    return {"q": tile.loop(add_block, zeros(*q.shape)) * call.scale}


def _key_gradients(call: AttentionCall, tile: WorkerTile) -> Operands:
    """Blocks are transposed, keys by queries, so the weights are already in the registers that a product reads."""
    k, v, (stream,) = tile.resident["k"], tile.resident["v"], tile.streams
    shape = ROWS, tile.block

    def add_block(masked: bool, step: Array, sums: list[Array]) -> list[Array]:
        def products(scores: Any, d_weights: Any, dk: Any, dv: Any) -> None:
            resident, block = tile.resident_at(step), stream.at(step)
            stream.wait(step)
            tile.take_turn()
            plgpu.wgmma(scores, resident["k"], block["q"].transpose((1, 0)))
            plgpu.wgmma(d_weights, resident["v"], block["d_out"].transpose((1, 0)))
            tile.pass_turn()
            scores, factor, cap_slope = logits(call, tile, step, finished(scores, 1), masked=masked, query_axis=1)
            weights = jnp.exp2(scores * factor - load_along(block["log_sum"], shape, 1))
            plgpu.wgmma(dv, weights.astype(k.dtype), block["d_out"])
            d_scores = _times(weights, cap_slope) * (finished(d_weights, 1) - load_along(block["delta"], shape, 1))
            plgpu.wgmma(dk, d_scores.astype(k.dtype), block["q"])

        _, _, *sums = accumulate(products, zeros(*shape), zeros(*shape), *sums)
        stream.release(step, loaded=True)
        return sums

    dk, dv = tile.loop(add_block, [zeros(*k.shape), zeros(*v.shape)])
    return {"k": dk * call.scale, "v": dv}


def _times(x: Array, factor: Array | None) -> Array:
    return x if factor is None else x * factor
