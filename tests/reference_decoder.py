"""The decoder from its equations, in float64 NumPy, a head at a time. It shares no code with the package."""

import math

import numpy as np
from scipy.special import erf, expit, softmax


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "relu": lambda x: x * (x > 0),
    "squared_relu": lambda x: x * x * (x > 0),
    "gelu": tanh_gelu,
    "gelu_exact": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "swiglu": lambda x: x / (1 + np.exp(-x)),
    "geglu": tanh_gelu,
}
ALIBI_SLOPES = {4: [1 / 4, 1 / 16, 1 / 64, 1 / 256], 6: [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]}


def linear(x, weights):
    return x @ weights["kernel"] + weights.get("bias", 0)


def norm(x, weights, config):
    if config.norm.option_name == "layernorm":
        x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps) * weights["scale"] + weights.get("bias", 0)


def capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def rotated(x, rotary):
    divisors = np.array(getattr(rotary, "short_factors", None) or [1] * (int(x.shape[1] * rotary.fraction) // 2))
    half = len(divisors)
    turns = np.exp(1j * np.arange(len(x))[:, None] * rotary.base ** (-np.arange(half) / half) / divisors)
    pairs = (x[:, :half] + 1j * x[:, half : 2 * half]) * turns
    return np.hstack([pairs.real, pairs.imag, x[:, 2 * half :]])


def heads_of(x, weights, config):
    """Each head's queries, keys and values."""
    queries = np.split(linear(x, weights["query"]), config.num_heads, 1)
    source = norm(linear(x, weights["latent"]), weights["latent_norm"], config) if "latent" in weights else x
    keys, values = (np.split(linear(source, weights[name]), config.kv_heads, 1) for name in ("key", "value"))
    for head, q in enumerate(queries):
        k, v = (part[head * config.kv_heads // config.num_heads] for part in (keys, values))
        if "latent" in weights:
            k = np.hstack([linear(x, weights["shared_key"]), k])
        if config.qk_norm:
            q, k = norm(q, weights["query_norm"], config), norm(k, weights["key_norm"], config)
        yield q, k, v


def attend(x, weights, config, stack):
    scheme, kind, places = config.position.option_name, config.attention.option_name, np.arange(len(x))
    distance = places[:, None] - places
    seen = (distance >= 0) & ((distance < (config.window or len(x))) | (places < config.global_tokens))
    if kind == "transformer_xl":
        seen &= places >= (places - places % config.attention.segment - config.attention.memory)[:, None]

    def turned(y):
        part = weights["shared_key"]["kernel"].shape[1] if kind == "latent" else y.shape[1]
        rotates = scheme in ("rotary", "longrope")
        return np.hstack([rotated(y[:, :part], config.position), y[:, part:]]) if rotates else y

    heads = []
    for head, (q, k, v) in enumerate(heads_of(x, weights, config)):
        if config.value_residuals and "value_mix" not in weights:
            stack["first_values", head] = v
        elif config.value_residuals:
            share = expit(linear(x, weights["value_mix"]))[:, [head * config.kv_heads // config.num_heads]]
            v = share * v + (1 - share) * stack["first_values", head]
        if kind == "linear":
            q, k = (np.where(y > 0, y + 1, np.exp(y)) for y in (q, k))
            heads.append((turned(q) @ turned(k).T * seen) @ v / (q @ k.T * seen).sum(1, keepdims=True))
            continue
        q, k = turned(q) / math.sqrt(q.shape[1]), turned(k)
        if kind == "low_rank":  # Linformer, on each prefix of the row in turn.
            slots = [weights["slots"][: len(x)].T * row for row in seen]
            heads.append([softmax(to @ k @ query) @ to @ v for query, to in zip(q, slots, strict=True)])
            continue
        scores = capped(q @ k.T, config.attention_softcap)
        if scheme == "alibi":
            scores -= ALIBI_SLOPES[config.num_heads][head] * distance
        if scheme == "relative":  # Distances under 16 have a bucket each.
            scores += stack["position_bias_0"]["table"][abs(distance), head]
        sink = np.full((len(x), 1), weights["sinks"][head] if config.attention_sinks else -np.inf)
        heads.append(softmax(np.hstack([np.where(seen, scores, -np.inf), sink]), 1)[:, :-1] @ v)
    gate = expit(linear(x, weights["gate"])) if config.attention_gate else 1
    return linear(gate * np.hstack(heads), weights["out"])


def network(x, weights, config):
    activation, up = ACTIVATIONS[config.activation.option_name], linear(x, weights["up"])
    gated = config.activation.option_name.endswith("glu")
    return linear(activation(linear(x, weights["gate"])) * up if gated else activation(up), weights["down"])


def feed_forward(x, weights, config, _stack):
    if config.num_experts == 1:
        return network(x, weights, config)
    top_k, out = config.experts_per_token, network(x, weights["shared"], config) if "shared" in weights else 0 * x
    if config.shared_expert_gate:
        out = out / (1 + np.exp(-linear(x, weights["shared_gate"])))
    room = [math.ceil((config.capacity_factor or 99) * len(x) * top_k / config.num_experts)] * config.num_experts
    for place, gates in enumerate(softmax(linear(x, weights["router"]), 1)):
        best = np.argsort(-gates)[:top_k]
        for expert in best:
            own = {name: {key: w[expert] for key, w in layer.items()} for name, layer in weights["experts"].items()}
            share = gates[expert] / (gates[best].sum() if config.normalize_gates and top_k > 1 else 1)
            out[place] += (room[expert] > 0) * share * network(x[place], own, config)
            room[expert] -= 1
    return out


def embedded(config, params, tokens):
    x = params["embedding"][tokens].astype(float)
    for place in range(len(x)):
        code = 0  # Stored runs depend on this very hash.
        for back in range(config.ngram_length):
            code = (code + (int(tokens[place - back]) + 1 if back <= place else 0)) * 2654435761 % 2**32
            code ^= code // 2**15
            if back:
                x[place] += params["ngrams"]["table"][back - 1, code % config.ngram_buckets]
    return x * (math.sqrt(config.width) if config.scale_embeddings else 1)


def reference_logits(config, params, tokens):
    stack, x = dict(params["decoder"]), embedded(config, params, tokens)
    if config.position.option_name == "learned":
        x += stack["position"]["table"][: len(x)]
    if config.position.option_name == "sinusoidal":
        for place, feature in np.ndindex(x.shape):
            wave = math.cos if feature % 2 else math.sin
            x[place, feature] += wave(place / 10_000 ** (feature // 2 * 2 / config.width))
    for index, layer in enumerate(config.layers):
        weights, layer_input = stack[f"layer_{index}"], x
        for name, branch in (("attention", attend), ("feed_forward", feed_forward)):
            h = layer_input if layer.parallel_residual else x
            if config.norm_placement in ("pre", "sandwich"):
                h = norm(h, weights[f"{name}_norm"], layer)
            h = branch(h, weights[name], layer, stack)
            if config.norm_placement in ("sandwich", "reordered"):
                h = norm(h, weights[f"{name}_output_norm"], layer)
            x = norm(x + h, weights[f"{name}_norm"], layer) if config.norm_placement == "post" else x + h
    if config.norm_placement != "post":
        x = norm(x, stack["final_norm"], config)
    return capped(
        x @ (params["embedding"].T if config.tie_embeddings else params["readout"]["kernel"]), config.logit_softcap
    )
