"""The operations whose implementation decides speed and memory."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.kernels.dispatch import attention
    from jaxformer.kernels.flops import count_flops, counted_as

__all__ = ["attention", "count_flops", "counted_as"]
__getattr__ = exports(__name__, {"dispatch": "attention", "flops": "count_flops counted_as"})
