"""Import and export, each alone, against transformers. Batches are padded, and padding is left out of comparisons."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from support import REAL_DATA, config_file, logged, run_json
from tasks import BERT, GPT2, LLAMA, T5, task_fields

import jaxformer
from jaxformer.pretrained.hf import weight_files
from jaxformer.reporting.inspection.attention import attention_maps
from jaxformer.reporting.inspection.data import training_features
from jaxformer.training.inputs import corpus_of
from jaxformer.training.resolve import resolve

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
GROUPED = SIZES | {"num_key_value_heads": 2}
OF_GPT2 = {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "pad_token_id": 1}
OF_DISTILBERT = {"vocab_size": 50, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 24}
OF_T5 = {
    "vocab_size": 50,
    "d_model": 32,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 4,
}
OF_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
OF_MODERNBERT = SIZES | {"local_attention": 7, "pad_token_id": 1}
MODERNBERT_BIASES = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias")
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
STRETCHED = {"original_max_position_embeddings": 32}
THREE = {"num_labels": 3}
TEXTS = ["The capital of France is Paris.", "Naïve cafés in 東京 don't close,  ever!\nReally.", "Yes"]
SECONDS = ["Die Hauptstadt ist Paris.", "No", "It is a much longer text than the first one."]


def close(ours, theirs, real):
    if ours.ndim == 3:
        ours, theirs = ours[real], theirs[real]
    assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max()


def translated(features, model):
    names = {"inputs": "input_ids", "padding_mask": "attention_mask"}
    if "source" in features:
        names = {"source": "input_ids", "source_padding_mask": "attention_mask", "inputs": "decoder_input_ids"}
    if model.config.token_types > 1 and "types" in features:
        names["types"] = "token_type_ids"
    return {theirs: features[ours] for ours, theirs in names.items()}


def pooled(states, real, config):
    if config.head != "embedding":
        return states
    mean = (states * real[..., None]).sum(1) / real.sum(1, keepdims=True)
    return mean / np.linalg.norm(mean, axis=-1, keepdims=True) ** config.unit_embeddings


def check(peer, model, folder, features, **options):
    theirs = peer("outputs", str(folder), translated(features, model), **options)
    close(model.run(features), pooled(theirs, features["padding_mask"], model.config), features["padding_mask"])


def random_batch(model, length=64):
    rng = np.random.default_rng(0)
    real = np.arange(length) < [[length], [9], [1]]
    features = {"inputs": np.where(real, rng.integers(3, 50, real.shape), 1), "padding_mask": real}
    if model.config.family.has_source and model.config.head == "vocabulary":
        return features | {
            "source": rng.integers(3, 50, (3, 40)),
            "source_padding_mask": np.arange(40) < [[5], [40], [2]],
        }
    return features | {"types": rng.integers(max(model.config.token_types, 1), size=real.shape)}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT2LMHeadModel", OF_GPT2),
        ("GPT2LMHeadModel", OF_GPT2 | {"tie_word_embeddings": False, "scale_attn_weights": False, "n_inner": 20}),
        ("GPT2ForSequenceClassification", OF_GPT2 | THREE),
        ("GPT2ForTokenClassification", OF_GPT2 | THREE),
        ("LlamaForCausalLM", GROUPED | {"head_dim": 16, "attention_bias": True, "mlp_bias": True}),
        ("LlamaForCausalLM", GROUPED | {"rope_parameters": LLAMA3 | STRETCHED, "tie_word_embeddings": True}),
        ("LlamaForQuestionAnswering", GROUPED | {"rope_parameters": YARN | STRETCHED, "max_position_embeddings": 128}),
        ("MistralForCausalLM", GROUPED | {"sliding_window": 5}),
        ("Qwen2ForCausalLM", GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("Qwen2ForSequenceClassification", GROUPED | {"num_labels": 1, "pad_token_id": 1}),
        ("MixtralForCausalLM", GROUPED | {"num_local_experts": 4}),
        ("Gemma2ForTokenClassification", GROUPED | THREE | {"head_dim": 6}),
        ("Gemma3TextForSequenceClassification", GROUPED | THREE | {"head_dim": 6, "pad_token_id": 1}),
        ("Gemma3TextModel", GROUPED | {"head_dim": 6}),
        ("GPTNeoXForSequenceClassification", SIZES | THREE | {"pad_token_id": 1}),
        ("GPTNeoXForQuestionAnswering", SIZES),
        ("BertForPreTraining", SIZES),
        ("BertForSequenceClassification", SIZES | THREE),
        ("BertForQuestionAnswering", SIZES | {"hidden_act": "relu"}),
        ("BertModel", SIZES),
        ("RobertaForMaskedLM", SIZES | {"type_vocab_size": 1}),
        ("XLMRobertaForSequenceClassification", SIZES | THREE),
        ("DistilBertForMaskedLM", OF_DISTILBERT | {"sinusoidal_pos_embds": True}),
        ("DistilBertForSequenceClassification", OF_DISTILBERT),
        ("T5ForConditionalGeneration", OF_T5),
        ("T5ForConditionalGeneration", OF_T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        ("T5EncoderModel", OF_T5),
        ("ModernBertForSequenceClassification", OF_MODERNBERT | THREE | {"classifier_pooling": "mean"}),
        ("ModernBertForTokenClassification", OF_MODERNBERT | THREE | {"global_attn_every_n_layers": 1}),
        ("ModernBertForQuestionAnswering", OF_MODERNBERT | dict.fromkeys(MODERNBERT_BIASES, True)),
        ("ModernBertForMaskedLM", OF_MODERNBERT | {"tie_word_embeddings": False, "decoder_bias": False}),
        ("ModernBertModel", OF_MODERNBERT | {"local_rope_theta": 50.0, "hidden_activation": "silu"}),
        ("T5ForTokenClassification", OF_T5 | THREE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.sampled(2)
def test_a_tiny_random_model_comes_in_and_goes_out(peer, name, settings):
    peer("make", "theirs", name, settings)
    model = jaxformer.load("theirs")
    features = random_batch(model)
    check(peer, model, "theirs", features, name=name.replace("PreTraining", "MaskedLM"), spare=None)
    assert (
        jaxformer.export("theirs", "ours")["model_type"]
        == json.loads(Path("theirs/config.json").read_text())["model_type"]
    )
    if "Sequence" in name and model.config.family.causal:  # With no tokenizer, the folder names no padding token.
        features = {key: array[:1] for key, array in features.items()}
    check(peer, model, "ours", features)


@pytest.mark.parametrize(("of_base", "exported"), [(32, 48), (512, 512)])
def test_an_exported_tokenizer_cuts_no_text_that_the_model_or_its_base_takes(of_base, exported):
    jaxformer.train(task_fields("causal_lm") | LLAMA | {"model.max_positions": 32}, "base")
    jaxformer.export("base", "short")
    settings = Path("short/tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model_max_length": of_base}))
    fields = {path: value for path, value in task_fields("causal_lm").items() if not path.startswith("model.")}
    jaxformer.train(fields | {"model.pretrained": "short", "model.max_positions": 48}, "run")
    jaxformer.export("run", "long")
    assert json.loads(Path("long/tokenizer_config.json").read_text())["model_max_length"] == exported


def test_bfloat16_weights_in_several_files(peer, monkeypatch):
    peer("make", "theirs", "LlamaForCausalLM", GROUPED, dtype="bfloat16", shard_size="5KB")
    model = jaxformer.load("theirs")
    check(peer, model, "theirs", random_batch(model))
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 10_000)
    assert "model.safetensors.index.json" in jaxformer.export("theirs", "ours")["files"]
    check(peer, model, "ours", random_batch(model))


@pytest.mark.parametrize(
    ("objective", "fields", "name"),
    [
        ("causal_lm", GPT2, "GPT2LMHeadModel"),
        ("fim", LLAMA | {"tokenizer.kind": "bpe", "tokenizer.vocab_size": 300}, "LlamaForCausalLM"),
        ("classify", LLAMA | {"model.family": "decoder"}, "LlamaForSequenceClassification"),
        ("causal_lm", LLAMA | {"model.window": 5, "tokenizer.kind": "char"}, "MistralForCausalLM"),
        (
            "causal_lm",
            LLAMA | {"model.qkv_bias": True, "model.window": 5, "model.full_attention_every": 2},
            "Qwen2ForCausalLM",
        ),
        ("causal_lm", LLAMA | {"model.num_experts": 4, "model.capacity_factor": None}, "MixtralForCausalLM"),
        ("masked_lm", BERT | {"tokenizer.kind": "wordpiece", "model.tie_embeddings": False}, "BertForMaskedLM"),
        ("classify", BERT | {"tokenizer.kind": "byte_bpe"}, "BertForSequenceClassification"),
        ("tag", BERT | {"model.token_types": 0, "model.norm_eps": 1e-12}, "DistilBertForTokenClassification"),
        ("contrastive", BERT | {"model.unit_embeddings": True, "tokenizer.kind": "word"}, "BertModel"),
        ("span_corruption", T5 | {"model.encoder_layers": 1}, "T5ForConditionalGeneration"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.sampled(6)
def test_a_run_from_scratch_goes_out_with_its_tokenizer(peer, objective, fields, name):
    large = {"model.init": "normal", "model.normal.std": 0.3, "model.num_layers": 2, "model.max_positions": 128}
    if name.startswith("Qwen2"):  # transformers reads any tokenizer of this type with Qwen2's own class.
        opens = {"bos_token": "<|endoftext|>", "add_bos_token": True}
        peer("peer_tokenizers.save", "pieces", "Qwen2Tokenizer", "qwen2", TEXTS, **opens)
        fields = fields | {"tokenizer.kind": "file", "tokenizer.file.path": "pieces"}
    jaxformer.train(task_fields(objective) | large | fields, "run")
    assert jaxformer.export("run", "out")["class"] == name
    run = jaxformer.load("run")
    model = dataclasses.replace(
        run, usage=run.usage._replace(max_tokens=None, source_tokens=None)
    )  # As the peer cuts nothing.
    pairs = SECONDS if objective in ("classify", "span_corruption") else None
    features = model.features(TEXTS, pairs)
    if "source" in features:
        check(peer, model, "out", features)
        assert (
            peer("tokenise", "out", TEXTS[0])["input_ids"]
            == features["source"][0][features["source_padding_mask"][0]].tolist()
        )
    else:
        theirs, real = peer("from_text", "out", TEXTS, pairs)
        assert np.array_equal(real, features["padding_mask"])
        close(model.run(features), pooled(theirs, real, model.config), features["padding_mask"])
    ours = run(TEXTS, pairs)
    close(jaxformer.load("out")(TEXTS, pairs)[..., : ours.shape[-1]], ours, run.features(TEXTS, pairs)["padding_mask"])


@pytest.mark.parametrize("kept", [("rope_parameters",), ("rope_theta", "rope_scaling")])
def test_rotary_settings_are_written_for_old_and_new_readers(peer, kept):
    rotary = {
        "model.rotary.base": 500_000,
        "model.rotary.scaling": "linear",
        "model.rotary.factor": 2,
        "model.init": "fan_in",
    }
    jaxformer.train(task_fields("causal_lm") | LLAMA | rotary, "run")
    jaxformer.export("run", "out")
    settings = json.loads(Path("out/config.json").read_text())
    Path("out/config.json").write_text(json.dumps({k: v for k, v in settings.items() if "rope" not in k or k in kept}))
    model = jaxformer.load("run")
    check(peer, model, "out", random_batch(model))
    assert jaxformer.load("out").config.position == model.config.position


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
        "google/flan-t5-small",
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
@pytest.mark.sampled(3)
def test_a_real_model_comes_in_and_goes_out(peer, name):
    model = jaxformer.load(name)
    seconds = SECONDS if model.config.family.has_source or "bert" in name or "marco" in name else None
    features = model.features(TEXTS, seconds)
    check(peer, model, name, features, spare=None)
    jaxformer.export(name, "out")
    check(peer, model, "out", features)
    pairs = None if model.config.family.causal else seconds
    ours = [
        model.tokenizer.frame(model.tokenizer.encode(a), pairs and model.tokenizer.encode(b))[0].tolist()
        for a, b in zip(TEXTS, SECONDS, strict=True)
    ]
    assert (
        ours == peer("tokenise", name, TEXTS, pairs)["input_ids"] == peer("tokenise", "out", TEXTS, pairs)["input_ids"]
    )
    Path("out/model.safetensors").unlink()


def test_attention_maps_are_those_of_transformers(peer):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = jaxformer.load(name)
    theirs = peer("attentions", name, translated(model.features(TEXTS[0]), model))
    np.testing.assert_allclose(
        [each.weights for each in attention_maps(model, TEXTS[0])], np.concatenate(theirs), atol=1e-5
    )


def their_batch(features, model):
    batch, labels = translated(features, model), np.where(features["weights"] > 0, features["targets"], -100)
    if model.config.head == "sequence":
        return batch | {"labels": labels[:, 0]}
    if "source" in features:  # They make the decoder's inputs themselves, so ours are checked too.
        return {name: batch[name] for name in ("input_ids", "attention_mask")} | {"labels": labels}
    whole = np.c_[features["inputs"][:, :1], features["targets"]]
    return {"input_ids": whole, "labels": np.c_[whole[:, :1], labels]}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        pytest.param(
            "distilbert/distilgpt2",
            {"data.train": f"{REAL_DATA}/wikitext-2-raw/wiki.valid.raw", "data.packing": "none"},
            marks=pytest.mark.results,
        ),
        pytest.param(
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            {"objective.name": "regress", "data.train": f"{REAL_DATA}/sick/SICK_trial.txt", "optim.lr": 2e-5},
            marks=pytest.mark.results,
        ),
        pytest.param(
            "google/flan-t5-small",
            {
                "objective.name": "seq2seq",
                "data.train": f"parallel:{REAL_DATA}/multi30k/val.en+{REAL_DATA}/multi30k/val.de",
            },
            marks=pytest.mark.results,
        ),
    ],
    ids=["decoder", "encoder", "encoder_decoder"],
)
def test_twenty_steps_of_fine_tuning_follow_pytorch(peer, tiny, name, fields, optimised):
    usual = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    usual |= {
        "model.pretrained": name,
        "model.dropout": 0,
        "model.attention_dropout": 0,
        "data.holdout_max_bytes": 2000,
    }
    fields = (
        usual
        | {"optim.lr": 1e-4, "optim.schedule": "constant", "train.steps": 20, "train.batch_size": 4, "data.seq_len": 24}
        | fields
    )
    run_json("train", f"--config={config_file(fields)}", "--workdir=run")  # Apart, so that XLA optimises it.
    model, corpus = jaxformer.load("run"), corpus_of(*resolve(fields))
    batches = [training_features(corpus, 4 * step) for step in range(20)]
    theirs = peer("fine_tune", name, None, [their_batch(each, model) for each in batches], fields["optim.lr"], 0.1)
    ours = list(logged("run", "train/loss").values())
    print("largest difference:", np.abs(np.subtract(ours, theirs)).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)
    jaxformer.export("run", "out")
    check(peer, model, "out", batches[0])
    for large in (*Path().rglob("*.safetensors"), *Path().rglob("d/*")):
        large.unlink()
