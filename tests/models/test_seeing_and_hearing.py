"""The families that take images and speech: their parts against closed forms, and each through the shared machinery."""

import dataclasses
import math
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import soundfile
from descent import assert_descends
from signals import COLOURS, class_folders, sensing_fields, tone
from support import typed

import jaxformer
from jaxformer import UserError
from jaxformer.data.examples import Batch
from jaxformer.data.media import named, remember
from jaxformer.evaluation.tasks.images import cider
from jaxformer.evaluation.tasks.speech import TranscribeTask
from jaxformer.kernels.cross_entropy import Readout
from jaxformer.layers.scores import Scores
from jaxformer.models import ModelOutput
from jaxformer.models.embedders import resized
from jaxformer.objectives import Model
from jaxformer.objectives.images import Align
from jaxformer.objectives.task import Task
from jaxformer.tokenization.simple import ByteTokenizer


def test_positions_are_resized_along_the_right_axes():
    table = np.concatenate([[[9.0]], np.repeat(np.arange(4.0), 4)[:, None]])
    first, *rest = np.asarray(resized(jnp.asarray(table), (4, 4), (2, 6)))[:, 0]
    rows = np.reshape(rest, (2, 6))
    assert first == 9
    np.testing.assert_allclose(rows, np.broadcast_to(rows[:, :1], (2, 6)), atol=1e-6)
    assert rows[1, 0] > rows[0, 0] + 1


def test_a_transcript_opens_with_its_language_and_task_and_not_with_the_start_token():
    tokenizer = ByteTokenizer()
    tokenizer.add_specials(["<|startoftranscript|>", "<|de|>", "<|transcribe|>"])
    begin, language, kind = range(257, 260)
    fields = {"model.speech.multilingual": True, "model.start_token": begin, "data.seq_len": 6}
    task = Task(typed(sensing_fields("speech") | fields), tokenizer)
    remember(files := named("clips/low0.wav"))
    objective = task.config.objective.name
    [example] = objective.examples({"audio": files[0].sha256, "text": "ab", "language": "DE"}, task)
    features = objective.features(Batch([example.arrays]), task)
    assert features["inputs"].tolist() == [[begin, language, kind, *b" ab"]]
    assert features["targets"].tolist() == [[language, kind, *b" ab", tokenizer.eos]]


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_alignment_is_its_papers_loss_and_copies_are_no_rivals(loss):
    seen, read = np.random.default_rng(0).normal(size=(2, 4, 3))
    readout = Readout(jnp.full((1, 1), 2.0), bias=jnp.full(1, -1.0))
    model = Model(lambda batch: ModelOutput(jnp.asarray(seen if "pixels" in batch else read), readout, Scores()))

    def ours(captions):
        hashes = np.stack([np.arange(4), np.array(captions) + 10], 1)[..., None]
        features = {
            "pixels": 0,
            "inputs": 0,
            "padding_mask": 0,
            "hashes": hashes,
            "weights": np.ones((4, 2), np.float32),
        }
        term = Align(loss=loss)(model, features).losses["loss"]
        return float(term.sum / term.weight)

    logits = 2 * seen @ read.T - 1
    softmax = np.mean([np.log(np.exp(x).sum(1)) - x.diagonal() for x in (logits, logits.T)])
    sigmoid = np.log1p(np.exp(-logits * (2 * np.eye(4) - 1)))
    assert ours([0, 1, 2, 3]) == pytest.approx(softmax if loss == "softmax" else sigmoid.sum() / 4, rel=1e-5)
    assert ours([0] * 4) == pytest.approx(0 if loss == "softmax" else sigmoid.trace() / 4, abs=1e-5)


def test_cider_by_hand():
    references = [["a red bus stops here"], ["a small dog runs off"]]
    assert cider(["A red bus stops here.", "nothing alike"], references) == pytest.approx([10, 0])
    # Every image has "a", so it counts for nothing. Of the rest: 2 of 4 words, 2 of 4 pairs, 1 of 3 triples.
    wanted = 10 * math.exp(-4 / 72) * (2 / 8**0.5 + 2 / 8**0.5 + 1 / 3**0.5) / 4
    assert cider(["a red bus", ""], references)[0] == pytest.approx(wanted)


def test_error_rates_ignore_case_and_punctuation_but_not_apostrophes():
    task = TranscribeTask(spellings=("7=seven",))
    rows = [{"prediction": task.plain("We\u2019re here, 7!"), "target": [task.plain("WERE HERE SEVEN")]}]
    assert task.statistic(rows)(np.arange(1)) == pytest.approx({"wer": 1 / 3, "cer": 1 / 15})
    rows = [{"prediction": task.plain("今天天汽很好我门出去"), "target": [task.plain("今天天气很好我们出去")]}]
    assert task.statistic(rows)(np.arange(1)) == pytest.approx({"wer": 0.2, "cer": 0.2})


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("vit", {"objective.name": "classify"}, "classify_image is for a vit"),
        ("vit", {"model.family": "encoder"}, "model.family=encoder reads text. classify_image is for a vit"),
        ("vit", {"model.vit.patch_size": 3}, "no multiple of patch_size=3"),
        ("speech", {"data.augment.flip": True}, "reads no images"),
        ("speech", {"objective.name": "seq2seq"}, "transcribe for speech"),
        ("dual_encoder", {"model.dual_encoder.encoder.num_heads": 3}, "model.dual_encoder.encoder.width=8 is not"),
        ("dual_encoder", {"train.microbatches": 2}, "micro-batches would change its loss"),
    ],
)
def test_what_has_no_meaning_is_refused(family, changes, message):
    with pytest.raises(UserError, match=message):
        typed(sensing_fields(family) | changes)


def learnt(family, **changes):
    fields = sensing_fields(family) | {"train.steps": 80, "log.every": 80} | changes
    result = jaxformer.train(fields, family)
    assert result["status"] == "done"
    return fields, result


@pytest.mark.slow
def test_a_vit_learns_resumes_and_lends_its_encoder():
    varied = {"data.augment.crop": 0.5, "model.dropout": 0.1, "checkpoint.milestones": [30]}
    fields, result = learnt("vit", **varied)
    assert jaxformer.train(fields, "again", start_from="vit@30")["params_sha256"] == result["params_sha256"]
    assert jaxformer.evaluate("vit", "classify", class_folders("new", 2, 1))["metrics"]["accuracy"] == 1
    assert "classify_image" in jaxformer.model_card("vit")["text"]
    jaxformer.inspect("vit", image="new/red/0.png", step=1)
    assert Path("attention.html").read_text().count("<img") == 3

    with pytest.raises(UserError, match="Train it"):
        jaxformer.load("vit+")
    captioning = {path: x for path, x in sensing_fields("vision_language").items() if not path.startswith("model.")}
    jaxformer.train(
        captioning | {"model.pretrained": "vit+", "model.num_layers": 1, "adapt.freeze": ["vision"]}, "joined"
    )
    own, lent = (
        jaxformer.load(run).params["vision"]["layer_0"]["attention"]["out"]["kernel"] for run in ("vit", "joined")
    )
    np.testing.assert_array_equal(own, lent)


@pytest.mark.slow
def test_a_dual_encoder_classifies_and_retrieves():
    learnt("dual_encoder", **{"objective.align.loss": "sigmoid"})
    model, new, captions = jaxformer.load("dual_encoder"), class_folders("new", 2, 1), {"data.class_caption": "{}"}
    assert jaxformer.evaluate(model, "classify", new)["metrics"]["accuracy"] == 1
    found = jaxformer.evaluate(model, "image_retrieval", new, overrides=captions)["metrics"]
    assert found["text_to_image@1"] == found["image_to_text@1"] == 1
    blind = model.params | {"image_projection": {"kernel": 0 * model.params["image_projection"]["kernel"]}}
    found = jaxformer.evaluate(dataclasses.replace(model, params=blind), "image_retrieval", new, overrides=captions)
    assert found["metrics"]["text_to_image@1"] == 0


@pytest.mark.slow
def test_a_captioner_says_what_it_sees():
    learnt("vision_language")
    class_folders("new", 1, 1)
    outputs = jaxformer.generate("vision_language", images=[f"new/{name}/0.png" for name in COLOURS])["outputs"]
    assert [output["text"] for output in outputs] == ["red", "green", "deep blue"]
    drafted = jaxformer.generate("vision_language", images="new/red/0.png", lookup_ngram=2)["outputs"]
    assert drafted[0]["tokens"] == outputs[0]["tokens"]
    shutil.move("new/red/0.png", "new/green/1.png")
    scored = jaxformer.evaluate("vision_language", "caption", "new", overrides={"data.class_caption": "{}"})
    assert scored["metrics"]["exact_match"] == pytest.approx(2 / 3)
    jaxformer.inspect("vision_language", image="new/green/0.png", text="Which?")
    assert "The decoder" in Path("attention.html").read_text()


@pytest.mark.slow
def test_speech_is_written_down_whatever_its_length():
    _, result = learnt("speech", **{"eval.task": "transcribe", "decode.max_new_tokens": 8})
    assert result["metrics"]["eval/wer"] == 0
    gap = np.zeros(6400)
    soundfile.write("long.wav", np.concatenate([tone(303, 0.7), gap[:3200], tone(2010)]), 16000)
    soundfile.write("silent.wav", gap, 8000)
    long, silent = jaxformer.generate("speech", audio=["long.wav", "silent.wav"], beams=2)["outputs"]
    assert [(part["text"], part["end"]) for part in long["segments"]] == [
        ("low", pytest.approx(0.8, abs=0.01)),
        ("high", 1.4),
    ]
    assert (silent["text"], silent["stop_reason"]) == ("", "silence")
    drafted = jaxformer.generate("speech", audio="long.wav", draft_model="speech")
    assert (drafted["outputs"][0]["text"], drafted["cost"]["accepted_tokens"] > 0) == (long["text"], True)
    with pytest.raises(UserError, match="Give it a clip"):
        jaxformer.generate("speech", "Hello")


SHARED = {
    "vit": {"adapt.method": "prompt", "mesh.fsdp": 2, "model.position": "rotary", "model.vit.class_token": False},
    "dual_encoder": {"adapt.method": "adapter", "mesh.data": 2, "model.dual_encoder.encoder.num_experts": 2},
    "vision_language": {"adapt.method": "qlora", "mesh.tensor": 2, "train.microbatches": 2, "model.dtype": "bfloat16"},
    "speech": {"adapt.method": "prefix", "mesh.context": 2, "model.remat": "full"},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", SHARED)
@pytest.mark.sampled(3)
def test_methods_meshes_and_options_apply(family):
    assert_descends(sensing_fields(family) | SHARED[family])


@pytest.mark.slow
@pytest.mark.sampled(4)
@pytest.mark.parametrize("family", SHARED)
def test_sweeps_and_cards_apply(family):
    fields = sensing_fields(family) | {"train.steps": 2}
    result = jaxformer.sweep(jaxformer.Experiment(fields, jaxformer.grid({"optim.lr": [0.01, 0.02]}), seeds=[0, 1]))
    assert len({trial["metrics"]["eval/loss"] for trial in result["trials"]}) == 4
    assert result["arms"][1]["delta_ci95"]
    assert fields["objective.name"] in jaxformer.model_card(result["trials"][0]["workdir"])["text"]
