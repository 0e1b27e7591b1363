import flax.linen as nn
import jax
import numpy as np
from support import typed

from jaxformer.layers.norms import Normalize


def test_a_zero_centered_norm_starts_at_zero_and_scales_by_one_more_than_its_weight():
    norm = Normalize(typed({"model.norm": "zero_centered_rmsnorm"}).model)
    x, w = np.random.default_rng(0).normal(size=(2, 7)).astype(np.float32)
    (name, start), *others = nn.unbox(norm.init(jax.random.key(0), x))["params"].items()
    assert not others
    assert not start.any()
    expected = (1 + w) * x / np.sqrt(np.mean(x * x) + 1e-5)
    np.testing.assert_allclose(norm.apply({"params": {name: w}}, x), expected, rtol=1e-5)
