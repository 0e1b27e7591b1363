"""Each Hugging Face family against transformers and peft, on tiny random models that transformers saved.

A family is one entry of FAMILIES. Give it odd head counts, and windows that are shorter than LENGTH.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tokenizers
from scipy.special import log_softmax
from support import tiny_fields
from tasks import write

import jaxformer
from jaxformer import UserError
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.generation import generate_from_ids

pytestmark = pytest.mark.slow

VOCAB, LENGTH = 50, 24
SPECIALS = ("<s>", "<pad>", "</s>", "<mask>", "<unk>")
TOKENS = {"vocab_size": VOCAB, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
SIZES = TOKENS | {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 3}
GROUPED = SIZES | {"num_key_value_heads": 1}


class Family(NamedTuple):
    name: str  # The class in transformers, with a head over the vocabulary.
    settings: dict
    objective: str = "causal_lm"  # Or masked_lm, or seq2seq.
    lora: dict = {}  # Fields for our LoRA run.
    peft: dict = {}  # Settings for the adapter that peft makes.
    peft_refusal: str | None = None  # What `export --adapter` says, if PEFT's format cannot hold that run's update.


# The caps are low enough to bend the logits, and the scalar is not head_dim.
GEMMA = GROUPED | {"head_dim": 10, "sliding_window": 5, "query_pre_attn_scalar": 7}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_local_base_freq": 20.0}
GEMMA3 |= {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
FAMILIES = {
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        GROUPED
        | {"head_dim": 10, "use_sliding_window": True, "sliding_window": 5, "num_hidden_layers": 3}
        | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "mlp_only_layers": [1]}
        | {"norm_topk_prob": True},
        lora={"adapt.lora.targets": ["attention", "feed_forward/up"]},
        peft={"target_modules": ["q_proj", "o_proj"]},
    ),
    "bart": Family(
        "BartForConditionalGeneration",
        TOKENS
        | {"d_model": 24, "encoder_layers": 3, "decoder_layers": 2, "scale_embedding": True}
        | {"encoder_attention_heads": 3, "decoder_attention_heads": 3, "encoder_ffn_dim": 20, "decoder_ffn_dim": 20},
        "seq2seq",
    ),
    "modernbert": Family(
        "ModernBertForMaskedLM",
        SIZES | {"num_hidden_layers": 4, "local_attention": 6},
        "masked_lm",
        peft={"target_modules": ["Wqkv", "Wi", "Wo"]},
    ),
    "mamba2": Family(
        "Mamba2ForCausalLM",
        TOKENS
        | {"hidden_size": 18, "num_hidden_layers": 2, "num_heads": 9, "head_dim": 4, "n_groups": 3, "state_size": 5}
        | {"conv_kernel": 3, "chunk_size": 8, "use_bias": True},
        lora={"adapt.lora.targets": ["query", "key", "value", "gate", "step"]},
        peft={"target_modules": ["in_proj"]},
    ),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM",
        GROUPED
        # With more layers or a small epsilon, transformers' own chunked and token-by-token paths differ by 5e-4.
        | {"rms_norm_eps": 0.1, "full_attention_interval": 2, "head_dim": 16, "mlp_only_layers": [0]}
        | {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 7}
        | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        | {"shared_expert_intermediate_size": 9},
        lora={"adapt.lora.targets": ["attention", "shared"]},
        peft={"target_modules": ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]},
    ),
    "gemma2": Family("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": Family("Gemma3ForCausalLM", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gpt_neox": Family("GPTNeoXForCausalLM", SIZES | {"rotary_pct": 0.5, "rotary_emb_base": 50}),
    "olmo2": Family(
        "Olmo2ForCausalLM", SIZES | {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        GROUPED | {"sliding_window": 5, "partial_rotary_factor": 0.75},
        lora={"adapt.lora.dora": True, "adapt.lora.targets": ["query", "value", "up"]},  # Parts of their matrices.
        peft={"use_dora": True},
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        GROUPED
        | {"tie_word_embeddings": False, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        GROUPED | {"head_dim": 10, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
}


@pytest.fixture(params=FAMILIES)
def family(request, peer):
    """It is saved in the folder `theirs`, with a tokenizer of the words w5 to w49."""
    family = FAMILIES[request.param]
    peer("make", "theirs", family.name, family.settings)
    words = [*SPECIALS, *(f"w{id_}" for id_ in range(len(SPECIALS), VOCAB))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(VOCAB), strict=True)), "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(SPECIALS))
    tokenizer.save("theirs/tokenizer.json")
    roles = ("bos_token", "pad_token", "eos_token", "mask_token", "unk_token")
    Path("theirs/tokenizer_config.json").write_text(json.dumps(dict(zip(roles, SPECIALS, strict=True))))
    return family


def batch(family):
    """Our features and transformers' inputs. The second row is padded."""
    rng = np.random.default_rng(0)
    real = np.arange(LENGTH) < [[LENGTH], [9]]
    ids, target = np.where(real, rng.integers(5, VOCAB, real.shape), 1), rng.integers(5, VOCAB, real.shape)
    theirs = {"input_ids": ids, "attention_mask": real}
    if family.objective == "seq2seq":
        return {"source": ids, "source_padding_mask": real, "inputs": target}, theirs | {"decoder_input_ids": target}
    return {"inputs": ids, "padding_mask": real}, theirs


def our_logits(family, model):
    features = batch(family)[0]
    return np.asarray(jaxformer.load(model).run(features))[features.get("padding_mask", ...)]


def their_logits(peer, family, *folders):
    """Of a model, or of a base with an adapter."""
    features, inputs = batch(family)
    return peer("lora_outputs" if folders[1:] else "outputs", *folders, inputs)[features.get("padding_mask", ...)]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def model_type(folder):
    return json.loads(Path(folder, "config.json").read_text())["model_type"]


def fine_tuned(family, more):
    """The logits of the folder `run`, which must have moved."""
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{id_}" for id_ in rng.integers(5, VOCAB, 7)) for _ in range(60)]
    fields = tiny_fields(write("records.jsonl", ({"text": x, "source": x, "target": x} for x in texts)))
    fields = {path: value for path, value in fields.items() if not path.startswith("model.")}
    fields |= {"model.pretrained": "theirs", "objective.name": family.objective, "optim.schedule": "constant"}
    jaxformer.train(fields | {"train.steps": 2} | more, "run")
    logits = our_logits(family, "run")
    assert np.abs(logits - our_logits(family, "theirs")).max() > 0.01
    return logits


def test_it_comes_in_and_goes_out(peer, family):
    expected = their_logits(peer, family, "theirs")
    assert_close(our_logits(family, "theirs"), expected)
    assert jaxformer.export("theirs", "ours")["model_type"] == model_type("theirs")
    assert_close(their_logits(peer, family, "ours"), expected)


def test_its_greedy_text_is_the_same(peer, family):
    model = jaxformer.load("theirs")
    if family.objective == "masked_lm":
        with pytest.raises(UserError):
            jaxformer.generate(model, "w5")
        return
    prompts = [np.random.default_rng(length).integers(5, VOCAB, length) for length in (3, 11)]
    outputs = generate_from_ids(model, prompts, DecodeConfig(max_new_tokens=12))
    for output, expected in zip(outputs, peer("greedy", "theirs", [x.tolist() for x in prompts], 12), strict=True):
        assert output["tokens"] == expected[: len(output["tokens"])]
    if family.objective == "causal_lm":  # A random model may repeat one token, whatever its cache holds.
        for prompt, output in zip(prompts, outputs, strict=True):
            logits = peer("outputs", "theirs", {"input_ids": np.r_[prompt, output["tokens"]][None]})[0]
            assert_close(output["score"], log_softmax(logits[len(prompt) - 1 : -1], -1).max(-1).mean())
    assert max(len(output["tokens"]) for output in outputs) == 12, "Both ended early. Change a size."


@pytest.mark.sampled(2)
def test_it_fine_tunes_and_goes_out_as_what_it_was(peer, family):
    logits = fine_tuned(family, {})
    assert jaxformer.export("run", "ours")["model_type"] == model_type("theirs")
    assert_close(logits, their_logits(peer, family, "ours"))


@pytest.mark.sampled(2)
def test_it_takes_lora_which_goes_out_merged_and_to_peft(peer, family):
    logits = fine_tuned(family, {"adapt.method": "lora", "adapt.lora.rank": 2} | family.lora)
    jaxformer.export("run", "merged")
    assert_close(logits, their_logits(peer, family, "merged"))
    if family.peft_refusal:
        with pytest.raises(UserError, match=family.peft_refusal):
            jaxformer.export("run", "adapter", adapter=True)
    else:
        jaxformer.export("run", "adapter", adapter=True)
        assert_close(logits, their_logits(peer, family, "theirs", "adapter"))


@pytest.mark.sampled(2)
def test_an_adapter_from_peft_comes_in(peer, family):
    peer("make_lora", "theirs", "adapter", **{"r": 2, "lora_alpha": 2, "target_modules": "all-linear"} | family.peft)
    assert_close(our_logits(family, "adapter"), their_logits(peer, family, "theirs", "adapter"))
