"""Pretraining and fine-tuning as stages of one experiment."""

from pathlib import Path

import pytest
from tasks import task_fields

import jaxformer
from jaxformer import Experiment, UserError, grid
from jaxformer.sweeps.plan import make_plan


def staged(arms, **options):
    tuning = {path: value for path, value in task_fields("classify").items() if not path.startswith("model.")}
    return Experiment(tuning, arms, range(2), "eval/accuracy", stages={"pretrain": task_fields("masked_lm")}, **options)


@pytest.mark.slow
def test_arms_share_a_stage_and_match_the_same_runs_made_by_hand():
    experiment = staged([{"pretrain": False}, {}, {"optim.lr": 0.02}])
    result = jaxformer.sweep(experiment, "sweep")
    assert result["higher_is_better"]
    assert len(list(Path("sweep").glob("pretrain-*"))) == 2
    jaxformer.train(experiment.stages["pretrain"] | {"seed": 1}, "first")
    tuned = jaxformer.train(experiment.config | {"seed": 1, "model.pretrained": "first"}, "second")
    alone = jaxformer.train(task_fields("classify") | {"seed": 1, "tokenizer.specials": ["<mask>"]}, "alone")
    hashes = [trial["params_sha256"] for trial in result["trials"]]
    assert (hashes[1], hashes[3]) == (alone["params_sha256"], tuned["params_sha256"])
    assert jaxformer.sweep(experiment, "sweep")["compilations"] == 0


def test_a_later_stage_is_checked_before_the_first_runs():
    with pytest.raises(UserError, match=r"Arm model.width=32.*do not fit"):
        jaxformer.sweep(staged([{}, {"model.width": 32}]), "sweep")
    assert not Path("sweep").exists()
    assert len(jaxformer.sweep(staged(grid({"pretrain.model.width": [16, 32]})), dry_run=True)["trials"]) == 4


@pytest.mark.slow
def test_a_budget_counts_the_stages():
    experiment = staged(grid({"pretrain": [True, False]}), match="tokens")
    pretrained, alone = (trial.config for trial in make_plan(experiment, {}).trials[::2])
    stage = jaxformer.load_config(experiment.stages["pretrain"])
    tokens = [own.train.steps * own.train.batch_size * own.data.seq_len for own in (stage, pretrained, alone)]
    assert tokens[2] == pytest.approx(tokens[0] + tokens[1], rel=0.05)


def test_a_stage_that_diverges_fails_its_trials():
    result = jaxformer.sweep(staged([{"pretrain.train.max_loss": 0.1}]), "sweep")
    assert {(trial["status"], "diverged" in trial["reason"]) for trial in result["trials"]} == {("failed", True)}


def test_changed_pretraining_data_is_not_answered_from_old_runs():
    experiment = staged([{"pretrain.data.train": "text.txt"}])
    Path("text.txt").write_text("\n".join(map(str, range(300))))
    old = jaxformer.sweep(experiment, "sweep", seeds=[0])
    Path("text.txt").write_text("\n".join(map(str, range(400))))
    with pytest.raises(UserError, match="Changed since"):
        jaxformer.sweep(experiment, "sweep", seeds=[0])
    new = jaxformer.sweep(experiment, "sweep", seeds=[0], on_change="rerun")
    assert new["trials"][0]["params_sha256"] != old["trials"][0]["params_sha256"]


def test_a_stage_that_is_left_out_keeps_its_changes_to_a_pretrained_model():
    jaxformer.train(task_fields("masked_lm") | {"model.num_layers": 2}, "base")
    experiment = staged(grid({"pretrain": [False, True]}))
    stage = {"model.pretrained": "base", "model.num_layers": 1, "model.dropout": 0.2}
    plan = make_plan(experiment, {f"pretrain.{path}": value for path, value in stage.items()})
    assert {(trial.config.model.num_layers, trial.config.model.dropout) for trial in plan.trials} == {(1, 0.2)}
    assert "encoder/layer_1" in str(plan.trials[0].opened.base.weights.shapes)
