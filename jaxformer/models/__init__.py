"""Model families: ways to assemble the one block."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.models.family import Family, Lengths, Network
    from jaxformer.models.heads import ModelOutput

__all__ = ["Family", "Lengths", "ModelOutput", "Network"]
__getattr__ = exports(__name__, {"family": "Family Lengths Network", "heads": "ModelOutput"})
