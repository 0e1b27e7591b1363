"""Single layers of other libraries with given weights, for peer.py. Kernels come as [inputs, outputs]."""

import torch
import transformers


def _holding(module, weights):
    module.load_state_dict({name: torch.tensor(x.T if x.ndim == 2 else x) for name, x in weights.items()})
    return module.eval()


def _unmoved(x):
    """A rotation by nothing, and the causal mask."""
    turns = torch.ones(1, x.shape[1], 1), torch.zeros(1, x.shape[1], 1)
    return {"position_embeddings": turns, "attention_mask": torch.full((1, 1, *[x.shape[1]] * 2), -1e9).triu(1)}


@torch.no_grad()
def hf_layer(model_type, name, settings, weights, x):
    module = getattr(getattr(transformers.models, model_type), f"modeling_{model_type}")
    config = transformers.AutoConfig.for_model(model_type, **settings, attn_implementation="eager")
    out = _holding(getattr(module, name)(config, 0), weights)(torch.tensor(x), **_unmoved(x))
    return (out[0] if isinstance(out, tuple) else out).numpy()


@torch.no_grad()
def value_residual_stack(layers, x, heads, kv_heads):
    from x_transformers import Attention

    x, first = torch.tensor(x), None
    for weights in layers:
        sizes = {"dim_head": x.shape[-1] // heads, "heads": heads, "kv_heads": kv_heads}
        layer = Attention(x.shape[-1], **sizes, causal=True, learned_value_residual_mix=first is not None)
        out, seen = _holding(layer, weights)(x, value_residual=first, return_intermediates=True)
        x, first = x + out, seen.values if first is None else first
    return x.numpy()
