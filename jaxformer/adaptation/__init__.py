"""Adapting a model: which weights are added to it, which are trained, and in what form the frozen ones are kept."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.adaptation.methods import Method

__all__ = ["Method"]
__getattr__ = exports(__name__, {"methods": "Method"})
