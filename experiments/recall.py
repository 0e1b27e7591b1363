"""Can a state of fixed size recall a key's value, as attention does?"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxformer import Experiment, grid, load_config, named, product, register
from jaxformer.layers.config import StackConfig
from jaxformer.layers.context import Context
from jaxformer.layers.linear import Linear
from jaxformer.layers.options import Mixer
from jaxformer.layers.recurrence import recent_tokens, scan_tokens

State = tuple[Array, Array, Array]  # Two sums, and the exponent that has been taken out of both.


@register("attention", "rwkv")
class Rwkv(Mixer):
    """RWKV-4 (arXiv 2305.13048): each channel averages its earlier values, weighted by exp(key - decay x distance)."""

    def init_state(self, config: StackConfig, batch_size: int) -> State:
        zeros = jnp.zeros((batch_size, config.width))
        return zeros, zeros, zeros - 1e30

    def __call__(self, module: Any, x: Array, context: Context, state: State) -> tuple[Array, State]:
        config, width = module.config, module.config.width
        previous = recent_tokens(module, x, context, 2)[:, :, 1]

        def project(name: str) -> Array:
            share = module.param(f"{name}_mix", lambda _: jnp.linspace(0, 1, width)).astype(x.dtype)
            return Linear(config, width, width, name=name)(share * x + (1 - share) * previous).astype(jnp.float32)

        decay = jnp.exp(module.param("log_decay", lambda _: jnp.linspace(-5, 3, width)))
        bonus = module.param("bonus", nn.initializers.zeros, (width,))  # For the present token.

        def added(state: State, key: Array, value: Array) -> State:
            total, weight, exponent = state
            top = jax.lax.stop_gradient(jnp.maximum(exponent, key))
            old, new = jnp.exp(exponent - top), jnp.exp(key - top)
            return old * total + new * value, old * weight + new, top

        def step(state: State, token: tuple[Array, Array]) -> tuple[State, Array]:
            key, value = token
            total, weight, _ = added(state, key + bonus, value)
            return added((*state[:2], state[2] - decay), key, value), total / weight

        y, state = scan_tokens(step, state, (project("key"), project("value")), context)
        y = (jax.nn.sigmoid(project("gate")) * y).astype(x.dtype)
        return Linear(config, width, width, role="output", name="out")(y), state


def get_experiment(size: str = "cpu") -> Experiment:
    config = load_config(f"recall:size={size}", {"imports": [__file__]})
    mixers: dict[str, dict[str, Any]] = {
        "Attention": {},
        "Linear attention": {"model.attention": "linear"},
        "RWKV-4": {"model.attention": "rwkv"},
        "Gated DeltaNet": {"model.attention": "gated_deltanet"},
        # Its two heads then hold as many numbers as the one head of linear attention or DeltaNet.
        "Mamba-2": {"model.attention": "mamba2", "model.mamba2.state_size": 32},
    }
    rates = grid({"optim.lr": [1e-3, 3e-3, 1e-2]})
    return Experiment(config, product(named(mixers), rates), seeds="auto", metric="eval/accuracy", tuned=["optim.lr"])
