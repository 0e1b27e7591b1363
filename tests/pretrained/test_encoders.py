"""What BART, DINOv2 and ModernBERT have beyond the tests of every family, and their real weights."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax
from signals import picture
from support import REAL_DATA, tiny_fields
from tasks import write

import jaxformer
from jaxformer import UserError
from jaxformer.inference.scoring import likelihoods
from jaxformer.reporting.inspection.data import training_features
from jaxformer.training.inputs import corpus_of
from jaxformer.training.resolve import resolve

pytestmark = pytest.mark.slow

BART = {"vocab_size": 50, "d_model": 24, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 32}
BART |= {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in (("attention_heads", 3), ("ffn_dim", 20))}
OF_CNN = {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "num_beams": 4, "length_penalty": 2.0}
OF_CNN |= {"early_stopping": True, "no_repeat_ngram_size": 2, "min_length": 6, "max_length": 14}
STACK = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
DINO = STACK | {"image_size": 28, "patch_size": 4, "mlp_ratio": 2}
MODERN = STACK | {"vocab_size": 50, "intermediate_size": 20, "local_attention": 6, "pad_token_id": 1}
TEXTS = ["The capital of France is Paris.", "Naïve cafés in 東京 don't close,  ever!\nReally. " * 9]
CNN = "facebook/bart-large-cnn"
ARTICLE = (
    "The town council voted on Tuesday to rebuild the footbridge over the Arle, which a flood swept away in March. The"
    " new bridge will cost 1.2 million pounds and should open next summer. Until then, children from the east bank face"
    " a walk of three miles to school, and shopkeepers say that trade has fallen by a third. The mayor, Ann Holt, said"
    " that a ferry would run in the mornings. Two councillors voted against the plan, and called it too expensive."
)


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def with_words(folder):
    words = ["<s>", "<pad>", "</s>", "<mask>", "<unk>", *(f"w{id_}" for id_ in range(5, 50))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(50), strict=True)), "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:5])
    tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(f"{folder}/tokenizer.json")


def as_text(ids):
    return " ".join(f"w{id_}" for id_ in ids)


def changed(file, keys):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | keys))


def tuning(base, objective, data):
    fields = {path: value for path, value in tiny_fields(data).items() if not path.startswith("model.")}
    return fields | {"model.pretrained": base, "objective.name": objective, "optim.schedule": "constant"}


def with_forced(result):
    return [output["forced"] + output["tokens"] for output in result["outputs"]]


@pytest.fixture
def bart(peer):
    peer("peer_encoders.make_bart", "bart", BART, OF_CNN)
    with_words("bart")


def test_bart_generates_under_its_own_settings_as_transformers_does(peer, bart):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(5, 50, length).tolist() for length in rng.integers(2, 14, 16)]
    cases = [
        ({}, {}),
        ({"beams": 1}, {"num_beams": 1}),
        ({"early_stopping": False}, {"early_stopping": False}),
        ({"max_new_tokens": 3}, {"max_length": 5}),
        ({"min_new_tokens": 0, "length_penalty": 0.7}, {"min_length": 0, "length_penalty": 0.7}),
    ]
    framed, model = [[0, *ids, 2] for ids in prompts], jaxformer.load("bart")
    theirs = peer("peer_encoders.generated", "bart", framed, [options for _, options in cases])
    assert len(set(map(repr, theirs))) == len(cases), "A setting makes no difference. Change the model."
    for (settings, _), expected in zip(cases, theirs, strict=True):
        result = jaxformer.generate(model, list(map(as_text, prompts)), **settings)
        assert with_forced(result) == expected, settings
        most = settings.get("max_new_tokens", 12)
        assert all((each["stop_reason"] == "length") == (len(each["tokens"]) == most) for each in result["outputs"])
    jaxformer.export("bart", "out")
    assert peer("peer_encoders.generated", "out", framed, [{}]) == theirs[:1]


def test_barts_targets_open_with_its_first_token_in_training_and_in_scoring(peer, bart):
    data = write(
        "pairs.jsonl", ({"source": as_text([5, a, b]), "target": "w7 w8"} for a in range(5, 13) for b in (5, 6))
    )
    features = training_features(corpus_of(*resolve(tuning("bart", "seq2seq", data))), 0)
    assert features["inputs"][0, :4].tolist() == [2, 0, 7, 8]
    assert features["targets"][0][features["weights"][0] > 0].tolist() == [0, 7, 8, 2]
    inputs = {"input_ids": np.array([[0, 5, 2]]), "decoder_input_ids": np.array([[2, 0, 7]])}
    expected = log_softmax(peer("outputs", "bart", inputs)[0], -1)[[1, 2], [7, 8]]
    assert_close(likelihoods(jaxformer.load("bart"), [([0, 5, 2], [7, 8])], 1)[0].log_probabilities, expected)


def test_a_bart_that_forces_no_first_token_is_trained_as_transformers_trains_it(peer):
    peer("peer_encoders.make_bart", "bart", BART, {"max_length": 8})
    with_words("bart")
    Path("bart/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    data = write("pairs.jsonl", [{"source": "w5 w6", "target": "w7 w8"}] * 8)
    fields = tuning("bart", "seq2seq", data) | {"data.eval": data, "train.steps": 1, "optim.lr": 1e-9}
    loss = jaxformer.train(fields, "run")["metrics"]["eval/loss"]
    assert loss == pytest.approx(peer("peer_encoders.loss_of", "bart", "w5 w6", "w7 w8"), abs=1e-4)
    jaxformer.export("run", "out")
    [theirs] = peer("peer_encoders.generated", "out", [[0, 5, 6, 2]], [{"forced_eos_token_id": None}])
    assert with_forced(jaxformer.generate("run", "w5 w6", max_new_tokens=6)) == theirs

    base = jaxformer.load("bart")  # It may write <s> unforced, which is no part of its text.
    params = base.params | {"readout_bias": 100 * np.eye(50, dtype=np.float32)[0]}
    [output] = jaxformer.generate(dataclasses.replace(base, params=params), "w5", max_new_tokens=1, force_end=False)[
        "outputs"
    ]
    assert (output["tokens"], output["text"]) == ([0], "")


def test_an_evaluation_of_bart_takes_and_records_its_settings(bart):
    data = write("pairs.jsonl", [{"source": "w5 w6", "target": "w7 w8"}])
    settings = jaxformer.evaluate("bart", "summarize", data)["settings"]
    assert (settings["decode.beams"], settings["decode.min_new_tokens"]) == (4, 4)


def test_bart_as_the_hub_stores_it(peer, bart):
    """With no prefix, no bias, no generation_config.json, and the embeddings under the decoder's name."""
    tensors = {name.removeprefix("model."): x for name, x in load_file("bart/model.safetensors").items()}
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    del tensors["final_logits_bias"]
    save_file(tensors, "bart/model.safetensors", {"format": "pt"})
    Path("bart/generation_config.json").unlink()
    changed("bart/config.json", OF_CNN | {"architectures": ["BartModel"], "normalize_before": False})
    model, ids = jaxformer.load("bart"), np.array([[0, 5, 6, 2]])
    theirs = peer("outputs", "bart", {"input_ids": ids, "decoder_input_ids": ids}, "BartForConditionalGeneration")
    assert_close(model.run({"source": ids, "inputs": ids}), theirs)
    assert (model.config.first_token, dict(model.usage.decoding)["beams"]) == (0, 4)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "bart", "architectures": ["BartForSequenceClassification"]}, "BartForSequenceClassification"),
        ({"model_type": "bart", "bad_words_ids": [[5]]}, "bad_words_ids"),
        ({"model_type": "bart", "eos_token_id": 2, "forced_eos_token_id": 5}, "forced_eos_token_id"),
        ({"model_type": "bart", "normalize_before": True}, "normalize_before"),
        ({"model_type": "dinov2", "qkv_bias": False}, "qkv_bias"),
        ({"model_type": "modernbert", "norm_bias": True}, "norm_bias"),
        ({"model_type": "modernbert", "classifier_activation": "silu"}, "classifier_activation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(config, named):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=named):
        jaxformer.load("model")


@pytest.fixture
def files():
    for index, shape in enumerate([(23, 37), (41, 19), (16, 16)]):
        picture(index, shape).save(f"{index}.png")
    return ["0.png", "1.png", "2.png"]


def make_dino(peer, name, settings):
    peer("make", "dino", name, DINO | settings)
    sizes = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}
    peer("processor", "dino", "BitImageProcessorPil", **sizes)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Dinov2Model", {"layerscale_value": 0.1}), ("Dinov2ForImageClassification", {"use_swiglu_ffn": True})],
)
def test_dinov2_both_ways_and_its_table_goes_out_whole(peer, files, name, settings):
    make_dino(peer, name, settings)
    theirs = peer("of_images", "dino", files)
    assert_close(jaxformer.load("dino")(images=files), theirs[:, 0] if theirs.ndim == 3 else theirs)
    assert jaxformer.export("dino", "out")["class"] == name
    assert_close(peer("of_images", "out", files), theirs)
    assert json.loads(Path("out/config.json").read_text())["image_size"] == DINO["image_size"]
    changed("dino/preprocessor_config.json", {"crop_size": {"height": 16, "width": 12}})
    with pytest.raises(UserError, match="crop_size"):
        jaxformer.load("dino")


@pytest.mark.parametrize(("method", "settings"), [("full", {}), ("lora", {}), ("lora", {"use_swiglu_ffn": True})])
@pytest.mark.sampled(2)
def test_a_dinov2_backbone_becomes_a_classifier(peer, files, method, settings):
    make_dino(peer, "Dinov2Model", settings)
    for index in range(24):
        picture(index, (20, 20)).save(f"train{index}.png")
    data = write("images.jsonl", ({"image": f"train{index}.png", "label": "abc"[index % 3]} for index in range(24)))
    jaxformer.train(tuning("dino", "classify_image", data) | {"train.steps": 3, "adapt.method": method}, "run")
    ours, name = jaxformer.load("run")(images=files), "Dinov2ForImageClassification"
    assert jaxformer.export("run", "out")["class"] == name
    assert_close(ours, peer("of_images", "out", files))
    if method == "lora":
        jaxformer.export("run", "adapter", adapter=True)
        assert_close(ours, peer("peer_peft.as_readme_says", "adapter", images=files))
        assert_close(ours, jaxformer.load("adapter")(images=files))


def test_a_modernbert_classifier_starts_from_the_masked_models_head(peer):
    peer("make", "masked", "ModernBertForMaskedLM", MODERN | {"classifier_pooling": "mean"})
    with_words("masked")
    data = write("texts.jsonl", ({"text": as_text([id_, 5, 9]), "label": "abc"[id_ % 3]} for id_ in range(5, 50)))
    jaxformer.train(tuning("masked", "classify", data) | {"train.steps": 2, "adapt.method": "lora"}, "run")
    model, name = jaxformer.load("run"), "ModernBertForSequenceClassification"
    before = load_file("masked/model.safetensors")["head.dense.weight"].T
    np.testing.assert_allclose(model.params["readout_transform"]["kernel"], before, atol=0.05)
    features = model.features([as_text(range(5, 17)), "w9"])
    inputs = {"input_ids": features["inputs"], "attention_mask": features["padding_mask"]}
    jaxformer.export("run", "adapter", adapter=True)
    assert_close(model.run(features), peer("lora_outputs", "masked", "adapter", inputs, name, 3))
    jaxformer.export("run", "merged")
    written = json.loads(Path("merged/config.json").read_text())
    assert (written["cls_token_id"], written["sep_token_id"]) == (0, 2)


def largest_errors(ours, single, double):
    """Between the two libraries, and of each against transformers in float64."""
    errors = abs(ours - single).max(), abs(ours - double).max(), abs(single - double).max(), abs(double).max()
    print("Between them {:.1e}. From float64: ours {:.1e}, theirs {:.1e}. Largest logit {:.0f}.".format(*errors))
    return errors[:3]


def test_real_dinov2(peer):
    name, photos = "facebook/dinov2-small", sorted(map(str, REAL_DATA.glob("coco-captions/*/*.jpg")))[:2]
    ours, theirs = jaxformer.load(name)(images=photos), peer("of_images", name, photos)
    print(f"Between them {abs(ours - theirs[:, 0]).max():.1e}.")
    assert_close(ours, theirs[:, 0])
    jaxformer.export(name, "out")
    assert_close(peer("of_images", "out", photos), theirs)
    Path("out/model.safetensors").unlink()


def test_real_modernbert(peer):
    name = "answerdotai/ModernBERT-base"
    model = jaxformer.load(name)
    features = model.features(TEXTS)
    ids, real = features["inputs"], features["padding_mask"]
    assert ids.shape[1] > 130, "The rows must be longer than the window."
    assert [row[mask].tolist() for row, mask in zip(ids, real, strict=True)] == peer("tokenise", name, TEXTS)[
        "input_ids"
    ]
    single, double = peer("peer_encoders.in_both_precisions", name, {"input_ids": ids, "attention_mask": real})
    _, ours, theirs = largest_errors(model.run(features)[real], single[real], double[real])
    assert ours <= 2 * theirs  # transformers' own rounding is more than 1e-4. See docs/benchmarks.md.
    jaxformer.export(name, "out")
    assert_close(peer("from_text", "out", TEXTS)[0][real], single[real])
    Path("out/model.safetensors").unlink()


def test_real_bart_can_be_tuned_though_its_mask_token_has_no_embedding():
    data = write("pairs.jsonl", ({"source": f"a <mask> sat on {n}", "target": f"b {n}"} for n in range(60)))
    corpus = corpus_of(*resolve(tuning(CNN, "seq2seq", data)))
    assert corpus.task.model.vocab_size == corpus.tokenizer.vocab_size == 50264


@pytest.mark.results
def test_real_barts_logits(peer, optimised):
    model, summary = jaxformer.load(CNN), "The council will rebuild the bridge."
    features = model.features(ARTICLE, summary)
    ids = features["source"].tolist(), features["targets"].tolist()
    assert ids == peer("peer_encoders.labelled", CNN, [ARTICLE], [summary])
    inputs = {"input_ids": features["source"], "decoder_input_ids": features["inputs"]}
    single, double = peer("peer_encoders.in_both_precisions", CNN, inputs)
    assert largest_errors(model.run(features), single, double)[0] <= 1e-4
    jaxformer.export(CNN, "out")
    assert_close(peer("outputs", "out", inputs), single)
    Path("out/model.safetensors").unlink()


@pytest.mark.results
@pytest.mark.parametrize(("ours", "theirs"), [({"beams": 1}, {"num_beams": 1}), ({}, {})], ids=["greedy", "beams"])
def test_real_barts_summary(peer, optimised, ours, theirs):
    result = jaxformer.generate(CNN, ARTICLE, **ours)
    print(result["outputs"][0]["text"])
    assert with_forced(result) == peer("generate", CNN, [ARTICLE], **theirs)
