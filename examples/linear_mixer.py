"""Can a recurrence with a state of fixed size replace attention, as in gated linear attention (arXiv 2312.06635)?"""

import jax
import jax.numpy as jnp

from jaxformer import Experiment, grid, load_config, register
from jaxformer.layers.linear import Linear
from jaxformer.layers.options import Mixer
from jaxformer.layers.recurrence import scan_tokens


@register("attention", "gated_linear")
class GatedLinear(Mixer):
    """S = diag(decay(x)) S + k v^T and y = q S / sqrt(dim). Unlike in mamba2, each feature of a key has its decay."""

    def init_state(self, config, batch_size):
        return jnp.zeros((batch_size, config.num_heads, config.head_size, config.head_size))

    def __call__(self, module, x, context, state):
        config = module.config
        heads, dim = config.num_heads, config.head_size

        def project(name):  # To [batch, length, heads, dim]. The state sums many terms, so it is float32.
            y = Linear(config, config.width, heads * dim, name=name)(x)
            return y.reshape(*x.shape[:2], heads, dim).astype(jnp.float32)

        def step(state, token):
            q, k, v, decay = token
            state = decay[..., None] * state + k[..., :, None] * v[..., None, :]
            return state, jnp.einsum("bhk,bhkv->bhv", q, state) / dim**0.5

        decay = jax.nn.sigmoid(project("decay") + 2)  # The 2 makes it start out remembering.
        tokens = project("query"), project("key"), project("value"), decay
        y, state = scan_tokens(step, state, tokens, context)  # It starts anew at each packed document.
        y = y.reshape(*x.shape[:2], heads * dim).astype(x.dtype)
        return Linear(config, heads * dim, config.width, role="output", name="out")(y), state


def get_experiment(steps=150):
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__]})
    return Experiment(config, grid({"model.attention": ["softmax", "gated_linear"]}))
