"""optim.average_decay and optim.cautious_decay, which work around any optimizer."""

from pathlib import Path

import jax
import numpy as np
import pytest
from stepping import copy, start, step, trained
from support import assert_trees_close, saved, typed

import jaxformer
from jaxformer import Experiment, UserError, grid, register
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.models.weights import by_path, nested, sha256
from jaxformer.training.optimizers import Sgd

SGD = {"optim.name": "sgd"}


def test_the_average_is_of_the_weights_that_a_plain_run_goes_through(tiny):
    plain, state = start(tiny | SGD)
    history = []
    for _ in range(4):
        state, _ = step(plain, state, lr=0.5)
        history.append(by_path(copy(state.params)))
    compiled = set()
    for decay in (0.6, 0.9999, 1.0):
        setup, state = start(tiny | SGD | {"optim.average_decay": decay})
        for _ in range(4):
            state, _ = step(setup, state, lr=0.5)
        shares = decay ** np.arange(3.0, -1, -1)
        average = {path: np.average([each[path] for each in history], 0, shares) for path in history[0]}
        assert_trees_close(state.params, nested(average), atol=1e-6)
        assert_trees_close(state.optimizer.params, nested(history[-1]), atol=1e-7)
        compiled.add(setup.compiled)
    assert len(compiled) == 1


def weights(workdir, step, prefix="params."):
    arrays = saved(workdir, step).items()
    return nested({name.removeprefix(prefix).replace(".", "/"): x for name, x in arrays if name.startswith(prefix)})


@pytest.mark.slow
def test_the_average_is_scored_loaded_exported_and_lent_to_fine_tuning(tiny):
    tiny |= {"model.activation": "swiglu"}
    fields = tiny | {"optim.average_decay": 0.9}
    result = jaxformer.train(fields, "run")
    average = weights("run", 6)
    assert sha256(average) == result["params_sha256"] != sha256(weights("run", 6, "optimizer.params."))
    assert sha256(jaxformer.load("run").params) == sha256(average)
    jaxformer.export("run", "exported")
    assert_trees_close(jaxformer.load("exported").params, average, atol=0)
    scored = jaxformer.train(tiny | {"model.pretrained": "run", "train.steps": 0}, "scored")
    assert scored["metrics"]["eval/loss"] == result["metrics"]["eval/loss"]


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"mesh.fsdp": 2, "adapt.freeze": ["embedding"]}], ids=["plain", "mesh"])
def test_a_branch_may_begin_or_drop_the_average(tiny, more):
    fields = tiny | more | {"checkpoint.milestones": [3, 4, 5]}
    jaxformer.train(fields, "plain")
    jaxformer.train(fields | {"optim.average_decay": 0.9}, "averaged")
    jaxformer.train(fields, "dropped", start_from="averaged@3")
    assert_trees_close(saved("dropped", 6), saved("plain", 6), atol=1e-6)
    jaxformer.train(fields | {"optim.average_decay": 1.0}, "begun", start_from="plain@3")
    tail = [by_path(weights("plain", number)) for number in (4, 5, 6)]
    mean = {path: np.mean([each[path] for each in tail], 0) for path in tail[0]}
    assert_trees_close(weights("begun", 6), nested(mean), atol=1e-6)


@pytest.mark.slow
def test_arms_may_begin_to_average_at_branch_at_unless_the_trunks_scores_choose_for_them(tiny):
    arms = grid({"optim.average_decay": [0.0, 1.0]})
    trials = jaxformer.sweep(Experiment(tiny, arms, [0], branch_at=3), "sweep")["trials"]
    plain, averaged = (Path(trial["workdir"]) for trial in trials)
    assert saved(averaged, 6)["optimizer.averaged_steps"] == 3
    assert_trees_close(weights(averaged, 6, "optimizer.params."), weights(plain, 6), atol=1e-6)
    choosing = tiny | {"eval.choose": "best", "eval.every": 3}
    with pytest.raises(UserError, match=r"optim\.average_decay.* cannot change at branch_at"):
        jaxformer.sweep(Experiment(choosing, arms, [0], branch_at=3), "refused")


@pytest.mark.slow
def test_a_cooldown_with_an_average_equals_the_unbranched_run(tiny):
    fields = tiny | {"optim.name": "normuon", "optim.average_decay": 0.8, "optim.schedule": "wsd"}
    _, longer = jaxformer.sweep(Experiment(fields, grid({"train.steps": [6, 11]}), [0]), "sweep")["trials"]
    assert RunFolder(Path(longer["workdir"])).manifest().first_step > 0
    jaxformer.train(fields | {"train.steps": 11}, "alone")
    np.testing.assert_equal(saved(longer["workdir"], 11), saved("alone", 11))


@pytest.mark.slow
def test_it_equals_the_same_average_in_an_optimizers_eval_params(tiny):
    @register("optimizer", "averaged_sgd")
    class AveragedSgd(Sgd):
        def eval_params(self, params, previous, state, step):
            return jax.tree.map(lambda new, old: old + 0.1 / (1 - 0.9**step) * (new - old), params, previous)

    ours, theirs = trained(tiny | SGD | {"optim.average_decay": 0.9}), trained(tiny | {"optim.name": "averaged_sgd"})
    assert_trees_close(ours[0].params, theirs[0].params, atol=1e-6)


def test_an_optimizer_with_an_average_of_its_own_takes_no_second(tiny):
    @register("optimizer", "halved")
    class Halved(Sgd):
        def eval_params(self, params, previous, state, step):
            return params

    with pytest.raises(UserError, match=r"optim\.average_decay must be 0"):
        typed(tiny | {"optim.name": "halved", "optim.average_decay": 0.9})


@pytest.mark.parametrize("name", ["sgd", pytest.param("muon", marks=pytest.mark.slow)])
def test_cautious_decay_spares_the_numbers_that_are_growing(tiny, name):
    fields, lr, decay = tiny | {"optim.name": name}, 0.1, 0.5
    setup, state = start(fields | {"optim.weight_decay": 0.0})
    before = by_path(copy(state.params))
    undecayed = by_path(copy(step(setup, state, lr=lr)[0].params))
    found = by_path(step(*start(fields | {"optim.weight_decay": decay, "optim.cautious_decay": True}), lr=lr)[0].params)
    for path, x in before.items():
        # The paper's x - lr (u + decay 1[u x >= 0] x). A move that rounding hid has no known sign.
        u = (x - undecayed[path]) / lr
        wanted = x - lr * (u + decay * (u * x >= 0) * x * (x.ndim > 1))
        np.testing.assert_allclose(np.asarray(found[path])[u != 0], wanted[u != 0], atol=1e-6, err_msg=path)
        assert x.ndim == 1 or 0.2 < np.mean(u * x >= 0) < 0.8
