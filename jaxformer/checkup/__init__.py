"""Trying everything that a researcher needs of a new machine, in one command."""

from jaxformer.checkup.runner import bench_machine

__all__ = ["bench_machine"]
