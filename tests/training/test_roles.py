"""Training a user's bare matrices, averaged weights, and the weights that an objective owns."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from stepping import copy, start, step
from support import assert_trees_close, saved, typed

import jaxformer
from jaxformer import UserError, register
from jaxformer.cli import main
from jaxformer.layers.linear import Linear
from jaxformer.layers.scores import Scores, Term
from jaxformer.models import Family
from jaxformer.models.params import param_infos
from jaxformer.models.weights import by_path, sha256
from jaxformer.objectives.causal_lm import CausalLm
from jaxformer.training.optimizers import Muon, Optimizer
from jaxformer.training.step import accumulate


class Unit(nn.Module):
    config: object
    bare: bool

    @nn.compact
    def __call__(self, x):
        if self.bare:
            return x + nn.tanh(x @ self.param("w", nn.initializers.normal(0.3), (16, 16)))
        return x + nn.tanh(Linear(self.config, 16, 16, name="w")(x))


class Recall(CausalLm):
    def extra_head(self, config):
        return nn.Sequential([nn.Dense(24), nn.Dense(config.vocab_size)])

    def __call__(self, model, features):
        prediction, weights = self.predict(model, features), features["weights"]
        nats = optax.softmax_cross_entropy_with_integer_labels(model.extra_head(prediction.hidden), features["inputs"])
        return Scores(self.score(prediction, features).losses | {"recall": Term((nats * weights).sum(), weights.sum())})


class ScheduleFree(Optimizer):
    def build(self, lr):
        return optax.adam(lr, b1=0.0, b2=0.95)

    def eval_params(self, params, previous, state, step):
        return jax.tree.map(lambda z, x: x + (z - x) / step, params, previous)

    def gradient_params(self, params, averaged):
        return jax.tree.map(lambda z, x: z + 0.9 * (x - z), params, averaged)


class Free(Family):
    bare: bool = True

    def body(self, module, x, context, source, dropout):
        for name in ("first", "second"):
            x = Unit(module.config, self.bare, name=name)(x)
        return x, Scores()


@pytest.fixture
def free(tiny):
    register("model", "free")(Free)
    register("objective", "recall")(Recall)
    register("optimizer", "schedule_free")(ScheduleFree)
    return tiny | {"model.family": "free"}


def as_linear(params):
    return params | {name: {"w": {"kernel": params[name]["w"]}} for name in ("first", "second")}


def test_a_bare_matrix_trains_as_a_linear_does_under_muon_mup_and_layer_decay(free):
    fields = free | {"optim.name": "muon", "model.base_width": 8, "optim.layer_decay": 0.5, "optim.weight_decay": 0.5}
    (bare, state), (linear, twin) = start(fields), start(fields | {"model.free.bare": False})
    twin = twin._replace(params=jax.device_put(as_linear(copy(state.params))))
    assert any("muon/" in path and path.endswith("first/w") for path in by_path(state.optimizer))
    assert_trees_close(as_linear(step(bare, state)[0].params), step(linear, twin)[0].params, atol=1e-6)


@pytest.mark.parametrize("dora", [False, True])
def test_lora_on_a_bare_matrix_trains_loads_and_merges(free, dora):
    jaxformer.train(free | {"train.steps": 0}, "base")
    fields = free | {"model.pretrained": "base", "adapt.method": "lora", "adapt.lora.rank": 2, "adapt.lora.dora": dora}
    result = jaxformer.train(fields | {"adapt.freeze_layers": 1}, "run")
    arrays, base = saved("run", 6), jaxformer.load("base").params
    a, b = (arrays[f"params.second.w_lora.lora_{name}"].astype(np.float64) for name in "ab")
    expected = base["second"]["w"] + 8 * a @ b
    if dora:
        expected *= arrays["params.second.w_lora.lora_magnitude"] / np.linalg.norm(expected, axis=0)
    assert abs(expected - base["second"]["w"]).max() > 0.01
    for merge in (False, True):
        assert_trees_close(jaxformer.load("run", merge=merge).params, base | {"second": {"w": expected}})
    assert sha256(jaxformer.load("run").params) == result["params_sha256"]
    with pytest.raises(UserError, match="Make first/w with Linear"):
        start(fields | {"adapt.lora.dropout": 0.1})


def test_a_linear_is_quantised_whatever_its_path(free):
    jaxformer.train(free | {"train.steps": 0, "model.free.bare": False}, "base")
    assert jaxformer.load("base", {"model.quantization": "int8"}).params["first"]["w"]["codes"].dtype == np.int8


def test_schedule_free_equals_optaxs(free):
    setup, state = start(free | {"optim.name": "schedule_free", "optim.weight_decay": 0.5, "optim.clip_norm": None})
    peer, y = optax.contrib.schedule_free_adamw(0.01, b1=0.9, b2=0.95, weight_decay=0.5), copy(state.params)
    of_peer, gradient = peer.init(y), jax.jit(accumulate, static_argnums=0)
    for _ in range(4):
        batch = setup.batch(state.step)
        gradients, _ = gradient(setup.compiled.static, state._replace(params=y), batch, setup.hyperparams)
        updates, of_peer = peer.update(gradients, of_peer, y)
        y, state = optax.apply_updates(y, updates), step(setup, state, batch)[0]
    assert_trees_close(state.params, optax.contrib.schedule_free_eval_params(of_peer, y))
    assert abs(state.params["first"]["w"] - state.optimizer.params["first"]["w"]).max() > 1e-3


def test_the_average_is_what_loads_and_a_branch_goes_on_exactly_with_the_objectives_weights(free):
    fields = free | {"optim.name": "schedule_free", "objective.name": "recall", "checkpoint.milestones": [3]}
    result, arrays = jaxformer.train(fields, "run"), saved("run", 6)
    loaded = jaxformer.load("run").params
    assert set(loaded) == {"embedding", "first", "second"}
    assert sha256(loaded) == result["params_sha256"]
    assert (loaded["first"]["w"] == arrays["params.first.w"]).all()
    assert (loaded["first"]["w"] != arrays["optimizer.params.first.w"]).any()
    jaxformer.train(fields, "again", start_from="run@3")
    np.testing.assert_equal(saved("again", 6), arrays)


def test_an_objectives_weights_have_roles_are_sharded_and_train_under_lora(free):
    fields = free | {"objective.name": "recall"}
    jaxformer.train(fields | {"train.steps": 0}, "base")
    setup, state = start(fields | {"model.pretrained": "base", "adapt.method": "lora", "mesh.fsdp": 2})
    roles = {path.removeprefix("extra_head/"): info.role for path, info in setup.compiled.layout.extra.items()}
    assert roles == {
        "layers_0/bias": "vector",
        "layers_0/kernel": "hidden",
        "layers_1/bias": "vector",
        "layers_1/kernel": "readout",
    }
    assert state.params["extra_head"]["layers_0"]["kernel"].addressable_shards[0].data.shape == (8, 24)
    before = by_path(copy(state.params["extra_head"]))
    after = by_path(step(setup, state)[0].params["extra_head"])
    assert all((after[path] != x).any() for path, x in before.items())


def test_a_teacher_leaves_the_objectives_own_terms(free):
    fields = free | {"objective.name": "recall"}
    jaxformer.train(fields | {"train.steps": 0}, "teacher")
    alone = step(*start(fields))[1]
    taught = step(*start(fields | {"objective.teacher": "teacher", "objective.teacher_weight": 0.0}))[1]
    assert {name: taught[name] for name in alone} == pytest.approx(alone, rel=1e-5)


def test_inspect_lists_roles_optimizers_and_shardings(free, capsys):
    fields = {"optim.name": "muon", "objective.name": "recall", "adapt.freeze_layers": 1, "mesh.fsdp": 2}
    jaxformer.train(free | fields | {"train.steps": 0}, "run")
    assert main(["inspect", "run", "--weights"]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert lines >= {
        "embedding 257 x 16 embedding frozen - x fsdp",
        "first/w 16 x 16 hidden 0 frozen fsdp x -",
        "second/w 16 x 16 hidden 1 muon fsdp x -",
        "extra_head/layers_0/bias 24 vector muon: adam whole",
        "extra_head/layers_1/kernel 24 x 257 readout muon: adam whole",
    }


def test_muon_takes_a_kernel_with_an_axis_of_heads_as_one_matrix(tiny):
    @register("model", "heads")
    class Heads(Family):
        def body(self, module, x, context, source, dropout):
            return nn.DenseGeneral((2, 8), name="split")(x).reshape(x.shape), Scores()

    infos = param_infos(dataclasses.replace(typed(tiny | {"model.family": "heads"}).model, vocab_size=5))
    assert infos["split/bias"].role == "vector"
    gradient = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
    ours, peer = Muon().for_params({"w": infos["split/kernel"]}).build(0.1), optax.contrib.muon(0.1, consistent_rms=0.2)
    found, expected = (
        jax.jit(lambda g, rule=rule: rule.update(g, rule.init(g), g)[0])({"w": gradient.reshape(shape)})["w"]
        for rule, shape in ((ours, (16, 2, 8)), (peer, (16, 16)))
    )
    np.testing.assert_allclose(found.reshape(16, 16), expected, atol=1e-6)


def test_an_optax_transformation_that_averages_out_of_sight_is_refused(tiny):
    @jaxformer.register("optimizer", "hidden_average")
    class HiddenAverage(Optimizer):
        def build(self, lr):
            return optax.contrib.schedule_free_adamw(lr)

    with pytest.raises(jaxformer.UserError, match="neither evaluated nor decayed"):
        jaxformer.train(tiny | {"optim.name": "hidden_average"}, "run")
