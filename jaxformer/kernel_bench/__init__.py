"""Checking and timing attention backends on the device at hand."""

from jaxformer.kernel_bench.bench import bench_attention

__all__ = ["bench_attention"]
