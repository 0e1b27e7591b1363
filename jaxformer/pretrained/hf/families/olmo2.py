"""OLMo 2, which normalises what each branch gives, and not what it reads."""

from jaxformer.core.registry import register
from jaxformer.pretrained.hf.families.llama import QK_NORMS, Llama, llama_keys
from jaxformer.pretrained.hf.hf_model import classes_of
from jaxformer.pretrained.hf.names import in_layers
from jaxformer.pretrained.hf.rope import Rope

_NORMS = {"attention_output_norm": "post_attention_layernorm", "feed_forward_output_norm": "post_feedforward_layernorm"}


@register("hf_model", "olmo2")
class Olmo2(Llama):
    classes = classes_of("Olmo2", without=("token", "span"))
    config_keys = (*llama_keys(50304, 11008, None, 2048, eps=1e-5), Rope())
    fixed_fields = Llama.fixed_fields | {"norm_placement": "reordered", "qk_norm": True, "qk_norm_across_heads": True}
    weights = {
        **{path: name for path, name in Llama.weights.items() if not path.endswith(("attention_norm", "forward_norm"))},
        **in_layers("decoder", "layers", _NORMS),
        **QK_NORMS,
    }
