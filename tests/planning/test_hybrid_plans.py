"""Hybrids of attention and linear recurrences under XLA's GPU compiler."""

import pytest

from jaxformer.planning.compiler import measure
from jaxformer.planning.topology import topology_named
from jaxformer.training.resolve import resolve

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.slow]


@pytest.mark.parametrize("mixer", ["gated_deltanet", "mamba2"])
def test_a_three_to_one_hybrid_fits_eight_h100s(mixer):
    fields = {"model.attention": mixer, "model.layer_overrides": {"3::4": {"attention": "softmax"}}}
    outcome = measure(resolve("llama_1b", fields)[0], topology_named("h100-8"))
    print(f"{outcome.size / 2**30:.1f} GiB", outcome.backends)
    assert (outcome.fits, outcome.estimated) == (True, ())
    # Rows are whole on each device, so nothing is exchanged for each of their 64 chunks.
    assert max(each.times for each in outcome.collectives) < 64
