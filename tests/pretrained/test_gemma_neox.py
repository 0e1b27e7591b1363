"""Gemma and GPT-NeoX beyond what test_families.py asks of every family: the hub's spellings, and the real Pythia."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file
from support import tiny_fields
from tasks import LLAMA, task_fields, write

import jaxformer
from jaxformer import UserError
from jaxformer.core.errors import warn_once
from jaxformer.models.fields import model_config
from jaxformer.pretrained.hf.hf_model import hf_model_of
from jaxformer.pretrained.hf.importing import under_model

SIZES = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 3, "num_attention_heads": 3}
GEMMA = SIZES | {"num_key_value_heads": 1, "head_dim": 10, "sliding_window": 5, "query_pre_attn_scalar": 7}
LINEAR = {"rope_type": "linear", "factor": 8.0}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
IDS = np.random.default_rng(0).integers(5, 50, (2, 24))
SLIDING, FULL = "sliding_attention", "full_attention"


def read(model_type, hf_config, **changes):
    return model_config(under_model(hf_model_of(model_type).read(hf_config) | changes), "vocabulary")


def assert_same_logits(peer, ours, *theirs):
    expected = peer("lora_outputs" if theirs[1:] else "outputs", *theirs, {"input_ids": IDS})
    np.testing.assert_allclose(jaxformer.load(ours).run({"inputs": IDS}), expected, rtol=0, atol=1e-4)


def with_words(folder, spare=()):
    """Gives the folder a tokenizer of 50 tokens and these. Returns the fields that fine-tune its model."""
    words = ["<pad>", "<eos>", "<bos>", *(f"w{id_}" for id_ in range(3, 50))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([*words[:3], *spare])
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))
    rows = np.random.default_rng(0).choice(words[3:], (60, 7))
    fields = tiny_fields(write("records.jsonl", ({"text": " ".join(row)} for row in rows)))
    fields = {path: value for path, value in fields.items() if not path.startswith("model.")}
    return fields | {"model.pretrained": folder, "train.steps": 2, "optim.schedule": "constant"}


@pytest.mark.parametrize("depth", [34, 7])
def test_gemma_3_stretches_only_every_sixth_layer_at_any_depth_and_beside_the_users_overrides(depth):
    text = {"num_hidden_layers": 34, "sliding_window": 1024, "rope_scaling": LINEAR}
    model = read("gemma3", {"text_config": text}, num_layers=depth, layer_overrides={"0": {"attention_dropout": 0.1}})
    found = [(layer.window, layer.position.base, layer.position.factor) for layer in model.layers]
    assert found == (([(1024, 1e4, 1)] * 5 + [(None, 1e6, 8)]) * 6)[:depth]


@pytest.mark.parametrize(
    ("model_type", "hf_config", "named"),
    [
        ("gemma2", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("gemma2", {"sliding_window_pattern": 6}, "sliding_window_pattern"),
        ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": LINEAR}, "rope_parameters"),
        ("gemma3_text", {"rope_parameters": {SLIDING: LINEAR}}, "sliding_attention layers rope_type"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("gpt_neox", {"attention_bias": False}, "attention_bias"),
        ("gpt_neox", {"rotary_pct": 0.5, "rope_parameters": {"partial_rotary_factor": 1}}, "partial_rotary_factor"),
    ],
)
def test_what_we_would_compute_otherwise_is_refused_by_name(model_type, hf_config, named):
    with pytest.raises(UserError, match=named):
        read(model_type, hf_config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "name", "old"),
    [
        ("gemma2", "Gemma2Config", {}),
        ("gemma2", "Gemma2Config", {"hidden_act": "gelu", "rope_theta": 50.0, "sliding_window_size": 9}),
        ("gemma3_text", "Gemma3TextConfig", {}),
        ("gemma3_text", "Gemma3TextConfig", {"sliding_window_pattern": 4, "rope_local_base_freq": 20}),
        ("gemma3_text", "Gemma3TextConfig", {"rope_theta": 50.0, "rope_scaling": LINEAR}),
        ("gemma3", "Gemma3Config", {"text_config": {"rope_scaling": LINEAR, "num_hidden_layers": 34}}),
        ("gpt_neox", "GPTNeoXConfig", {}),
        ("gpt_neox", "GPTNeoXConfig", {"rotary_pct": 0.5, "rotary_emb_base": 50, "rope_scaling": LINEAR}),
    ],
)
def test_absent_keys_and_older_spellings_mean_what_they_do_to_transformers(peer, model_type, name, old):
    assert read(model_type, old) == read(model_type, peer("peer_gemma.settings", name, old))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPTNeoXForCausalLM", SIZES | {"use_parallel_residual": False, "tie_word_embeddings": True}),
        ("Gemma2ForCausalLM", GEMMA | {"layer_types": [FULL, SLIDING, SLIDING], "tie_word_embeddings": False}),
        ("Gemma3ForCausalLM", GEMMA | {"layer_types": [FULL, SLIDING, FULL], "query_pre_attn_scalar": 10}),
    ],
    ids=["sequential", "gemma2_irregular", "gemma3_irregular"],
)
def test_a_variant_comes_in_from_bfloat16_and_goes_out_with_every_bit(peer, name, settings):
    peer("make", "theirs", name, settings, dtype="bfloat16")
    assert_same_logits(peer, "theirs", "theirs")
    jaxformer.export("theirs", "ours")
    assert_same_logits(peer, "theirs", "ours")
    theirs, ours = (load_file(f"{folder}/model.safetensors") for folder in ("theirs", "ours"))
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[key], theirs[key].astype(np.float32)) for key in ours)


@pytest.mark.slow
def test_the_text_model_of_a_gemma_3_that_sees_images(peer, caplog):
    text = GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR}
    peer("make", "theirs", "Gemma3ForConditionalGeneration", {"text_config": text, "vision_config": VISION})
    fields = with_words("theirs") | {"adapt.method": "lora", "adapt.lora.rank": 2}
    warn_once.cache_clear()
    assert_same_logits(peer, "theirs", "theirs")
    assert "image encoder is left out" in caplog.text
    jaxformer.train(fields, "run")
    assert jaxformer.export("run", "merged")["class"] == "Gemma3ForCausalLM"
    assert_same_logits(peer, "run", "merged")
    jaxformer.export("run", "adapter", adapter=True)
    assert_same_logits(peer, "run", "theirs", "adapter")
    assert_same_logits(peer, "adapter", "theirs", "adapter")


@pytest.mark.slow
def test_a_small_gemma_3_fine_tunes_though_its_image_token_has_no_embedding(peer):
    peer("make", "theirs", "Gemma3ForCausalLM", GEMMA)
    jaxformer.train(with_words("theirs", ["<image_soft_token>"]), "run")
    jaxformer.export("run", "ours")
    assert_same_logits(peer, "run", "ours")


@pytest.mark.slow
def test_a_run_from_scratch_goes_out_as_gemma_3_for_old_and_new_readers(peer):
    fields = {"norm": "zero_centered_rmsnorm", "norm_placement": "sandwich", "scale_embeddings": True, "qk_norm": True}
    fields |= {"num_layers": 2, "window": 5, "full_attention_every": 2, "local_rotary_base": 20.0, "init": "fan_in"}
    fields |= {"rotary.scaling": "linear", "rotary.factor": 4.0}
    jaxformer.train(task_fields("causal_lm") | LLAMA | under_model(fields), "run")
    assert jaxformer.export("run", "out")["class"] == "Gemma3ForCausalLM"
    settings = json.loads(Path("out/config.json").read_text())
    new, old = ("layer_types", "rope_parameters"), ("rope_theta", "rope_local_base_freq", "rope_scaling")
    for unread in (new, (*old, "sliding_window_pattern")):
        Path("out/config.json").write_text(json.dumps({key: x for key, x in settings.items() if key not in unread}))
        assert_same_logits(peer, "run", "out")


@pytest.mark.slow
def test_pythia_from_raw_text(peer):
    """Its logits are above 1,000, where float32's steps exceed 1e-4. So the reference is float64."""
    name, texts = "EleutherAI/pythia-70m", ["The capital of France is", "Naïve cafés in 東京 don't close,  ever!\nSo"]
    model = jaxformer.load(name)
    jaxformer.export(name, "out")
    ids = [model.tokenizer.encode(text).tolist() for text in texts]
    assert ids == peer("tokenise", name, texts)["input_ids"] == peer("tokenise", "out", texts)["input_ids"]

    exact = np.concatenate(peer("peer_gemma.in_float64", name, ids))
    ours = np.concatenate([model.run({"inputs": np.array([row])})[0] for row in ids])
    theirs, exported = (
        np.concatenate([peer("outputs", folder, {"input_ids": np.array([row])}, spare=None)[0] for row in ids])
        for folder in (name, "out")
    )
    np.testing.assert_array_equal(exported, theirs)
    our_error, their_error = (np.abs(logits - exact) for logits in (ours, theirs))
    print(f"Largest logit {np.abs(exact).max():.0f}; between the libraries {np.abs(ours - theirs).max():.2g}")
    print("Largest and mean error:", *(f"{x.max():.2g} {x.mean():.2g};" for x in (our_error, their_error)))
    assert our_error.mean() <= 2 * their_error.mean()
    assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max()

    written = [output["tokens"] for output in jaxformer.generate(model, texts, max_new_tokens=20)["outputs"]]
    assert written == peer("generate", name, texts, max_new_tokens=20)
    assert written == peer("generate", "out", texts, max_new_tokens=20)
    Path("out/model.safetensors").unlink()
