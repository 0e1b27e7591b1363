"""Models that transformers' Trainer or trl trained and saved come in, and go out whole."""

import json
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from pretrained import test_parity as parity
from pretrained.test_encoders import OF_CNN, changed, files, make_dino, tuning  # noqa: F401
from pretrained.test_families import FAMILIES, GROUPED, SIZES, SPECIALS, TOKENS, assert_close
from pretrained.test_gemma_neox import VISION
from pretrained.test_senses import STACK, TOWER
from scipy.special import expit, softmax
from tasks import write

import jaxformer
from jaxformer.core import registry
from jaxformer.pretrained.hf.common_keys import COMMON_KEYS, FIXED_KEYS
from jaxformer.pretrained.hf.decoding import read_decoding
from jaxformer.pretrained.hf.keys import GENERATION
from jaxformer.pretrained.opening import open_model
from jaxformer.tokenization.tokenizer import IMAGE

pytestmark = pytest.mark.slow

TEXTS, TARGETS = ["the cat sees a dog", "no"], ["a dog", "yes it is"]
LABELS = {"id2label": {0: "bad", 1: "fair", 2: "good"}}
SETTINGS = {name: family.settings for name, family in FAMILIES.items()}
SETTINGS |= dict.fromkeys(("bert", "roberta", "xlm-roberta"), SIZES)
SETTINGS |= dict.fromkeys(("llama", "mistral", "qwen2"), GROUPED) | {"mixtral": GROUPED | {"num_local_experts": 3}}
SETTINGS |= {"gpt2": parity.OF_GPT2 | TOKENS, "distilbert": parity.OF_DISTILBERT | TOKENS}
SETTINGS |= {"t5": parity.OF_T5 | TOKENS | {"decoder_start_token_id": 1}}


def classes():
    """For each type of text model, its first class with each head."""
    for model_type in SETTINGS:
        first = {head: name for name, head in reversed(registry.options("hf_model")[model_type].classes.items())}
        yield from (pytest.param(model_type, name, id=name) for name in first.values())


def make(peer, model_type, name, closes=None, pad="<pad>", **more):
    """The folder `fresh`, with a tokenizer of letters. That of a lone decoder closes no text, unless it is asked to."""
    peer("make", "fresh", name, SETTINGS.get(model_type, {}) | more)
    letters = {token: id_ for id_, token in enumerate((*SPECIALS, "Ġ", *string.ascii_lowercase))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIALS))
    family = registry.options("hf_model")[model_type].fixed_fields["family"]
    template = "$A </s>" if model_type == "t5" else "<s> $A </s>" if closes or family != "decoder" else "<s> $A"
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 0), ("</s>", 2)])
    tokenizer.save("fresh/tokenizer.json")
    settings = dict(zip(("bos_token", "pad_token", "eos_token", "mask_token", "unk_token"), SPECIALS, strict=True))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": pad}
    Path("fresh/tokenizer_config.json").write_text(json.dumps(settings))


def read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def check_both_ways(peer):
    """The folder `theirs` gives their outputs here, and its export `ours` gives them there."""
    model = jaxformer.load("theirs")
    targets = TARGETS if model.is_autoregressive and model.config.family.has_source else None
    jaxformer.export("theirs", "ours")
    expected, exported = (peer("peer_saved.each_from_text", folder, TEXTS, targets) for folder in ("theirs", "ours"))
    for ours, theirs, again in zip(model(TEXTS, targets), expected, exported, strict=True):
        assert_close(again, theirs)
        if model.config.head == "embedding":
            theirs = theirs.mean(0)
        assert_close(ours[: len(theirs)], theirs)
    for key in ("id2label", "problem_type") if model.config.head in ("sequence", "token") else ():
        assert read("ours").get(key) == read("theirs").get(key)
    return model


@pytest.mark.parametrize(("model_type", "name"), list(classes()))
@pytest.mark.sampled(4)
def test_what_trainer_saved_comes_in_and_goes_out(peer, model_type, name):
    spread = {"t5": {}, "bart": {"init_std": 0.05}}.get(model_type, {"initializer_range": 0.05})
    make(peer, model_type, name, **spread, **LABELS if "Classification" in name else {})
    if model_type == "bart":  # As the published ones do. Without it, our targets do not open with <s>.
        changed(f"fresh/{GENERATION}", {"forced_bos_token_id": 0})
    peer("peer_saved.with_trainer", "fresh", "theirs")
    check_both_ways(peer)
    assert spread.items() <= read("ours").items()


def test_every_type_of_text_model_is_among_the_cases():
    known = {name for name, kind in registry.options("hf_model").items() if registry.is_builtin(kind)}
    assert known - SETTINGS.keys() == {"vit", "dinov2", "clip", "idefics3", "gemma3", "whisper"}


@pytest.mark.parametrize(
    ("method", "model_type", "name", "more"),
    [
        ("SFT", "llama", "LlamaForCausalLM", {"pad": None}),
        ("DPO", "qwen3", "Qwen3ForCausalLM", {}),
        ("Reward", "llama", "LlamaForSequenceClassification", {"num_labels": 1}),
        # Its padding becomes the end token, so transformers reads the token before the one that closes a text.
        ("Reward", "llama", "LlamaForSequenceClassification", {"num_labels": 1, "pad": None, "closes": True}),
    ],
)
def test_what_trl_saved_comes_in_and_goes_out(peer, method, model_type, name, more):
    make(peer, model_type, name, **more)
    peer("peer_saved.with_trl", "fresh", "theirs", method)
    model = check_both_ways(peer)
    if method == "Reward":
        assert_close(peer("from_text", "ours", TEXTS)[0], model(TEXTS))


@pytest.mark.parametrize(
    ("settings", "labels", "squash"),
    [
        (LABELS, [0, 2], lambda logits: softmax(logits, -1)),
        (LABELS, [[1.0, 0, 1], [0, 0, 1]], expit),
        ({"id2label": {0: "spam"}, "problem_type": "multi_label_classification"}, [[1.0], [0]], expit),
        ({"id2label": {0: "stars"}}, [0.5, 3], lambda score: score),
    ],
    ids=["single_label", "multi_label", "one_of_many", "regression"],
)
def test_the_problem_type_that_training_set_holds_both_ways(peer, settings, labels, squash):
    make(peer, "bert", "BertForSequenceClassification", **settings)
    peer("peer_saved.with_trainer", "fresh", "theirs", np.array(labels))
    model = check_both_ways(peer)
    assert model.config.multi_label == (squash is expit)
    found = peer("peer_saved.classified", "ours", TEXTS)
    assert_close(squash(model(TEXTS)), [[row[name] for name in settings["id2label"].values()] for row in found])


def test_a_regression_of_ours_is_not_put_through_a_sigmoid(peer):
    make(peer, "bert", "BertForMaskedLM")
    data = write("scores.jsonl", ({"text": "a" * (n % 7) + " b" * (n // 7), "label": n / 9} for n in range(1, 60)))
    jaxformer.train(tuning("fresh", "regress", data) | {"train.steps": 1, "data.seq_len": 32}, "run")
    jaxformer.export("run", "ours")
    found = peer("peer_saved.classified", "ours", TEXTS)
    model = jaxformer.load("run")
    assert_close(model(TEXTS), [[row["LABEL_0"]] for row in found])
    assert_close(model(TEXTS, TARGETS)[:, 0], peer("peer_sentence.scores", "ours", TEXTS, TARGETS))


@pytest.mark.parametrize(("model_type", "name"), [("bert", "BertForMaskedLM"), ("llama", "LlamaForCausalLM")])
def test_pipeline_cuts_a_long_text_where_training_did(peer, model_type, name):
    make(peer, model_type, name)
    data = write("texts.jsonl", ({"text": "a" * (n % 7) + " b" * (n // 7), "label": "xy"[n % 2]} for n in range(1, 60)))
    jaxformer.train(tuning("fresh", "classify", data) | {"train.steps": 1, "data.seq_len": 12}, "run")
    jaxformer.export("run", "ours")
    found = peer("peer_saved.classified", "ours", TEXTS, truncation=True)
    assert_close(softmax(jaxformer.load("run")(TEXTS), -1), [[row["x"], row["y"]] for row in found])


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_classifier_keeps_the_length_limit_of_its_tokenizer(peer, side):
    make(peer, "bert", "BertForSequenceClassification", **LABELS)
    changed("fresh/tokenizer_config.json", {"model_max_length": 9, "truncation_side": side})
    peer("peer_saved.with_trainer", "fresh", "theirs")
    jaxformer.export("theirs", "ours")
    for folder in ("theirs", "ours"):
        found = peer("peer_saved.classified", folder, TEXTS, truncation=True)
        expected = [[row[label] for label in LABELS["id2label"].values()] for row in found]
        assert_close(softmax(jaxformer.load("theirs")(TEXTS), -1), expected)


def test_a_classifiers_adapter_keeps_its_length_limit_both_ways(peer):
    make(peer, "bert", "BertForSequenceClassification", **LABELS)
    write("rows.jsonl", [{"text": f"{text} {n}", "label": ["a", "b"][n % 2]} for n in range(20) for text in TEXTS])
    fields = {"objective.name": "classify", "model.pretrained": "fresh", "adapt.method": "lora", "mesh.data": 1}
    jaxformer.train(fields | {"data.train": ["rows.jsonl"], "data.seq_len": 9, "train.steps": 1}, "run")
    jaxformer.export("run", "adapter", adapter=True)
    assert json.loads(Path("adapter/tokenizer_config.json").read_text())["model_max_length"] == 9
    assert_close(jaxformer.load("adapter")(TEXTS), jaxformer.load("run")(TEXTS))
    peer("make_lora", "fresh", "theirs", "BertForSequenceClassification", r=2, task_type="SEQ_CLS")
    assert "tokenizer.json" in jaxformer.export("theirs", "again", adapter=True)["files"]
    assert open_model("again").tokenizer_model == open_model("fresh").tokenizer_model
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path("adapter", name), "theirs")
    assert jaxformer.load("theirs").features(" ".join(TEXTS))["padding_mask"].sum() == 9


def lora_on_bfloat16(objective, rows, **more):
    """Trains `run` on `fresh`, which transformers would load in bfloat16, and exports it as `adapter`."""
    changed("fresh/config.json", {"dtype": "bfloat16"})
    fields = {"objective.name": objective, "model.pretrained": "fresh", "adapt.method": "lora", "mesh.data": 1}
    fields |= {"data.train": [write("rows.jsonl", rows)], "train.steps": 1, "optim.lr": 0.05}
    jaxformer.train(fields | more, "run")
    assert jaxformer.export("run", "adapter", adapter=True)["code"] in Path("adapter/README.md").read_text()


@pytest.mark.parametrize(
    ("model_type", "name", "more"),
    [
        ("bert", "BertForSequenceClassification", {"problem_type": "multi_label_classification", "num_labels": 2}),
        ("llama", "LlamaForCausalLM", {"closes": True, "pad": "</s>"}),  # It needs another token to pad with.
    ],
    ids=["other_labels", "decoder"],
)
def test_an_adapters_readme_loads_a_classifier_with_its_labels(peer, model_type, name, more):
    make(peer, model_type, name, **more)
    labels = ["it's", "b", "c"]
    rows = [{"text": f"{'a' * n} {text}", "label": labels[n % 3]} for n in range(12) for text in TEXTS]
    lora_on_bfloat16("classify", rows, **{"data.seq_len": 9, "model.multi_label": False})
    model, texts = jaxformer.load("run"), ["a", *TEXTS]
    logits, classified = peer("peer_peft.as_readme_says", "adapter", texts)
    assert_close(ours := model(texts), logits)
    assert [each["label"] for each in classified] == [model.labels[place] for place in ours.argmax(-1)]
    assert_close([each["score"] for each in classified], softmax(ours, -1).max(-1))


def test_an_adapters_readme_loads_a_chat_model_with_its_template_and_end_tokens(peer):
    make(peer, "llama", "LlamaForCausalLM")
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}<mask>{% endfor %}"
    changed("fresh/tokenizer_config.json", {"chat_template": template + "{{ 'assistant ' * add_generation_prompt }}"})
    lora_on_bfloat16("sft", [{"prompt": "a" * n, "response": "b"} for n in range(1, 12)], **{"data.seq_len": 32})
    model, chat = jaxformer.load("run"), [{"role": "user", "content": "cat"}]
    ids, logits, ends = peer("peer_peft.as_readme_says", "adapter", chat=chat)
    assert model.text.decode(ids[0]) == "user cat<mask>assistant "
    assert_close(model.run({"inputs": ids.astype(np.int32)}), logits)
    assert {SPECIALS.index("</s>"), SPECIALS.index("<mask>")} <= set(ends)
    assert open_model("adapter").fields.get("tokenizer.chat_template") is None  # That would replace named templates.
    jaxformer.export("fresh", "plain")
    assert read("plain", GENERATION)["eos_token_id"] == read("plain")["eos_token_id"]


def test_a_decoder_that_is_not_causal_sees_both_ways(peer):
    make(peer, "llama", "LlamaForTokenClassification", is_causal=False, unsloth_version="2025.3.19", **LABELS)
    peer("peer_saved.with_trainer", "fresh", "theirs")
    logits = check_both_ways(peer)(["a cat", "a dog"])
    assert np.abs(logits[0, 1] - logits[1, 1]).max() > 0.01
    peer("make_lora", "theirs", "adapter", r=2, target_modules=["q_proj"])
    adapted = jaxformer.load("adapter")
    ids = adapted.features("a cat")["inputs"]
    assert_close(adapted("a cat"), peer("lora_outputs", "theirs", "adapter", {"input_ids": ids}))


@pytest.mark.parametrize(
    ("model_type", "name", "objective", "generation"),
    [
        ("llama", "LlamaForCausalLM", "causal_lm", {"do_sample": True, "top_p": 0.9, "eos_token_id": [2, 3]}),
        ("t5", "T5ForConditionalGeneration", "seq2seq", {"num_beams": 3, "bad_words_ids": [[7]], "max_length": 9}),
        ("bart", "BartForConditionalGeneration", "seq2seq", OF_CNN),
    ],
    ids=["llama", "t5", "bart"],
)
def test_generation_settings_go_out_also_after_fine_tuning(peer, model_type, name, objective, generation):
    make(peer, model_type, name)
    changed(f"fresh/{GENERATION}", generation | {"_from_model_config": False})
    peer("peer_saved.with_trainer", "fresh", "theirs")
    texts = ["a" * (n % 7) + " b" * (n // 7) for n in range(1, 60)]
    data = write("texts.jsonl", ({"text": x, "source": x, "target": x} for x in texts))
    jaxformer.train(tuning("theirs", objective, data) | {"train.steps": 1}, "run")

    def settings(folder):
        found = peer("peer_saved.generation_settings", folder)
        found["eos_token_id"] = np.ravel(found["eos_token_id"]).tolist()
        return {key: x for key, x in found.items() if key not in ("transformers_version", "_from_model_config")}

    assert generation.items() <= (expected := settings("theirs")).items()
    for model in ("theirs", "run"):
        jaxformer.export(model, f"{model}_out")
        assert settings(f"{model}_out") == expected


@pytest.mark.parametrize("name", ["ViTForImageClassification", "Dinov2ForImageClassification"])
def test_an_image_classifier_that_trainer_saved(peer, files, name):  # noqa: F811
    twins = {"id2label": {0: "crane", 1: "crane", 2: "owl"}}
    if is_vit := name.startswith("ViT"):
        peer("make", "dino", name, TOWER | twins)
        peer("processor", "dino", "ViTImageProcessorPil", size={"height": 16, "width": 16})
    else:
        make_dino(peer, name, twins)
    labels = np.eye(3, dtype=np.float32) if is_vit else np.arange(3)
    peer("peer_saved.with_trainer_on", "dino", "theirs", {"labels": labels}, files)
    shutil.copy("dino/preprocessor_config.json", "theirs")
    model, expected = jaxformer.load("theirs"), peer("of_images", "theirs", files)
    assert model.config.multi_label == is_vit
    assert_close(model(images=files), expected)
    jaxformer.export("theirs", "ours")
    assert_close(peer("of_images", "ours", files), expected)
    assert all(read("ours")[key] == read("theirs")[key] for key in ("id2label", "problem_type"))


def test_a_clip_that_trainer_saved(peer, files):  # noqa: F811
    text = STACK | {"vocab_size": 30, "max_position_embeddings": 8, "eos_token_id": 29}
    peer("make", "fresh", "CLIPModel", {"text_config": text, "vision_config": TOWER, "projection_dim": 6})
    peer("processor", "fresh", "CLIPImageProcessorPil", size={"shortest_edge": 16}, crop_size=16)
    ids = np.array([[1, 5, 6, 29], [1, 9, 8, 29]])
    peer("peer_saved.with_trainer_on", "fresh", "theirs", {"input_ids": ids}, files[:2])
    shutil.copy("fresh/preprocessor_config.json", "theirs")
    jaxformer.export("theirs", "ours")
    model = jaxformer.load("theirs")
    ours = model(images=files) @ model.run({"inputs": ids}).T * np.exp(np.asarray(model.params["logit_scale"]))
    for folder in ("theirs", "ours"):
        assert_close(ours, peer("of_images", folder, files, {"input_ids": ids}))


def test_an_idefics3_that_trainer_saved(peer, files):  # noqa: F811
    text = STACK | TOKENS | {"model_type": "llama", "vocab_size": 32, "num_key_value_heads": 1}
    settings = {"text_config": text, "vision_config": TOWER, "scale_factor": 2, "image_token_id": 31}
    peer("make", "fresh", "Idefics3ForConditionalGeneration", settings | {"pad_token_id": 1})
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": False}
    peer("processor", "fresh", "Idefics3ImageProcessorPil", **sizes)
    ids = np.array([[0, 31, 31, 31, 31, 5, 6], [0, 7, 31, 31, 31, 31, 8]])
    pixels = np.random.default_rng(0).normal(size=(2, 1, 3, 16, 16)).astype(np.float32)
    inputs = {"input_ids": ids, "pixel_values": pixels}
    peer("peer_saved.with_trainer_on", "fresh", "theirs", inputs | {"labels": ids})
    shutil.copy("fresh/preprocessor_config.json", "theirs")
    jaxformer.export("theirs", "ours")
    ours = jaxformer.load("theirs").run(
        {"inputs": np.where(ids == 31, IMAGE, ids), "pixels": np.moveaxis(pixels, 2, -1)}
    )
    for folder in ("theirs", "ours"):
        assert_close(ours, peer("outputs", folder, inputs))


@pytest.mark.parametrize("name", ["Gemma3ForConditionalGeneration", "Gemma3ForSequenceClassification"])
def test_a_gemma_3_that_sees_images_and_that_trainer_saved(peer, name):
    text = SETTINGS["gemma3_text"] | {"final_logit_softcapping": None}
    make(peer, "gemma3", name, text_config=text, vision_config=VISION, **LABELS if "Classification" in name else {})
    peer("peer_saved.with_trainer", "fresh", "theirs")
    check_both_ways(peer)


def test_a_whisper_that_trainer_saved(peer):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
    sizes |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")} | TOKENS | {"decoder_start_token_id": 3}
    peer("make", "fresh", "WhisperForConditionalGeneration", sizes | {"begin_suppress_tokens": [5]})
    generation = {"language": "Hindi", "task": "transcribe", "num_beams": 2, "max_length": 9}
    changed(f"fresh/{GENERATION}", generation | {"_from_model_config": False})
    frames, ids = np.random.default_rng(0).normal(size=(2, 80, 100)).astype(np.float32), np.array([[3, 6], [3, 7]])
    peer("peer_saved.with_trainer_on", "fresh", "theirs", {"input_features": frames, "labels": ids})
    jaxformer.export("theirs", "ours")
    ours = jaxformer.load("theirs").run({"inputs": ids, "frames": frames.swapaxes(1, 2)})
    for folder in ("theirs", "ours"):
        assert_close(ours, peer("outputs", folder, {"input_features": frames, "decoder_input_ids": ids}))
    assert {"language": "<|hi|>", "num_beams": 2, "max_length": 9}.items() <= read("ours", GENERATION).items()


def test_every_key_that_transformers_has_for_all_models_is_known(peer):
    of_config, defaults = peer("peer_saved.common_keys")
    assert not {*of_config, *defaults} - COMMON_KEYS - FIXED_KEYS.keys()
    assert read_decoding({GENERATION: defaults})["beams"] == 1


def test_an_adapter_keeps_its_several_labels(peer):
    make(peer, "bert", "BertForMaskedLM")
    texts = ["a" * (n % 7) + " b" * (n // 7) for n in range(1, 60)]
    data = write("texts.jsonl", ({"text": x, "label": ["x", "y", "z"][: 1 + len(x) % 3]} for x in texts))
    fields = {"train.steps": 1, "adapt.method": "lora", "model.multi_label": True}
    jaxformer.train(tuning("fresh", "classify", data) | fields, "run")
    jaxformer.export("run", "adapter", adapter=True)
    jaxformer.export("adapter", "ours")
    assert read("ours")["problem_type"] == "multi_label_classification"
