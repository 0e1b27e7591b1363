"""Does it help to subtract a second head from each head, as in version 2 of Microsoft's Differential Transformer?"""

import jax

from jaxformer import Experiment, load_config, log_scalar, named, register
from jaxformer.layers.attention import AttentionKind
from jaxformer.layers.linear import Linear


@register("attention", "differential")
class Differential(AttentionKind):
    """Of each two heads, the first less sigmoid(share(x)) times the second. The two should share keys and values."""

    def mix(self, module, inputs):
        heads, scores = super().mix(module, inputs)  # [batch, length, heads, dim]
        config, x = module.config, inputs.source
        share = jax.nn.sigmoid(Linear(config, config.width, config.num_heads // 2, name="share")(x))
        log_scalar("share", share)
        return heads[:, :, 0::2] - share[..., None] * heads[:, :, 1::2], scores


def get_experiment(steps=150):
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__]})
    pairs = {"model.attention": "differential", "model.num_heads": 4, "model.num_kv_heads": 2, "model.head_dim": 32}
    return Experiment(config, named({"2 heads": {}, "2 pairs of heads": pairs}))
