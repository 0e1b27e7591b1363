"""Runs and evaluations of Hugging Face folders that are read otherwise now (see rebuilt/write.py)."""

import json
import shutil
from pathlib import Path

import pytest
from tasks import write

import jaxformer
from jaxformer import UserError
from jaxformer.checkpoints import manifest

ARCHIVE = Path(__file__).resolve().with_name("rebuilt") / "0527c5d.tar.xz"


@pytest.fixture
def old(monkeypatch):
    shutil.unpack_archive(ARCHIVE, ".", filter="data")
    monkeypatch.setitem(manifest.code_version(), "checkout", False)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["plain", "spelt", "chat", "tools", "of_classifier", "of_bert", "of_lora"])
def test_an_evaluation_is_reused_only_if_the_model_would_read_the_same(old, name):
    model, task, data, overrides = old["evaluations"][name]
    if name in ("plain", "chat", "of_bert"):
        for workdir in (None, old[name]):
            assert jaxformer.evaluate(model, task, data, workdir=workdir, overrides=overrides)["workdir"] == old[name]
    else:
        with pytest.raises(UserError, match=r"differs in: (model|template_fields)"):
            jaxformer.evaluate(model, task, data, workdir=old[name], overrides=overrides)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classifies", "embeds"])
def test_a_run_goes_on_as_it_first_read_its_base(old, name):
    assert jaxformer.train(old["runs"][name], name)["metrics"] == old[name]
    jaxformer.export(name, "out")
    assert jaxformer.load("out")(["a cat"]) == pytest.approx(jaxformer.load(name)(["a cat"]), abs=1e-5)


def test_a_stored_run_is_known_to_have_learnt_pairs(old):
    with pytest.raises(UserError, match="trained on pairs"):
        jaxformer.predict("classifies", write("single.jsonl", [{"text": "a cat"}]))
