"""More calls for peer.py: logits in float64, and what transformers makes of a config."""

import torch
import transformers


@torch.no_grad()
def in_float64(model, ids):
    """By SDPA, since the eager softmax is float32 whatever the weights are. Rotary angles stay in float32."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64, attn_implementation="sdpa")
    return [loaded.eval()(torch.tensor([row])).logits[0].numpy() for row in ids]


def settings(name, given):
    """The config.json that transformers would save after reading these keys."""
    return getattr(transformers, name)(**given).to_diff_dict()
