"""What the three kernels share: a tile of rows stays in shared memory while blocks of the other side stream past.

Each thread block has three warpgroups. Two compute, on 64 rows each. The third only starts copies, which run ahead
through a ring of slots, and gives its registers to the others. One tile owns each output, so no sum needs an atomic.

An operand is a matrix, [batch, length, heads, dim], or a vector, [batch, heads or 1, length].
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxformer.kernels.hopper.visits import Visits

ROWS = 64  # The height of one wgmma.
WORKERS = 2
TILE = WORKERS * ROWS
SHARED_BYTES, ALIGNMENT = 226 * 2**10, 2**10  # A block may have 227 KiB. The last is for barriers.
CACHE_BYTES = 32 * 2**20  # Of an H100's 50 MB of L2.
MOST_SLOTS = 4
# A thread's. The block starts with 168 for each of its three warpgroups, and the sum may not grow.
WORKER_REGISTERS, COPIER_REGISTERS = 240, 24

Refs = dict[str, Any]
Operands = dict[str, Array]


class OperandRing(NamedTuple):
    """Operands that arrive together, step after step, in a ring of slots."""

    buffers: Refs
    filled: Any
    emptied: Any

    def wait(self, step: Array) -> None:
        plgpu.barrier_wait(self.filled.at[self._slot(step)])

    def at(self, step: Array) -> Refs:
        slot = self._slot(step)
        return {name: buffer.at[slot] for name, buffer in self.buffers.items()}

    def release(self, step: Array, *, loaded: bool) -> None:
        """Every product that reads the slot must have ended. `loaded` says if any of it was read into registers."""
        if loaded:
            plgpu.commit_smem()  # A barrier alone does not order loads before the copy engine's next write.
        plgpu.barrier_arrive(self.emptied.at[self._slot(step)])

    def fill(self, step: Array, sources: Refs) -> None:
        slot = self._slot(step)
        # With a plain bound the compiler unrolls the first round of slots, which the copier has no registers for.
        is_in_use = step >= self.filled.shape[0] + _opaque_zero(step)
        pl.when(is_in_use)(lambda: plgpu.barrier_wait(self.emptied.at[slot]))
        for name, buffer in self.buffers.items():
            plgpu.copy_gmem_to_smem(sources[name], buffer.at[slot], self.filled.at[slot])

    def _slot(self, step: Array) -> Array:
        return lax.rem(step, jnp.int32(self.filled.shape[0]))


@dataclasses.dataclass
class WorkerTile:
    """One warpgroup's view of its work. A step is one block of one of the `group` heads that stream past."""

    worker: Array
    start: Array  # Of its rows.
    own_head: Array
    buffers: Refs  # Of the rows that stay, with a part for each worker.
    streams: list[OperandRing]
    turns: Any  # A barrier for each worker.
    slopes: Any
    visits: Visits
    block: int
    group: int

    @property
    def resident(self) -> Refs:
        return {name: buffer.at[self.worker] for name, buffer in self.buffers.items()}

    def resident_at(self, step: Array) -> Refs:
        """`resident`, for a product in a loop, at an address that seems to change with the step.

        A product takes a 64-bit descriptor for each 16 columns. The compiler would work them all out before the loop,
        and hold them in up to 32 registers.
        """
        return {name: buffer.at[self.worker + _opaque_zero(step)] for name, buffer in self.buffers.items()}

    @property
    def steps(self) -> Array:
        return self.visits.blocks * self.group

    def block_start(self, step: Array) -> Array:
        return self.visits.block(lax.div(step, jnp.int32(self.group))) * self.block

    def head(self, step: Array) -> Array:
        return self.own_head * self.group + lax.rem(step, jnp.int32(self.group))

    def take_turn(self) -> None:
        """The workers start their products alternately, so that one's run while the other takes exponentials."""
        plgpu.barrier_wait(self.turns.at[self.worker])

    def pass_turn(self) -> None:
        plgpu.barrier_arrive(self.turns.at[1 - self.worker])

    def loop(self, body: Callable[[bool, Array, Any], Any], carry: Any, first: int = 0) -> Any:
        """carry = body(masked, step, carry) for each step. Two loops, so that most steps hold no code for masks."""
        edges = (self.visits.blocks - self.visits.whole) * self.group
        carry = lax.fori_loop(jnp.int32(first), edges, lambda step, carry: body(True, step, carry), carry)
        return lax.fori_loop(edges, self.steps, lambda step, carry: body(False, step, carry), carry)


def sweep(
    compute: Callable[[WorkerTile], Operands],
    *,
    name: str,
    resident: Operands,
    streams: list[Operands],
    slopes: Array | None,
    visits: Array,
    block: int,
    last_first: bool,
    results: tuple[str, ...],
    interpret: bool,
    lag: int = 0,
) -> list[Array]:
    """Runs `compute` on every tile of `resident`. Each result has the shape of the resident operand that it names.

    The last stream is used `lag` steps after the others.
    """
    batch, length, heads, _ = resident[results[0]].shape
    streamed = {key: x for stream in streams for key, x in stream.items()}
    streamed_heads = max(x.shape[2] for x in streamed.values() if x.ndim == 4)
    group, tiles = max(streamed_heads // heads, 1), pl.cdiv(length, TILE)
    # Tiles start longest first, across as many heads as share the L2 cache, so that no long one is left to the end.
    head_bytes = sum(x.size * x.dtype.itemsize for x in streamed.values()) / (batch * heads)
    together = max(
        n for n in range(1, batch * heads + 1) if batch * heads % n == 0 and (n == 1 or n * head_bytes <= CACHE_BYTES)
    )

    def kernel(inputs: Refs, *refs: Any) -> None:
        *outputs, buffers, arrived, rings, turns = refs
        place = lax.axis_index("section") * together + lax.axis_index("head")
        row, head = lax.div(place, jnp.int32(heads)), lax.rem(place, jnp.int32(heads))
        index = tiles - 1 - lax.axis_index("tile") if last_first else lax.axis_index("tile")
        worker = lax.axis_index("warpgroup")
        start = index * TILE + worker * ROWS

        def tile() -> WorkerTile:
            plan = Visits(*(inputs["visits"][row, index, field] for field in range(len(Visits._fields))))
            return WorkerTile(worker, start, head, buffers, rings, turns, inputs.get("slopes"), plan, block, group)

        @pl.when(worker < WORKERS)
        def work() -> None:
            plgpu.set_max_registers(WORKER_REGISTERS, action="increase")
            mine = {key: buffer.at[worker] for key, buffer in buffers.items()}
            for key, buffer in mine.items():
                source = _window(inputs["resident"][key], row, head, heads, pl.ds(start, ROWS))
                plgpu.copy_gmem_to_smem(source, buffer, arrived.at[worker])
            view = tile()
            pl.when(worker == 1)(view.pass_turn)
            plgpu.barrier_wait(arrived.at[worker])
            for key, value in compute(view).items():
                mine[key][...] = value.astype(mine[key].dtype)
            plgpu.commit_smem()
            for key, output in zip(results, outputs, strict=True):
                plgpu.copy_smem_to_gmem(mine[key], _window(output, row, head, heads, pl.ds(start, ROWS)))
            plgpu.wait_smem_to_gmem(0)

        @pl.when(worker == WORKERS)
        def copy() -> None:
            plgpu.set_max_registers(COPIER_REGISTERS, action="decrease")
            view = tile()

            def fill(ring: OperandRing, step: Array) -> None:
                where = row, view.head(step), heads * group, pl.ds(view.block_start(step), block)
                ring.fill(step, {key: _window(inputs["streamed"][key], *where) for key in ring.buffers})

            @pl.loop(0, view.steps + lag)
            def _(step: Array) -> None:
                for ring in rings[:-1]:
                    pl.when(step < view.steps)(partial(fill, ring, step))
                pl.when(step >= lag)(partial(fill, rings[-1], step - lag))

    padded = {key: _pad(x, TILE) for key, x in resident.items()}
    inputs = {
        "resident": padded,
        "streamed": {key: _pad(x, block) for key, x in streamed.items()},
        "visits": jnp.broadcast_to(visits, (batch, *visits.shape[1:])),
    } | ({} if slopes is None else {"slopes": slopes})
    outputs = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(padded[key].shape, padded[key].dtype) for key in results],
        scratch_types=_scratch(resident, streams, block),
        grid=(batch * heads // together, tiles, together),  # The last axis varies fastest.
        grid_names=("section", "tile", "head"),
        num_threads=WORKERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,  # No sum crosses warps.
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # The default differs between versions of JAX.
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(inputs)
    return [lax.slice_in_dim(x, 0, length, axis=_length_axis(x)) for x in outputs]


def _scratch(resident: Operands, streams: list[Operands], block: int) -> list[Any]:
    def size(operands: Operands, rows: int) -> int:
        sizes = (rows * math.prod(x.shape[3:]) * x.dtype.itemsize for x in operands.values())
        return sum(pl.cdiv(size, ALIGNMENT) * ALIGNMENT for size in sizes)

    def buffers(operands: Operands, count: int, rows: int) -> Refs:
        for_wgmma = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
        return {
            key: plgpu.SMEM((count, rows, *x.shape[3:]), x.dtype, transforms=for_wgmma if x.ndim == 4 else ())
            for key, x in operands.items()
        }

    def barriers(count: int, arrivals: int) -> Any:
        return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)

    def fits(slots: list[int]) -> bool:
        return (
            size(resident, TILE) + sum(size(x, n * block) for x, n in zip(streams, slots, strict=True)) <= SHARED_BYTES
        )

    # The streams take slots in turn, from the last, which is held the longest.
    shares = (
        [(total + i) // len(streams) for i in range(len(streams))] for total in range(MOST_SLOTS * len(streams) + 1)
    )
    slots = max(filter(fits, shares))
    rings = [
        OperandRing(buffers(x, n, block), barriers(n, len(x)), barriers(n, WORKERS))
        for x, n in zip(streams, slots, strict=True)
    ]
    return [buffers(resident, WORKERS, ROWS), barriers(WORKERS, len(resident)), rings, barriers(WORKERS, 1)]


def _opaque_zero(step: Array) -> Array:
    """Zero, since no tile takes 2**30 steps, though the compiler cannot know that."""
    return lax.shift_right_logical(step, jnp.int32(30))


def _window(ref: Any, row: Array, head: Array, heads: int, span: Any) -> Any:
    """An operand's part for one of `heads` heads. If it has fewer, neighbours share one."""
    if len(ref.shape) == 4:
        return ref.at[row, span, lax.div(head, jnp.int32(heads // ref.shape[2]))]
    return ref.at[row, lax.div(head, jnp.int32(heads // ref.shape[1])), span]


def _length_axis(x: Array) -> int:
    return 1 if x.ndim == 4 else 2


def _pad(x: Array, multiple: int) -> Array:
    return jnp.pad(x, [(0, -size % multiple * (axis == _length_axis(x))) for axis, size in enumerate(x.shape)])
