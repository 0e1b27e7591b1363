"""The operations whose implementation decides speed and memory."""

from jaxformer.kernels.dispatch import attention

__all__ = ["attention"]
