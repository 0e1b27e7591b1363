"""State that a part of the user's updates from the batch."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from stepping import start, step

from jaxformer import register
from jaxformer.layers.mlp import StandardMlp
from jaxformer.layers.running_state import RunningState
from jaxformer.models.weights import by_path
from jaxformer.objectives.causal_lm import CausalLm

pytestmark = pytest.mark.slow


def counter(real):
    state = RunningState((), lambda value, seen: value + seen["tokens"], start=1.0, name="counter")
    state.observe({"tokens": real.sum()})
    return state()


class Head(nn.Module):
    @nn.compact
    def __call__(self, real):
        return counter(real)


def test_a_layer_and_an_objectives_head_count_the_tokens_of_training(tiny):
    @register("mlp", "counting")
    class Counting(StandardMlp):
        def __call__(self, module, x, context):
            real = jnp.ones(x.shape[:2]) if context.padding_mask is None else context.padding_mask
            return super().__call__(module, x, context) / counter(real)

    @register("objective", "counting")
    class CountingLm(CausalLm):
        def extra_head(self, config):
            return Head()

        def __call__(self, model, features):
            model.extra_head(features["padding_mask"])
            return super().__call__(model, features)

    fields = {"model.mlp": "counting", "objective.name": "counting", "data.packing": "none", "data.seq_len": 32}
    setup, state = start(tiny | fields | {"train.microbatches": 2, "mesh.data": 2, "optim.weight_decay": 1.0})
    for _ in range(2):
        state, _ = step(setup, state)
    tokens = sum(np.asarray(setup.batch(index)["padding_mask"]).sum() for index in range(2))
    assert tokens < 2 * 8 * 32
    assert [x for path, x in by_path(state.params).items() if "counter" in path] == [1 + tokens] * 2
