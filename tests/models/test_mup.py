"""The coordinate check: under muP, how far a few steps move the activations does not depend on the width."""

import jax
import numpy as np
import pytest
from support import typed

from jaxformer import Trainer
from jaxformer.models import Network

TOKENS = np.random.default_rng(0).integers(97, 123, (8, 16))


def movements(fields):
    """The root mean square of the change in the block's output and in the logits."""
    setup = Trainer(typed(fields))
    network = Network(setup.compiled.static.model)

    @jax.jit
    def activations(params):
        output, seen = network.apply(
            {"params": params}, {"inputs": TOKENS}, capture_intermediates=lambda m, _: m.name == "layer_0"
        )
        return jax.tree.leaves(seen)[0], output.logits()

    state = setup.init()
    before = jax.device_get(activations(state.params))
    for step in range(3):
        state, _ = setup.compiled.step(state, setup.batch(step), setup.hyperparams, np.float32(fields["optim.lr"]))
    return np.array(
        [np.sqrt(np.mean((new - old) ** 2)) for new, old in zip(activations(state.params), before, strict=True)]
    )


@pytest.mark.slow
@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "fields",
    [
        {"model.tie_embeddings": False},
        {},
        {"optim.name": "muon"},
        {"optim.name": "normuon"},
        {"optim.name": "soap", "optim.soap.refresh_every": 1},  # So that three steps include a refresh.
        {"optim.name": "soap", "optim.soap.max_side": 1},
        {"optim.name": "adafactor"},
        {"optim.name": "sgd", "optim.lr": 0.02, "optim.clip_norm": None},
    ],
    ids=str,
)
def test_steps_move_wide_and_narrow_models_alike(tiny, fields):
    fields = tiny | {"model.init": "fan_in", "optim.lr": 3e-3, "model.base_width": 64} | fields
    narrow, wide = (movements(fields | {"model.width": width}) for width in (64, 512))
    plain = movements(fields | {"model.width": 512, "model.base_width": None})
    block, logits = wide / narrow
    assert 0.75 < block < 1.33
    assert 0.5 < logits < 1.33  # A part of their movement goes through the random readout, and fades as 1 / sqrt(8).
    assert (plain / narrow).max() > 2
