"""Compiling a run for hardware that is not here."""

from jaxformer.planning.planner import plan

__all__ = ["plan"]
