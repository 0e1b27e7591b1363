"""What every layer needs to know of a batch, beside the hidden states."""

from flax import struct
from jaxtyping import Array, Bool, Float, Int


@struct.dataclass
class Memory:
    """Another sequence to attend to, such as an encoder's output."""

    states: Float[Array, "batch keys width"]
    segment_ids: Int[Array, "batch keys"]


@struct.dataclass
class Context:
    positions: Int[Array, "#batch length"]
    segment_ids: Int[Array, "batch length"] | None = None
    memory: Memory | None = None
    prefix: Bool[Array, "batch length"] | None = None  # Tokens that earlier ones see too, though the mask is causal.
    output_positions: Int[Array, "batch places"] | None = None  # The only places whose last states will be read.
    causal: bool = struct.field(pytree_node=False, default=True)
    watch_logits: bool = struct.field(pytree_node=False, default=False)
    watch_load: bool = struct.field(pytree_node=False, default=False)
    # False for padding. A causal row with one document needs no segments, since no real token sees its padding.
    padding_mask: Bool[Array, "batch length"] | None = None
    shared: int = struct.field(pytree_node=False, default=0)  # The first tokens, which all of a row's documents see.
    max_length: int = struct.field(pytree_node=False, default=0)  # Of the model's rows. The stack fills it in.
    max_cache_len: int = struct.field(
        pytree_node=False, default=0
    )  # Positions that layers keep for generation. 0: none.
    stepping: bool = struct.field(pytree_node=False, default=False)  # Each row is one token, after those that are kept.
