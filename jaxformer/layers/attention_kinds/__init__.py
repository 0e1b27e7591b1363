"""The kinds of attention that `model.attention` chooses from."""

from jaxformer.layers.attention import AttentionKind
from jaxformer.layers.attention_kinds import latent, linear, recurrent  # noqa: F401 (they register themselves)

__all__ = ["AttentionKind"]
