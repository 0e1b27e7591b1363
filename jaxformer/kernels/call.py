"""What an attention backend is asked to compute. The mask is a description, so a backend can skip whole blocks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

# The logit of a hidden key, and the log-sum-exp of a query that sees none. Finite, so that nothing becomes NaN.
MASKED = -1e30


@struct.dataclass
class Mask:
    """Which keys each query sees: those of its own segment, within the window, and if causal no later ones."""

    causal: bool = struct.field(pytree_node=False, default=False)
    window: int | None = struct.field(pytree_node=False, default=None)  # Counts the query itself.
    query_segments: Int[Array, "batch queries"] | None = None  # Segment 0 is padding.
    key_segments: Int[Array, "batch keys"] | None = None
    prefix: Bool[Array, "batch keys"] | None = None  # Keys that earlier queries see too, though the mask is causal.
    global_queries: Bool[Array, "batch queries"] | None = None  # The window does not apply to these queries,
    global_keys: Bool[Array, "batch keys"] | None = None  # nor to these keys.
    shared: int = struct.field(pytree_node=False, default=0)  # The first keys, which no segment and no window hides.

    def distances(self) -> tuple[float, float]:
        """The least and the most that a query's place can exceed a visible key's by."""
        reach = float("inf") if self.window is None or self.global_keys is not None else self.window - 1
        return 0 if self.causal and self.prefix is None else -reach, reach

    def key_span(self, queries: range, num_keys: int, shift: int) -> range:
        """The keys that any of these queries may see, and at least one."""
        least, most = self.distances()
        start = 0 if self.shared else int(min(max(queries.start + shift - most, 0), num_keys - 1))
        return range(start, int(max(min(queries.stop + shift - least, num_keys), start + 1)))

    def block(self, queries: range, keys: range, shift: int) -> Bool[Array, "#batch queries keys"]:
        rows, columns = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
        distance = distances(queries, keys, shift)[None]
        visible, shared = jnp.ones(distance.shape, bool), np.array(keys) < self.shared
        if self.causal:
            visible = distance >= 0 if self.prefix is None else (distance >= 0) | self.prefix[:, None, columns]
        if self.window is not None:
            near = abs(distance) < self.window
            if self.global_queries is not None and self.global_keys is not None:
                near |= self.global_queries[:, rows, None] | self.global_keys[:, None, columns]
            visible &= near | shared if self.shared else near
        if self.query_segments is not None and self.key_segments is not None:
            of_query = self.query_segments[:, rows, None]
            same = of_query == self.key_segments[:, None, columns]
            visible &= (same | shared if self.shared else same) & (of_query != 0)
        return visible

    def behind(self, count: int) -> "Mask":
        """For the same keys behind so many shared ones."""
        keyed = {name: getattr(self, name) for name in ("key_segments", "prefix", "global_keys")}
        longer = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (count, 0)), constant_values=1), keyed)
        return dataclasses.replace(self, shared=self.shared + count, **longer)


def distances(queries: range, keys: range, shift: int) -> Int[Array, "queries keys"]:
    return jnp.arange(queries.start, queries.stop)[:, None] + shift - jnp.arange(keys.start, keys.stop)


@struct.dataclass
class AttentionCall:
    """softmax(softcap(scale q k^T) + bias - slopes |distance|) v, over the keys that the mask lets through."""

    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads dim"]
    mask: Mask
    bias: Float[Array, "#batch #heads queries keys"] | None = None
    dropout_keys: jax.Array | None = None  # One for each row.
    dropout_rate: float = struct.field(pytree_node=False, default=0.0)
    softcap: float | None = struct.field(pytree_node=False, default=None)
    scale: float = struct.field(pytree_node=False, default=1.0)
    slopes: Float[Array, "heads"] | None = None  # ALiBi's. They get no gradient, and spare the shared keys.
    first_query: int | None = struct.field(pytree_node=False, default=None)  # See `shift`.
    blocks: tuple[int, int] | None = struct.field(pytree_node=False, default=None)  # Tuned sizes: queries, keys.

    @property
    def shift(self) -> int:
        """Key j has place j, and query i has place i + shift. By default the queries are the last places."""
        return self.k.shape[1] - self.q.shape[1] if self.first_query is None else self.first_query

    @property
    def drops(self) -> bool:
        return self.dropout_keys is not None and self.dropout_rate > 0
