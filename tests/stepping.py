"""The compiled train step, driven by hand."""

import jax
import numpy as np
from support import typed

from jaxformer import Trainer


def start(fields):
    setup = Trainer(typed(fields))
    return setup, setup.init()


def step(setup, state, features=None, lr=0.01):
    features = features or setup.batch(state.step)
    state, values = setup.compiled.step(state, features, setup.hyperparams, np.float32(lr))
    return state, dict(zip(setup.compiled.metric_names, values.tolist(), strict=True))


def copy(tree):
    return jax.tree.map(np.array, tree)


def trained(fields, steps=3):
    setup, state = start(fields)
    losses = []
    for _ in range(steps):
        state, metrics = step(setup, state)
        losses.append([metrics["train/loss"], metrics["train/grad_norm"]])
    return state, np.array(losses)


def curve(fields, steps=5):
    """Every logged number of some steps, then every held-out one."""
    setup, state = start(fields)
    numbers = []
    for _ in range(steps):
        state, metrics = step(setup, state, lr=0.1)
        numbers += metrics.values()
    return [*numbers, *setup.validation.loss(setup.compiled, setup.hyperparams, state.params, "eval").values()]
