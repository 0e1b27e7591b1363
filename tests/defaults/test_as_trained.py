"""A run is used as it was trained, with no flag."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import jaxformer
from jaxformer import Experiment, UserError, grid
from jaxformer.cli.commands import COMMANDS

SPECIALS = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|translate|>"]
SHORT = {"decode.max_new_tokens": 3}


@pytest.fixture
def speech(tiny):
    """The fields of a run that learns to translate German, too briefly to tell it from English."""
    for index in range(8):
        soundfile.write(f"{index}.wav", np.sin(np.arange(8000) * (index + 1) / 20) / 2, 16000)
    Path("clips.jsonl").write_text("\n".join(json.dumps({"audio": f"{n}.wav", "text": "low"}) for n in range(8)))
    fields = {"data.train": "clips.jsonl", "data.holdout": 0.25, "data.seq_len": 12, "train.steps": 1, "optim.lr": 1e-5}
    fields |= {"model.family": "speech", "model.speech.seconds": 1, "model.speech.mel_bins": 8, "model.init": "fan_in"}
    fields |= {"model.speech.multilingual": True, "model.start_token": 257, "tokenizer.specials": SPECIALS}
    fields |= {"model.position": "learned", "model.norm": "layernorm", "model.bias": True, "model.key_bias": False}
    fields |= {"objective.name": "transcribe", "objective.transcribe.translate": True}
    return tiny | fields | {"objective.transcribe.language": "de"}


def heard(model, **settings):
    [output] = jaxformer.generate(model, audio="0.wav", max_new_tokens=3, **settings)["outputs"]
    return output["language"], output["tokens"], pytest.approx(output["score"], abs=1e-5)


def as_first_stored(run):
    """The manifest of the first release says nothing of how the model is used."""
    manifest = json.loads(Path(run, "manifest.json").read_text())
    facts = {name: x for name, x in manifest["model"].items() if name not in ("translates", "language", "chats")}
    shutil.copytree(run, "older")
    Path("older/manifest.json").write_text(json.dumps(manifest | {"model": facts}))
    return "older"


def test_a_run_trained_to_translate_speech_translates(speech):
    jaxformer.train(speech, "run")
    jaxformer.export("run", "exported")
    translated = heard("run", translate=True, language="de")
    assert translated != heard("run", translate=False, language="de")
    for model in ("run", jaxformer.load("run"), "exported", as_first_stored("run")):
        assert heard(model) == translated
    generation = json.loads(Path("exported/generation_config.json").read_text())
    assert (generation["task"], generation["language"]) == ("translate", "<|de|>")


@pytest.mark.slow
def test_the_language_of_training_holds_unless_detection_is_asked_for(speech):
    detected = set()
    for language in ("de", "en"):
        jaxformer.train(speech | {"objective.transcribe.language": language}, language)
        assert heard(language)[0] == language
        detected.add(heard(language, language="auto")[0])
    assert len(detected) == 1


def test_every_evaluation_scores_the_translations(speech):
    def scored(**more):
        return jaxformer.evaluate("run", "transcribe", "clips.jsonl", overrides=SHORT | more)

    jaxformer.train(speech, "run")
    told = scored(**{"decode.translate": True})
    assert scored()["workdir"] == told["workdir"] != scored(**{"decode.translate": False})["workdir"]
    jaxformer.train(speech | SHORT | {"eval.task": "transcribe"}, "validated")
    assert json.loads(Path("validated/evaluations/eval/evaluation.json").read_text())["settings"]["decode.translate"]


@pytest.mark.slow
def test_a_sweeps_benchmark_scores_the_translations(speech):
    def swept(arms):
        benchmarks = {"clips": {"task": "transcribe", "data": "clips.jsonl"} | SHORT}
        jaxformer.sweep(Experiment(speech, grid(arms), seeds=[0], benchmarks=benchmarks), "sweep", parallel=1)

    with pytest.raises(UserError, match="Only some arms learn to translate"):
        swept({"objective.transcribe.translate": [True, False]})
    swept({"train.steps": [1]})
    [stored] = Path("sweep").glob("*/evaluations/clips-*/evaluation.json")
    assert json.loads(stored.read_text())["settings"]["decode.translate"]


def test_a_run_trained_to_chat_gets_its_template(tiny):
    def reply(model, **settings):
        return jaxformer.generate(model, "a cat", max_new_tokens=3, **settings)["outputs"]

    Path("chats.jsonl").write_text("\n".join(json.dumps({"prompt": f"{n}", "response": "yes"}) for n in range(20)))
    fields = {"objective.name": "sft", "data.train": "chats.jsonl", "data.seq_len": 48, "train.steps": 1}
    jaxformer.train(tiny | fields, "run")
    assert reply("run") == reply(as_first_stored("run")) == reply("run", chat=True) != reply("run", chat=False)
    kind = reply("run", chat=True, system="Hi")
    assert kind == reply("run", system="Hi") == reply(jaxformer.load("run"), system="Hi") != reply("run")
    Path("prompts.txt").write_text("a cat")
    jaxformer.predict("run", "prompts.txt", "out.jsonl", overrides=SHORT | {"prompt.system": "Hi"})
    assert json.loads(Path("out.jsonl").read_text())["prediction"] == kind[0]["text"].strip()
    with pytest.raises(UserError, match="part of a chat"):
        reply("run", chat=False, system="Hi")


def test_a_runs_encoding_is_suggested_and_never_assumed(tiny):
    Path("old.csv").write_text("text,label\n" + "".join(f"café {n},{'ab'[n % 2]}\n" for n in range(20)), "cp1252")
    fields = {"objective.name": "classify", "data.train": "old.csv", "data.encoding": "cp1252", "train.steps": 0}
    jaxformer.train(tiny | fields, "run")
    remedy = r"line 2 is not valid UTF-8.*--config\.data\.encoding=cp1252\.$"
    with pytest.raises(UserError, match=remedy):
        jaxformer.evaluate("run", "classify", "old.csv")
    with pytest.raises(UserError, match=remedy):
        jaxformer.predict("run", "old.csv")


@pytest.mark.parametrize(("warmup", "warns"), [(1, False), (2, True)])
def test_a_run_that_only_warms_up_says_so(tiny, caplog, warmup, warns):
    jaxformer.train(tiny | {"train.steps": 2, "optim.warmup_steps": warmup}, "run")
    assert ("whole run is warm-up" in caplog.text) == warns


@pytest.mark.parametrize(("count", "is_shown"), [(7, False), (9, True)])
def test_the_terminal_shows_one_count_of_examples_unless_they_differ(capsys, count, is_shown):
    metrics = {"eval/count": count, "eval/examples": 7}
    COMMANDS["train"].show({"status": "done", "step": 1, "workdir": "run", "metrics": metrics})
    shown = capsys.readouterr().out
    assert ("eval/examples" in shown, "eval/count" in shown) == (True, is_shown)
