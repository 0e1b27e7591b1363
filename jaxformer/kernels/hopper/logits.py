"""From a block of q k^T in registers to its logits, with the queries along either axis."""

import math
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.kernels.call import AttentionCall
from jaxformer.kernels.hopper.pipeline import ROWS, Operands, Refs, WorkerTile
from jaxformer.kernels.hopper.registers import indices, load_along

LOG2_E = math.log2(math.e)  # The hardware's exponential has base 2.


class ScaledLogits(NamedTuple):
    """The logits in base 2 are values x factor. Applying the factor later fuses it with a subtraction."""

    values: Array
    factor: float
    cap_slope: Array | None  # The derivative of the soft cap.


def mask_operands(call: AttentionCall) -> tuple[Operands, Operands]:
    """The vectors that `logits` needs of the queries and of the keys."""
    mask, of_queries, of_keys = call.mask, {}, {}
    if mask.query_segments is not None and mask.key_segments is not None:
        segments = mask.query_segments.astype(jnp.int32)
        # Padding gets another id among queries than among keys, so that one comparison hides it too.
        of_queries["query_segments"] = jnp.where(segments == 0, jnp.iinfo(jnp.int32).min, segments)[:, None]
        of_keys["key_segments"] = mask.key_segments.astype(jnp.int32)[:, None]
    if mask.causal and mask.prefix is not None:
        of_keys["prefix"] = mask.prefix.astype(jnp.int32)[:, None]
    return of_queries, of_keys


def logits(
    call: AttentionCall, tile: WorkerTile, step: Array, scores: Array, *, masked: bool, query_axis: int
) -> ScaledLogits:
    """Hidden keys get minus infinity. Only the call's shapes and settings are used: its arrays come from the tile."""
    places = _Places.of(call, tile, step, query_axis)
    factor, cap_slope = call.scale * LOG2_E, None
    if call.softcap is not None:
        scores = jnp.tanh(scores * (call.scale / call.softcap))
        factor, cap_slope = call.softcap * LOG2_E, 1 - scores * scores
    if factor <= 0 or tile.slopes is not None:  # Only a positive factor commutes with the maximum and the mask.
        scores, factor = scores * factor, 1.0
    if tile.slopes is not None:
        distance = abs(places.lead.astype(jnp.float32) - places.column.astype(jnp.float32))
        scores -= distance * (tile.slopes[tile.head(step)] * LOG2_E)
    if masked:
        vectors = tile.resident | {name: ref for stream in tile.streams for name, ref in stream.at(step).items()}
        if conditions := _conditions(call, vectors, places):
            scores = jnp.where(reduce(jnp.logical_and, conditions), scores, -jnp.inf)
    return ScaledLogits(scores, factor, cap_slope)


class _Places(NamedTuple):
    """A row's place minus a column's is `lead - column`.

    A thread holds two rows, and columns that differ from its neighbours' only in bits 1 and 2. With those bits counted
    in `lead`, that takes two registers and `column` is a constant of each instruction. Plain indices spill registers.
    """

    lead: Array
    column: Array
    column_start: Array
    query_axis: int

    @classmethod
    def of(cls, call: AttentionCall, tile: WorkerTile, step: Array, query_axis: int) -> "_Places":
        row, column = (indices((ROWS, tile.block), axis) for axis in (0, 1))
        start, shift = (column & 6) + tile.block_start(step), -call.shift if query_axis else call.shift
        return cls(row + (tile.start + shift) - start, column & ~6, start, query_axis)

    def at_least(self, distance: int) -> Array:
        """Whether the query's place exceeds the key's by this much."""
        return self.column >= self.lead + distance if self.query_axis else self.column <= self.lead - distance


def _conditions(call: AttentionCall, vectors: Refs, places: _Places) -> list[Array]:
    mask, shape, key_axis, conditions = call.mask, places.column.shape, 1 - places.query_axis, []
    if mask.causal and mask.prefix is not None:
        conditions.append(places.at_least(0) | (load_along(vectors["prefix"], shape, key_axis) != 0))
    elif mask.causal:
        conditions.append(places.at_least(0))
    if mask.window is not None:
        conditions.append(~places.at_least(mask.window))
        if mask.distances()[0] < 0:
            conditions.append(places.at_least(1 - mask.window))
    if "key_segments" in vectors:  # These also hide the keys past the end, whose segment is 0.
        of_query = load_along(vectors["query_segments"], shape, places.query_axis)
        conditions.append(of_query == load_along(vectors["key_segments"], shape, key_axis))
    elif key_axis and call.k.shape[1] % shape[1]:  # Rows past the end need no mask, since their results are dropped.
        conditions.append(places.column < call.k.shape[1] - places.column_start)
    return conditions
