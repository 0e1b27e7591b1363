"""transformers' multi-token prediction, DeepSeek-V3's router, and its two layouts of stored experts."""

import torch
import transformers
from transformers.modeling_layers import MtpLayer
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

BLOCK = {"input_layernorm": "attention_norm/scale", "post_attention_layernorm": "feed_forward_norm/scale"}
BLOCK |= {f"self_attn.{name[0]}_proj": f"attention/{name}/kernel" for name in ("query", "key", "value", "out")}
BLOCK |= {f"mlp.{name}_proj": f"feed_forward/{name}/kernel" for name in ("gate", "up", "down")}


def _fill(module, names, params):
    weights = {name: torch.tensor(params[path].T if "kernel" in path else params[path]) for name, path in names.items()}
    module.load_state_dict({f"{name}.weight": x for name, x in weights.items()})
    return module.double()


def multi_token_losses(params, texts, depth):
    """For a Llama of one layer: the mean loss at each distance, and the gradient's norm with a weight of 0.3."""
    (vocab, width), hidden = params["embedding"].shape, params["decoder/layer_0/feed_forward/up/kernel"].shape[1]
    sizes = {"vocab_size": vocab, "hidden_size": width, "intermediate_size": hidden, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, rms_norm_eps=1e-5, attn_implementation="sdpa")
    names = {"model.embed_tokens": "embedding", "model.norm": "decoder/final_norm/scale", "lm_head": "readout/kernel"}
    names |= {f"model.layers.0.{name}": f"decoder/layer_0/{path}" for name, path in BLOCK.items()}
    model, layers = _fill(transformers.LlamaForCausalLM(config), names, params), torch.nn.ModuleList()
    for at in (f"extra_head/mtp_{each}" for each in range(1, depth + 1)):
        names = {"enorm": f"{at}_embedding_norm/scale", "hnorm": f"{at}_hidden_norm/scale"}
        names |= {"eh_proj": f"{at}_merge/kernel", "post_norm": f"{at}/final_norm/scale"}
        names |= {f"mtp_block.{name}": f"{at}/layer_0/{path}" for name, path in BLOCK.items()}
        layers.append(_fill(MtpLayer(config, LlamaDecoderLayer, LlamaRMSNorm, 0), names, params))
    nats = [[] for _ in range(depth + 1)]
    for text in map(torch.tensor, texts):
        for ahead in range(min(depth + 1, len(text) - 1)):
            ids = text[None, ahead:-1]
            if not ahead:
                states = model.model(ids).last_hidden_state
            else:
                embedded, places = model.model.embed_tokens(ids), ahead + torch.arange(ids.shape[1])[None]
                rotary = model.model.rotary_emb(embedded, places)
                states = layers[ahead - 1](embedded, states[:, :-1], rotary, None, places, None)
            logits = model.lm_head(states)[0]
            nats[ahead].append(torch.nn.functional.cross_entropy(logits, text[ahead + 1 :].long(), reduction="none"))
    losses = [torch.cat(each).mean() for each in nats]
    (losses[0] + 0.3 * sum(losses[1:]) / depth).backward()
    squares = sum((weight.grad**2).sum() for weight in (*model.parameters(), *layers.parameters()))
    return {"losses": [loss.item() for loss in losses], "grad_norm": squares.sqrt().item()}


@torch.no_grad()
def deepseek_gates(tokens, kernel, bias, **settings):
    """[tokens, experts], with 0 for those that are not chosen."""
    sizes = {"hidden_size": len(kernel), "n_routed_experts": len(bias), "n_group": 1, "topk_group": 1}
    router = DeepseekV3TopkRouter(transformers.DeepseekV3Config(**sizes, **settings))
    router.load_state_dict({"weight": torch.tensor(kernel.T), "e_score_correction_bias": torch.tensor(bias)})
    logits, gates, chosen = router(torch.tensor(tokens))
    return torch.zeros_like(logits).scatter(1, chosen, gates).numpy()


def save_fused(folder, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(out, save_original_format=False)
