"""What every layer knows of the batch and of its own place, beside the hidden states."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxformer.kernels.call import Bias
from jaxformer.layers.cache import DecodeCache
from jaxformer.layers.dropout import Dropout

States = Float[Array, "batch length width"]


class NeedsUnrolling(Exception):
    """A layer used its index or the carry inside a scan, where one trace serves several layers."""


def _static(default: Any) -> Any:
    return struct.field(pytree_node=False, default=default)


@struct.dataclass
class Memory:
    """Another sequence to attend to, such as an encoder's output."""

    states: Float[Array, "batch keys width"]
    segment_ids: Int[Array, "batch keys"]


@struct.dataclass
class Context:
    positions: Int[Array, "#batch length"]  # They restart with each packed document.
    segment_ids: Int[Array, "batch length"] | None = None  # Each token's document, or 0 for padding. None: one a row.
    memory: Memory | None = None
    prefix: Bool[Array, "batch length"] | None = None  # Tokens that earlier ones see too, though the mask is causal.
    # True for a token and False for padding, which comes last. None: there is no padding.
    padding_mask: Bool[Array, "batch length"] | None = None
    output_positions: Int[Array, "batch places"] | None = None  # The only places whose last states will be read.
    features: dict[str, Any] = struct.field(default_factory=dict)  # The whole batch, as the objective made it.
    dropout: Dropout = struct.field(default_factory=Dropout)
    causal: bool = _static(True)
    shared: int = _static(0)  # The first tokens, which all of a row's documents see.
    watch_logits: bool = _static(False)
    watch_load: bool = _static(False)

    cache: DecodeCache | None = _static(None)  # None, except in generation.
    max_cache_len: int = _static(0)

    # The stack fills these in for each layer.
    max_length: int = _static(0)  # Of the model's rows.
    bias: Bias | None = None  # The position scheme's. In a decode step it is one row: by distance.
    carry: dict[str, Any] = struct.field(default_factory=dict)  # What a layer puts here, the later ones find.
    place: int | None = _static(0)  # The layer's index, or None in a scan.

    @classmethod
    def of(cls, batch: Mapping[str, Any], cache: DecodeCache | None, **fields: Any) -> "Context":
        """A feature with the name of a field fills it. All of them are in `features`."""
        features = {name: x for name, x in batch.items() if x is not None}
        fields |= {name: features.get(name) for name in ("segment_ids", "padding_mask", "prefix", "output_positions")}
        if "padding_mask" not in features and "segment_ids" in features:
            fields["padding_mask"] = features["segment_ids"] != 0
        in_order = jnp.arange(features["inputs"].shape[1] if "inputs" in features else 0)[None]
        fields |= {"features": features, "cache": cache, "max_cache_len": cache.max_length if cache else 0}
        return cls(features.get("positions", in_order), **fields)

    @property
    def layer_index(self) -> int:
        """0 for the first layer that runs. A layer whose weights are used twice has another index each time."""
        if self.place is None:
            raise NeedsUnrolling
        return self.place

    @property
    def decoding(self) -> bool:
        """Whether each row follows the tokens in the cache. It is one token, but for speculative decoding."""
        return self.cache is not None and self.cache.decoding

    def last_positions(self) -> Int[Array, "batch"]:
        """Where each row's last token is. Generation always has a padding mask."""
        return jnp.sum(self.padding_mask, axis=1) - 1  # type: ignore[arg-type]

    def bidirectional(self) -> "Context":
        """For a stack whose tokens see later ones too, and so would see the padding unless it is a segment."""
        if self.segment_ids is None and self.padding_mask is not None:
            return dataclasses.replace(self, causal=False, segment_ids=self.padding_mask.astype(jnp.int32))
        return dataclasses.replace(self, causal=False)

    def of_another_sequence(self, length: int, **fields: Any) -> "Context":
        """For an encoder's input or an image's patches, which have positions of their own and no cache."""
        kept = {name: getattr(self, name) for name in ("features", "dropout", "watch_logits", "watch_load")}
        return Context(jnp.arange(length)[None], **kept | fields)
