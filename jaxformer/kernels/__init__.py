"""The operations whose implementation decides speed and memory."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.kernels.dispatch import attention

__all__ = ["attention"]
__getattr__ = exports(__name__, {"dispatch": "attention"})
