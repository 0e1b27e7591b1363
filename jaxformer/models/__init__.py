"""Model families: ways to assemble the one block."""

from jaxformer.models import lstm, speech, transformers, vision  # noqa: F401 (they register themselves)
from jaxformer.models.family import Family, Lengths, Network
from jaxformer.models.heads import Output

__all__ = ["Family", "Lengths", "Network", "Output"]
