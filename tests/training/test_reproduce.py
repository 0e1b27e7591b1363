import json
import shutil
from pathlib import Path

import pytest
from support import prose, typed

import jaxformer
from jaxformer import UserError
from jaxformer.cli import main
from jaxformer.training import trainer


def test_a_run_repeats_itself_from_any_folder_until_its_data_changes(tiny, monkeypatch, capsys):
    shutil.copy(tiny["data.train"][0], "text.txt")
    folder, text = Path("run").resolve(), Path("text.txt").resolve()
    result = jaxformer.train(tiny | {"data.train": "text.txt"}, folder)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    same = jaxformer.reproduce(folder, "again")
    assert (same["identical"], same["params_sha256"]) == (True, [result["params_sha256"]] * 2)
    assert not any(same["changes"].values())
    with pytest.raises(UserError, match="would prove nothing"):
        jaxformer.reproduce(folder, "again")

    text.write_text("\n".join(prose(120, seed=1)))
    assert main(["reproduce", str(folder)]) == 1
    said = capsys.readouterr().out
    assert "The first logged step that differs is 1." in said
    assert "Changed in data: train_text" in said


def test_the_first_step_that_differs_is_named_with_what_changed(tiny, monkeypatch):
    jaxformer.train(tiny, "run")
    manifest = json.loads(Path("run/manifest.json").read_text())
    now, manifest["libraries"]["optax"] = manifest["libraries"]["optax"], "0.0.1"
    Path("run/manifest.json").write_text(json.dumps(manifest))
    real = trainer.learning_rate
    monkeypatch.setattr(
        trainer, "learning_rate", lambda optim, steps, step: real(optim, steps, step) * (1 + (step == 4))
    )
    result = jaxformer.reproduce("run")
    assert (result["identical"], result["last_equal_step"], result["first_differing_step"]) == (False, 3, 4)
    assert result["changes"] == {"data": {}, "code": {}, "libraries": {"optax": ["0.0.1", now]}, "devices": {}}


@pytest.mark.slow
def test_a_run_that_was_resumed_otherwise_extended_or_branched_repeats_itself(tiny):
    fields = tiny | {"optim.schedule": "constant"}
    jaxformer.Trainer(typed(fields), Path("run")).fit(until=2)
    assert jaxformer.reproduce("run")["identical"]
    jaxformer.train(fields | {"train.microbatches": 2}, "run")
    jaxformer.train(fields | {"train.steps": 8}, "run")
    assert (
        jaxformer.train(fields | {"train.steps": 8}, "plain")["params_sha256"]
        not in Path("run/result.json").read_text()
    )
    assert jaxformer.reproduce("run")["identical"]
    jaxformer.train(fields | {"train.steps": 10, "optim.lr": 0.1}, "branch", start_from="run")
    assert jaxformer.reproduce("branch")["identical"]
