"""The sigmoid router, and balancing by a bias."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import expit, softmax
from stepping import start, step
from support import ROOT, typed

import jaxformer
from jaxformer import Experiment, UserError
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.generation import generate_from_ids
from jaxformer.layers.context import Context
from jaxformer.layers.experts import mixture_of_experts
from jaxformer.layers.scores import collecting, pooled
from jaxformer.models.weights import by_path

slow = pytest.mark.slow
RATE = 0.01
BIASED = {"model.num_experts": 4, "model.router": "sigmoid", "model.expert_balancing": "bias"}
BIASED |= {"model.expert_bias_rate": RATE, "model.init": "fan_in", "log.expert_load": True}


class Experts(nn.Module):
    config: object

    @nn.compact
    def __call__(self, x, context):
        with collecting() as scores:
            return mixture_of_experts(self.config, x, context), pooled(scores)


def biases(params):
    return {path: np.array(x) for path, x in by_path(params).items() if "expert_bias" in path}


@pytest.mark.parametrize(
    ("router", "balancing", "normalize"),
    [("sigmoid", "both", True), ("softmax", "bias", False), ("sigmoid", "loss", True)],
)
def test_the_bias_picks_the_experts_and_the_gates_ignore_it(router, balancing, normalize):
    fields = {"width": 8, "num_experts": 5, "init": "fan_in", "activation": "relu", "routed_scale": 2.5}
    fields |= {"router": router, "expert_balancing": balancing, "normalize_gates": normalize}
    module, random = Experts(typed({f"model.{name}": x for name, x in fields.items()}).model), np.random.default_rng(0)
    x, context = random.normal(size=(1, 12, 8)).astype(np.float32), Context(None, padding_mask=np.arange(12)[None] < 9)
    shapes = nn.unbox(jax.eval_shape(module.init, jax.random.key(0), x, context))["params"]
    params = jax.tree.map(lambda like: random.normal(0, 0.4, like.shape).astype(np.float32), shapes)
    out, scores = jax.jit(module.apply)({"params": params}, x, context)

    tokens = x[0, :9].astype(float)
    logits = tokens @ params["router"]["kernel"]
    affinities = expit(logits) if router == "sigmoid" else softmax(logits, 1)
    bias = 0 if balancing == "loss" else params["expert_bias"]["value"]
    chosen = np.argsort(-(affinities + bias))[:, :2]
    assert (chosen != np.argsort(-affinities)[:, :2]).any() == (balancing != "loss")
    up, down = (params["experts"][name]["kernel"] for name in ("up", "down"))
    for token, of_token, experts, actual in zip(tokens, affinities, chosen, out[0], strict=False):
        gates = 2.5 * of_token[experts] / (of_token[experts].sum() if normalize else 1)
        expected = gates @ np.stack([(token @ up[expert]).clip(0) @ down[expert] for expert in experts])
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    counts = np.bincount(chosen.ravel(), minlength=5)
    assert [x.tolist() for x in scores.statistics.values()] == ([] if balancing == "loss" else [counts.tolist()])
    if balancing == "bias":
        assert "balance_loss" not in scores.losses
    else:  # Equations 17 to 20 of DeepSeek-V3's report.
        balance = (5 * counts / 18) @ (affinities / affinities.sum(1, keepdims=True)).mean(0)
        assert np.divide(*scores.losses["balance_loss"]) == pytest.approx(0.01 * balance, rel=1e-5)


def test_a_weight_for_a_loss_that_is_off_is_refused():
    with pytest.raises(UserError, match="expert_balancing=both"):
        typed(BIASED | {"model.balance_loss": 1e-4})


def expected_change(metrics, places):
    """For the layer that runs at these places, from the logged shares of the choices."""
    load = np.mean([[metrics[f"train/expert_load/layer_{place}/{e}"] for e in range(4)] for place in places], 0)
    return RATE * np.sign((0.25 - load).round(6))


def test_only_the_load_moves_the_bias_and_a_refused_step_does_not(tiny):
    setup, state = start(tiny | BIASED | {"model.num_layers": 1, "optim.weight_decay": 0.5, "optim.clip_norm": 1e-3})
    (path,), expected = biases(state.params), np.zeros(4)
    assert not biases(state.optimizer)
    for _ in range(3):
        state, metrics = step(setup, state, lr=0.1)
        expected += expected_change(metrics, [0])
        np.testing.assert_allclose(biases(state.params)[path], expected, atol=1e-7)
    assert expected.any()
    before = biases(state.params)[path]
    state, metrics = step(setup, state, lr=np.inf)
    assert metrics["diverged"]
    np.testing.assert_array_equal(biases(state.params)[path], before)


@slow
def test_the_gates_are_those_of_transformers_deepseek_v3(peer):
    fields = BIASED | {"model.width": 8, "model.num_experts": 8, "model.experts_per_token": 3, "model.bias": True}
    module, random = Experts(typed(fields | {"model.routed_scale": 2.5}).model), np.random.default_rng(0)
    x, kernel, bias = (random.normal(0, 0.5, shape).astype(np.float32) for shape in ((1, 40, 8), (8, 8), 8))
    params = jax.tree.map(np.zeros_like, nn.unbox(jax.jit(module.init)(jax.random.key(0), x, Context(None)))["params"])
    params["experts"]["down"]["bias"] = np.eye(8, dtype=np.float32)  # So feature e of the output is expert e's gate.
    params |= {"router": {"kernel": kernel}, "expert_bias": {"value": bias}}
    settings = {"num_experts_per_tok": 3, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
    expected = peer("peer_experts.deepseek_gates", x[0], kernel, bias, **settings)
    np.testing.assert_allclose(jax.jit(module.apply)({"params": params}, x, Context(None))[0][0], expected, atol=1e-6)


def biases_after(fields, steps=4):
    setup, state = start(fields)
    for _ in range(steps):
        state, _ = step(setup, state)
    return biases(state.params)


@slow
@pytest.mark.parametrize(
    "execution",
    [
        {"mesh.data": 2, "mesh.expert": 2, "train.microbatches": 2, "model.scan_layers": True},
        {"mesh.fsdp": 2, "mesh.context": 2, "mesh.tensor": 2, "model.remat": "full"},
        {"train.microbatches": 4, "optim.average_decay": 0.9},
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_the_bias_is_the_same_however_the_step_is_run(tiny, execution):
    fields = tiny | BIASED | {"model.num_layers": 2, "optim.name": "sgd", "objective.causal_lm.mtp_depth": 1}
    fields |= {"data.packing": "none", "data.seq_len": 32}  # So there is padding.
    expected = biases_after(fields)
    assert [x.any() for x in expected.values()] == [True] * 3
    np.testing.assert_equal(biases_after(fields | execution), expected)


@slow
@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.sampled(1)
def test_a_layer_that_runs_twice_evens_out_the_load_of_both_turns(tiny, scan):
    fields = {"imports": [str(ROOT / "examples/looped.py")], "model.family": "looped", "model.num_layers": 2}
    setup, state = start(tiny | BIASED | fields | {"model.scan_layers": scan})
    state, metrics = step(setup, state)
    expected = [expected_change(metrics, places) for places in ([0, 2], [1, 3])]
    np.testing.assert_allclose(list(biases(state.params).values()), expected)


@slow
def test_both_stacks_of_an_encoder_decoder_balance(tiny):
    fields = {"model.family": "encoder_decoder", "objective.name": "prefix_lm", "model.num_layers": 2}
    assert [x.any() for x in biases_after(tiny | BIASED | fields | {"model.scan_layers": True}, 1).values()] == [
        True
    ] * 4


@slow
def test_it_evens_out_the_load(tiny, optimised):
    def busiest(fields):
        setup, state = start(tiny | BIASED | {"model.num_experts": 8, "train.batch_size": 32} | fields)
        loads = []
        for _ in range(150):
            state, metrics = step(setup, state, lr=0.003)
            loads.append([metrics[f"train/expert_load/layer_0/{expert}"] for expert in range(8)])
        return 8 * np.mean(loads[-50:], 0).max()

    found = [busiest({"model.expert_bias_rate": rate}) for rate in (0, 0.005)]
    assert found[0] > 1.5
    assert found[1] < 1.1


@slow
def test_a_run_resumes_bit_for_bit_and_is_loaded_with_its_bias(tiny):
    fields = tiny | BIASED | {"model.expert_bias_rate": 0.1, "optim.schedule": "constant"}
    whole = jaxformer.train(fields, "whole")
    jaxformer.train(fields | {"train.steps": 3}, "parts")
    assert jaxformer.train(fields, "parts")["params_sha256"] == whole["params_sha256"]
    model = jaxformer.load("parts")
    (bias,) = biases(model.params).values()
    assert bias.any()
    np.testing.assert_equal(biases(model.params), biases(jaxformer.load("whole").params))
    tokens = [np.arange(97, 102)]
    (written,) = generate_from_ids(model, tokens, DecodeConfig(max_new_tokens=6))
    row = np.r_[tokens[0], written["tokens"]][None]
    assert np.asarray(model.run({"inputs": row}))[0, 4:-1].argmax(-1).tolist() == written["tokens"]
    with pytest.raises(UserError, match="expert_balancing=bias"):
        jaxformer.export("whole", "out")


@slow
@pytest.mark.parametrize(
    ("base", "more", "moves"),
    [
        (BIASED, {"adapt.method": "lora"}, False),
        (BIASED, {"adapt.method": "lora", "adapt.train": ["expert_bias"]}, True),
        (BIASED, {"adapt.freeze": ["expert_bias"]}, False),
        ({"model.num_experts": 4}, {"adapt.method": "lora", "model.expert_balancing": "bias"}, True),
    ],
    ids=["lora", "named", "frozen", "new"],
)
@pytest.mark.sampled(2)
def test_the_bias_is_frozen_as_a_weight_is(tiny, base, more, moves):
    jaxformer.train(tiny | base | {"train.steps": 2}, "base")
    fields = {path: value for path, value in tiny.items() if not path.startswith("model.")}
    jaxformer.train(fields | {"model.pretrained": "base", "train.steps": 1} | more, "run")
    (before,) = biases(jaxformer.load("base").params).values() or [0]
    (after,) = biases(jaxformer.load("run").params).values()
    assert (after != before).any() == moves


@slow
def test_stacked_trials_each_have_their_own_bias(tiny):
    fields = tiny | BIASED | {"train.steps": 3}
    jaxformer.sweep(Experiment(fields, [{}], seeds=[0, 1]), "sweep", stack=2)
    runs = {json.loads(file.read_text())["seed"]: file.parent for file in Path("sweep").resolve().rglob("config.json")}
    stacked = [biases(jaxformer.load(runs[seed]).params) for seed in (0, 1)]
    jaxformer.train(fields | {"seed": 1}, "alone")
    np.testing.assert_equal(stacked[1], biases(jaxformer.load("alone").params))
    assert any((stacked[0][path] != x).any() for path, x in stacked[1].items())
