"""Llama, Mistral, Qwen2 and Mixtral. Their rotary layout is ours, so no weight is reordered."""

import dataclasses

from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.architecture import Architecture, HfConfig, Setting, classes_of, in_layers, not_understood

_TURNS = {"llama3": ("low_freq_factor", "high_freq_factor", 4.0), "yarn": ("beta_slow", "beta_fast", 32.0)}


@dataclasses.dataclass(frozen=True)
class Rope:
    """Written under the keys of transformers 4 and of 5. A reader of one kind would take defaults for the other."""

    base: float = 10_000.0
    keys = ("rope_theta", "rope_scaling", "rope_parameters")

    def read(self, theirs: HfConfig) -> Flat:
        rope: HfConfig = {}
        for form in (
            {"rope_theta": theirs.get("rope_theta")},
            theirs.get("rope_scaling"),
            theirs.get("rope_parameters"),
        ):
            for key, value in (form or {}).items():
                if value is not None and rope.setdefault("rope_type" if key == "type" else key, value) != value:
                    raise not_understood(f"two values of {key}, one of them {key}", value)
        kind = rope.pop("rope_type", "default")
        if kind not in ("default", "linear", *_TURNS):
            raise not_understood("rope_type", kind, "default", "linear", *_TURNS)
        ours = {"rotary.base": rope.pop("rope_theta", self.base)}
        if kind != "default":
            ours |= {"rotary.scaling": kind, "rotary.factor": rope.pop("factor", None)}
        if kind in _TURNS:
            slow, fast, usual = _TURNS[kind]
            length = rope.pop("original_max_position_embeddings", theirs.get("max_position_embeddings"))
            ours |= {"rotary.original_length": length, "rotary.slow_turns": rope.pop(slow, 1.0)}
            ours["rotary.fast_turns"] = None if (turns := rope.pop(fast, usual)) == usual else turns
        for key, value in rope.items():
            if (key, value) not in (("partial_rotary_factor", 1), ("truncate", True)):
                raise not_understood(f"the rotary setting {key}", value)
        return ours

    def write(self, ours: Flat) -> HfConfig:
        base, kind = ours.get("rotary.base", self.base), ours.get("rotary.scaling", "none")
        scaling = {} if kind == "none" else {"rope_type": kind, "type": kind, "factor": ours["rotary.factor"]}
        if kind in _TURNS:
            slow, fast, usual = _TURNS[kind]
            scaling |= {slow: ours["rotary.slow_turns"], fast: ours["rotary.fast_turns"] or usual}
            scaling["original_max_position_embeddings"] = ours["rotary.original_length"]
        parameters = {"rope_type": "default", "rope_theta": base} | scaling
        # transformers 5 lets the old key replace the new one, even with None.
        return {"rope_theta": base, "rope_parameters": parameters} | ({"rope_scaling": scaling} if scaling else {})


class Biases:
    keys = ("attention_bias", "mlp_bias")

    def read(self, theirs: HfConfig) -> Flat:
        attention, mlp = (theirs.get(key, False) for key in self.keys)
        if attention != mlp:
            raise not_understood(f"attention_bias={attention} with mlp_bias", mlp)
        return {"bias": mlp}

    def write(self, ours: Flat) -> HfConfig:
        return dict.fromkeys(self.keys, ours["bias"])


class LaterWindows:
    """Qwen2 may give some of its layers a window."""

    keys = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")

    def read(self, theirs: HfConfig) -> Flat:
        layers, window = theirs.get("num_hidden_layers", 32), theirs.get("sliding_window", 4096)
        if not (theirs.get("use_sliding_window") and window):
            return {}
        kinds = theirs.get("layer_types")
        sliding = range(theirs.get("max_window_layers", 28), layers)
        chosen = [index for index, kind in enumerate(kinds) if kind == "sliding_attention"] if kinds else sliding
        return {"layer_overrides": {str(index): {"window": window} for index in chosen} or None}

    def write(self, ours: Flat) -> HfConfig:
        window = next(filter(None, ours["windows"]), None)
        return {
            "use_sliding_window": bool(window),
            "sliding_window": window,
            "max_window_layers": ours["windows"].count(None),
            "layer_types": ["sliding_attention" if each else "full_attention" for each in ours["windows"]],
        }


class Routing:
    keys = ("num_experts_per_tok", "output_router_logits", "router_aux_loss_coef")

    def read(self, theirs: HfConfig) -> Flat:
        chosen = theirs.get("num_experts_per_tok", 2)
        if chosen == 1:  # They scale a lone gate to 1, which leaves the router nothing to learn from.
            raise not_understood("num_experts_per_tok", chosen)
        # Their loss is off unless the logits are asked for, and is larger than ours by the number of choices.
        weight = theirs.get("router_aux_loss_coef", 0.001) * chosen * theirs.get("output_router_logits", False)
        return {"experts_per_token": chosen, "balance_loss": float(weight)}

    def write(self, ours: Flat) -> HfConfig:
        chosen = max(ours["experts_per_token"], 2)
        return {"num_experts_per_tok": chosen, "router_aux_loss_coef": ours["balance_loss"] / chosen}


def _settings(
    vocabulary: int, hidden: int, kv_heads: int | None, positions: int, eps: float = 1e-6
) -> tuple[Setting, ...]:
    return (
        Setting("vocab_size", "vocab_size", vocabulary),
        Setting("hidden_size", "width", 4096),
        Setting("intermediate_size", "mlp_dim", hidden),
        Setting("num_hidden_layers", "num_layers", 32),
        Setting("num_attention_heads", "num_heads", 32),
        Setting("num_key_value_heads", "num_kv_heads", kv_heads),
        Setting("head_dim", "head_dim", None),
        Setting(
            "hidden_act", "activation", "silu", {"silu": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
        ),
        Setting("max_position_embeddings", "max_positions", positions),
        Setting("rms_norm_eps", "norm_eps", eps),
        Setting("attention_dropout", "attention_dropout", 0.0),
        Setting("tie_word_embeddings", "tie_embeddings", False),
    )


def _body(feed_forward: dict[str, str]) -> dict:
    block = {
        "attention_norm": "input_layernorm",
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/out": "self_attn.o_proj",
        "feed_forward_norm": "post_attention_layernorm",
        **{f"feed_forward/{ours}": theirs for ours, theirs in feed_forward.items()},
    }
    return {"embedding": "embed_tokens.weight", **in_layers("decoder", "layers", block), "decoder/final_norm": "norm"}


LLAMA = Architecture(
    "llama",
    "model",
    classes_of("Llama", "ForCausalLM") | {"LLaMAForCausalLM": "vocabulary"},
    fixed={"family": "decoder", "position": "rotary", "norm": "rmsnorm"},
    settings=(*_settings(32000, 11008, None, 2048), Rope(), Biases()),
    body=_body({"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}),
    heads={
        "vocabulary": {"readout": "lm_head"},
        "sequence": {"classifier": "score"},
        "token": {"classifier": "score"},
        "span": {"classifier": "qa_outputs"},
    },
    usual={"rope_interleaved": False, "partial_rotary_factor": 1, "attention_bias": False, "use_mrope": False},
    inert=("is_llama_config", "pretraining_tp", "max_sequence_length", "classifier_dropout"),
    unused=("*rotary_emb.inv_freq",),
    other_prefixes={"span": "transformer."},
)
MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    classes=classes_of("Mistral", "ForCausalLM"),
    settings=(*_settings(32000, 14336, 8, 131072), Rope(), Setting("sliding_window", "window", 4096)),
    other_prefixes={},
)
QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    classes=classes_of("Qwen2", "ForCausalLM"),
    fixed=LLAMA.fixed | {"qkv_bias": True},
    settings=(*_settings(151936, 22016, 32, 32768), Rope(), LaterWindows()),
)
MIXTRAL = dataclasses.replace(
    LLAMA,
    model_type="mixtral",
    classes=classes_of("Mixtral", "ForCausalLM"),
    fixed=LLAMA.fixed | {"capacity_factor": None, "router_z_loss": 0.0},
    settings=(
        *_settings(32000, 14336, 8, 131072, eps=1e-5),
        Rope(1e6),
        Setting("sliding_window", "window", None),
        Setting("num_local_experts", "num_experts", 8),
        Routing(),
    ),
    body=_body(
        {
            "router": "block_sparse_moe.gate",
            "experts/gate": "block_sparse_moe.experts.{e}.w1",
            "experts/down": "block_sparse_moe.experts.{e}.w2",
            "experts/up": "block_sparse_moe.experts.{e}.w3",
        }
    ),
    usual=LLAMA.usual | {"router_jitter_noise": 0},
    other_prefixes={},
)
ARCHITECTURES = LLAMA, MISTRAL, QWEN2, MIXTRAL
