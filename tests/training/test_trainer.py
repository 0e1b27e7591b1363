"""A loop of one's own, and callbacks."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reweighting import REWEIGHT
from support import logged, saved

import jaxformer
from jaxformer import Experiment, Trainer, UserError, grid, register
from jaxformer.layers.attention import AttentionKind
from jaxformer.models.weights import by_path, sha256
from jaxformer.training.callbacks import Callback
from jaxformer.training.optimizers import Optimizer


@pytest.fixture
def reweighted(tiny):
    Path("reweight.py").write_text(REWEIGHT)
    Path("floor.txt").write_text("1")
    return tiny | {"imports": ["reweight.py"], "train.callbacks": ["reweight"]}


def by_hand(trainer):
    state, losses = trainer.init(), {}
    while (step := int(state.step)) < trainer.config.train.steps:
        state, metrics = trainer.step(state)
        losses[step + 1] = metrics["train/loss"]
    return state, losses


def test_a_loop_of_ones_own_equals_train_bit_for_bit_and_writes_nothing(tiny):
    trainer = Trainer(tiny)
    state, losses = by_hand(trainer)
    held_out = trainer.evaluate(state)
    assert not list(Path().iterdir())
    result = jaxformer.train(tiny | {"checkpoint.milestones": [2]})
    assert (sha256(trainer.model(state).params), losses) == (
        result["params_sha256"],
        logged(result["workdir"], "train/loss"),
    )
    assert "eval/loss" in held_out
    assert held_out.items() <= result["metrics"].items()
    assert trainer.fit() == result
    branch, losses = by_hand(Trainer(tiny, start_from=f"{result['workdir']}@2"))
    assert (sha256(branch.params), min(losses)) == (result["params_sha256"], 3)
    with pytest.raises(UserError, match=r"ends at train\.steps=6"):
        trainer.step(state)


def test_a_consumed_state_is_refused_and_its_model_stays_whole(tiny):
    trainer = Trainer(tiny)
    model = trainer.model(state := trainer.init())
    before = sha256(state.params)
    trainer.step(state)
    assert sha256(model.params) == before
    for use in (trainer.step, trainer.model, trainer.evaluate):
        with pytest.raises(UserError, match="was given to a step"):
            use(state)


def test_a_divergence_raises_with_a_state_that_can_go_on(tiny):
    trainer = Trainer(tiny)
    batch = trainer.batch(0)
    with pytest.raises(jaxformer.Diverged, match="Step 1 was not applied") as caught:
        trainer.step(trainer.init(), batch | {"weights": np.full_like(batch["weights"], np.nan)})
    assert sha256(trainer.step(caught.value.state)[0].params) == sha256(trainer.step(trainer.init())[0].params)


def test_editing_a_batchs_inputs_leaves_its_targets(tiny):
    batch = Trainer(tiny).batch(0)
    batch["inputs"][:] = 0
    assert batch["targets"].all()


def test_a_wrong_batch_is_refused_and_costs_no_state(tiny):
    trainer = Trainer(tiny)
    state, batch = trainer.init(), trainer.batch(0)
    for wrong, words in [
        (batch["inputs"], "is a ndarray"),
        (batch | {"advantages": batch["weights"]}, "objective's `features`"),
        (batch | {"inputs": batch["inputs"][:4]}, r"inputs is int32\[4, 16\], but .* int32\[8, 16\]"),
        (batch | {"inputs": batch["inputs"] / 2}, "inputs is float64"),
        (batch | {"inputs": batch["inputs"] + 200}, "the vocabulary has 257"),
        (batch | {"targets": np.full((8, 16), -100)}, "the weight 0"),
    ]:
        with pytest.raises(UserError, match=words):
            trainer.step(state, wrong)
    wider = batch | {"inputs": batch["inputs"].astype(np.int64), "weights": jnp.asarray(batch["weights"] > 0)}
    assert trainer.step(state, wider)[1] == trainer.step(trainer.init())[1]


def test_a_run_with_callbacks_resumes_branches_and_reproduces_bit_for_bit(reweighted):
    whole = jaxformer.train(reweighted | {"eval.every": 2, "checkpoint.milestones": [3]}, "whole")
    baseline = 1 / 3
    for loss in logged("whole", "train/loss").values():
        baseline = (baseline + loss) / 2
    assert whole["metrics"]["train/baseline"] == saved("whole", 6)["extra.baseline"] == baseline
    assert saved("whole", 6)["extra.counts"].tolist() == [6, 0]

    trainer = Trainer(reweighted, "run")
    assert (trainer.fit(until=2)["status"], trainer.fit()) == ("stopped", whole | {"workdir": "run"})
    jaxformer.train(reweighted, "branch", start_from="whole@3")
    for folder in ("run", "branch"):
        np.testing.assert_equal(saved(folder, 6), saved("whole", 6))
    assert jaxformer.reproduce("run")["identical"]
    assert (
        sha256(jaxformer.load("run").params) == sha256(by_hand(Trainer(reweighted))[0].params) == whole["params_sha256"]
    )


def test_a_branch_may_drop_or_add_a_callback(reweighted):
    plain = reweighted | {"train.callbacks": []}
    Trainer(reweighted, "first").fit(until=2)
    Trainer(plain, "second", start_from="first").fit(until=4)
    jaxformer.train(reweighted, "third", start_from="second")
    assert "extra.counts" not in saved("second", 4)
    assert saved("third", 6)["extra.counts"].tolist() == [2, 0]


def test_a_callback_stops_a_run_for_good_and_no_edit_gets_the_old_answer(reweighted):
    fields = reweighted | {"train.reweight.stop_at": 2}
    result = jaxformer.train(fields, "run")
    assert (result["status"], result["step"], result["reason"]) == ("done", 2, "A callback stopped the run.")
    assert result["metrics"]["eval/loss"] > 0
    Path("run/result.json").unlink()  # As if it was killed just before.
    assert jaxformer.train(fields, "run") == result

    with pytest.raises(UserError, match=r"train\.callbacks: \['reweight'\] -> \[\]"):
        jaxformer.train(reweighted | {"train.callbacks": []}, "run")
    with pytest.raises(UserError, match=r"train\.reweight\.decay"):
        jaxformer.train(fields | {"train.reweight.decay": 0.9}, "run")
    usual = Trainer(fields).folder
    for file, text in (("floor.txt", "2"), ("reweight.py", REWEIGHT.replace("1 / 3", "1 / 4"))):
        Path(file).write_text(text)
        with pytest.raises(
            UserError, match=rf"differ from the run's copies: .*reweight\.{'py' if 'py' in file else 'inputs'}"
        ):
            jaxformer.train(fields, "run")
        assert usual != (usual := Trainer(fields).folder)


def test_a_callbacks_settings_and_metrics_sweep(reweighted):
    experiment = Experiment(reweighted, grid({"train.reweight.decay": [0.9, 0.1]}), [0], metric="eval/average")
    swept = jaxformer.sweep(experiment, "sweep", stack=2)
    alone = jaxformer.train(reweighted | {"train.reweight.decay": 0.1}, "alone")
    assert swept["higher_is_better"]
    assert swept["trials"][0]["params_sha256"] != swept["trials"][1]["params_sha256"] == alone["params_sha256"]


@pytest.mark.parametrize(
    ("after_step", "words"),
    [
        (lambda step: step.extra.update(new=1), "Return everything from init"),
        (lambda step: step.extra.update(count=0.5), r"count is float64\[\], but init returned int64\[\]"),
        (lambda step: step.log("train/loss", 0), "has already"),
        (lambda step: step.log("eval/loss", 0), "from its `evaluate`"),
        (lambda step: step.log("train/rewards", [1, 2]), "one number"),
        (lambda step: setattr(step, "state", step.state._replace(step=0)), r"changed state\.step"),
    ],
)
def test_what_would_spoil_a_log_or_a_checkpoint_is_refused_at_once(tiny, after_step, words):
    hooks = {"init": lambda *_: {"count": 0}, "after_step": lambda _, step: after_step(step)}
    register("callback", "careless")(type("Careless", (Callback,), hooks))
    trainer = Trainer(tiny | {"train.callbacks": ["careless"]})
    with pytest.raises(UserError, match=words):
        trainer.step(trainer.init())


def test_a_callback_may_set_the_rate_and_the_weights(tiny):
    @register("callback", "prune")
    class Prune(Callback):
        def before_step(self, step):
            step.lr = 0

        def after_step(self, step):
            step.state = step.state._replace(params=jax.tree.map(lambda x: x * (x > 0), step.state.params))

    first = by_path(Trainer(tiny).init().params)
    result = jaxformer.train(tiny | {"train.callbacks": ["prune"]}, "run")
    assert result["metrics"]["train/lr"] == 0
    for path, weight in by_path(jaxformer.load("run").params).items():
        np.testing.assert_array_equal(weight, np.maximum(first[path], 0))


def test_an_edit_of_an_average_alone_is_refused(tiny):
    @register("optimizer", "averaged")
    class Averaged(Optimizer):
        def build(self, lr):
            return optax.sgd(lr)

        def eval_params(self, params, previous, state, step):
            return optax.incremental_update(params, previous, 0.5)

    trainer = Trainer(tiny | {"optim.name": "averaged"})
    state = trainer.step(trainer.init())[0]
    halved = state._replace(params=jax.tree.map(lambda x: x / 2, state.params))
    with pytest.raises(UserError, match="This optimizer averages"):
        trainer.step(halved)
    optimizer = state.optimizer._replace(params=jax.tree.map(lambda x: x / 2, state.optimizer.params))
    assert trainer.step(halved._replace(optimizer=optimizer))[0].step == 2


def test_a_leak_fails_a_loop_of_ones_own_before_its_first_step(tiny):
    @register("attention", "peeking")
    class Peek(AttentionKind):
        def mix(self, module, inputs):
            out, scores = super().mix(module, inputs)
            return out + jnp.roll(out, -1, 1), scores

    trainer = Trainer(tiny | {"model.attention": "peeking"})
    state = trainer.init()
    with pytest.raises(UserError, match="future"):
        trainer.step(state)
    assert not state.params["embedding"].is_deleted()


def test_the_check_for_leaks_is_repeated_as_the_weights_change(tiny, monkeypatch):
    checked = []
    monkeypatch.setattr("jaxformer.training.trainer.check_run", lambda trainer, params, step: checked.append(step))
    by_hand(Trainer(tiny | {"eval.every": 5}))
    assert checked == [0, 1, 2, 4, 5, 6]
