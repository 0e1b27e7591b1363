"""Model families: ways to assemble the one block."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.models.family import Family, Lengths, OutputHead
    from jaxformer.models.heads import ModelOutput
    from jaxformer.models.network import Network

__all__ = ["Family", "Lengths", "ModelOutput", "Network", "OutputHead"]
__getattr__ = exports(__name__, {"family": "Family Lengths OutputHead", "network": "Network", "heads": "ModelOutput"})
