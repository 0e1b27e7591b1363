"""Adapting a model: which weights are added to it, which are trained, and in what form the frozen ones are kept."""

from jaxformer.adaptation import lora  # noqa: F401 (it registers its methods)
from jaxformer.adaptation.methods import Method

__all__ = ["Method"]
