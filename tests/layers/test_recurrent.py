"""Gated DeltaNet and Mamba-2 as whole layers: against float64 recurrences, and with all that a model is used for."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from descent import assert_descends
from stepping import curve, start
from support import loaded, logits, model_with_weights, typed

from jaxformer import UserError
from jaxformer.inference import checks
from jaxformer.inference.decode import cache_bytes
from jaxformer.layers.context import Context
from jaxformer.layers.layer import OptionModule
from jaxformer.models.network import random_params
from jaxformer.models.params import param_infos
from jaxformer.models.weights import by_path
from jaxformer.training.checks import check_run

slow = pytest.mark.slow
DELTA = {"model.attention": "gated_deltanet"}
MAMBA = {"model.attention": "mamba2", "model.mamba2.state_size": 6}
HYBRID = DELTA | {"model.num_layers": 4, "model.layer_overrides": {"1::2": {"attention": "softmax"}}}
BOTH = pytest.mark.parametrize("mixer", [DELTA, MAMBA], ids=["gated_deltanet", "mamba2"])


def settings(name, **values):
    return {"model.attention": name} | {f"model.{name}.{key}": value for key, value in values.items()}


def silu(x):
    return x / (1 + np.exp(-x))


def by_token(config, weights, x):
    """One document through the papers' equations, a token and a head at a time, in float64."""
    mixer, w = config.attention, jax.tree.map(np.float64, weights)
    is_delta = mixer.option_name == "gated_deltanet"
    heads, key_dim, value_dim, groups = mixer.sizes(config)

    def linear(name, x):
        return x @ w[name]["kernel"] + w[name].get("bias", 0)

    def convolved(name, dim):
        y, conv = linear(name, x), w[f"{name}_conv"]
        columns = [
            np.convolve(column, taps[::-1])[: len(x)] for column, taps in zip(y.T, conv["kernel"].T, strict=True)
        ]
        return silu(np.transpose(columns) + conv.get("bias", 0)).reshape(len(x), -1, dim)

    q, k, v = convolved("query", key_dim), convolved("key", key_dim), convolved("value", value_dim)
    step = np.logaddexp(0, linear("step", x) + w["step_bias"]) if "step" in w else np.zeros((len(x), heads))
    decay, y = np.exp(-step * np.exp(w.get("log_rate", 0))), np.zeros_like(v)
    for head in range(heads):
        state, group = np.zeros((value_dim, key_dim)), head // (heads // groups)
        for t in range(len(x)):
            query, key, value = q[t, group], k[t, group], v[t, head]
            if is_delta:
                query, key = (each / np.sqrt(each @ each + 1e-6) for each in (query, key))
                beta = (1 + mixer.negative_eigenvalues) / (1 + np.exp(-linear("beta", x[t])[head]))
                kept = decay[t, head] * (np.eye(key_dim) - beta * np.outer(key, key))
                state = state @ kept + beta * np.outer(value, key)
                y[t, head] = state @ query / np.sqrt(key_dim)
            else:
                state = decay[t, head] * state + step[t, head] * np.outer(value, key)
                y[t, head] = state @ query + w["skip"][head] * value

    def normalised(y):
        return y / np.sqrt((y**2).mean(-1, keepdims=True) + config.norm_eps)

    gate = silu(linear("gate", x))
    if is_delta:
        return linear("out", (normalised(y) * w["norm_scale"]).reshape(len(x), -1) * gate)
    y = normalised((y.reshape(len(x), -1) * gate).reshape(len(x), groups, -1))
    return linear("out", y.reshape(len(x), -1) * w["norm_scale"])


@pytest.mark.parametrize(
    "fields",
    [
        settings("gated_deltanet", negative_eigenvalues=True, value_heads=6, key_heads=3, key_dim=5, value_dim=7),
        settings("mamba2", expand=3, head_dim=8, groups=3, state_size=5) | {"model.bias": True},
        pytest.param(DELTA, marks=slow),
        pytest.param(settings("gated_deltanet", decay=False, conv_size=1) | {"model.bias": True}, marks=slow),
        pytest.param(settings("mamba2", conv_bias=False, conv_size=7), marks=slow),
    ],
    ids=lambda fields: ",".join(map(str, fields.values())),
)
def test_each_packed_document_comes_out_as_the_recurrence_gives_it_alone(fields):
    model, variables = model_with_weights(fields | {"model.num_layers": 1})
    config, weights = model.config, variables["params"]["decoder"]["layer_0"]["attention"]
    if "step_bias" in weights:
        weights["step_bias"] -= 6  # So that the state lasts across chunks.
    segments = np.array([np.repeat([1, 2, 3, 4, 0], [3, 1, 2, 135, 9]), np.repeat([1, 2], [64, 86])])
    x, mixer = np.random.default_rng(1).normal(size=(2, 150, 16)).astype(np.float32), config.attention
    inputs = x, Context(None, segments), mixer.init_state(config, 2)
    y = jax.jit(lambda *inputs: OptionModule(config).apply({"params": weights}, mixer, *inputs)[0])(*inputs)
    for row, of_row in enumerate(segments):
        for document in set(of_row) - {0}:
            own = of_row == document
            np.testing.assert_allclose(y[row][own], by_token(config, weights, x[row, own]), atol=3e-4)


def shortcut_error(fields, shortcut, length):
    """What the automatic check of a user's mixer would measure."""
    model = loaded({"model.num_layers": 1} | fields, length)
    features = checks._random_rows(model.config, 4, length)
    return jax.jit(checks._error, static_argnums=(0, 1))(model.config, shortcut, model.params, features)


@pytest.mark.parametrize("mixer", [pytest.param(DELTA, marks=slow), MAMBA], ids=["gated_deltanet", "mamba2"])
def test_decoding_after_padded_prompts_equals_one_pass(mixer):
    assert shortcut_error(mixer, "kv_cache", 20) < checks.TOLERANCE


@slow
@pytest.mark.parametrize("shortcut", ["kv_cache", "output_positions", "shared_rows", "short_rows"])
@pytest.mark.parametrize("fields", [MAMBA, HYBRID | {"model.position": "relative"}], ids=["mamba2", "hybrid"])
def test_each_shortcut_equals_the_plain_path(fields, shortcut):
    assert shortcut_error(fields, shortcut, 100) < checks.TOLERANCE


@slow
@pytest.mark.parametrize(
    "fields",
    [
        DELTA | {"model.gated_deltanet.negative_eigenvalues": True, "data.seq_len": 80},
        MAMBA | {"model.dtype": "bfloat16"},
        HYBRID | {"model.scan_layers": True, "model.remat": "full"},
    ],
    ids=["gated_deltanet", "mamba2", "hybrid"],
)
def test_the_automatic_checks_find_no_leak(tiny, fields):
    run, state = start(tiny | fields)
    check_run(run, state.params, built_in=True)


@BOTH
def test_the_decode_state_does_not_grow(mixer):
    model = loaded(mixer | {"model.num_layers": 1})
    heads, key_dim, value_dim, groups = model.config.attention.sizes(model.config)
    numbers = heads * key_dim * value_dim + 3 * (heads * value_dim + 2 * groups * key_dim)
    assert {cache_bytes(model.config, model.params, length) for length in (8, 4096)} == {4 * numbers}


@BOTH
def test_only_the_projections_are_matrices(mixer):
    infos = param_infos(loaded(mixer | {"model.num_layers": 1}).config)
    infos = {path.partition("/attention/")[2]: info for path, info in infos.items() if "/attention/" in path}
    matrices = {path.removesuffix("/kernel") for path, info in infos.items() if info.role != "vector"}
    assert matrices - {"beta"} == {"query", "key", "value", "gate", "step", "out"}
    assert infos["out/kernel"].role == "output"
    assert {"log_rate", "step_bias", "value_conv/kernel"} < infos.keys()


@slow
@pytest.mark.parametrize(("mixer", "least_rate"), [(DELTA, 0), (MAMBA, 1)])
def test_steps_rates_and_taps_start_as_in_the_papers(mixer, least_rate):
    fields = {"model.num_layers": 1, "model.width": 256, "model.num_heads": 128, "model.vocab_size": 5}
    params = by_path(nn.unbox(jax.jit(random_params, static_argnums=0)(typed(mixer | fields).model, jax.random.key(0))))
    own = {path.partition("/attention/")[2]: np.asarray(x) for path, x in params.items()}
    for values, low, high in (
        (np.log10(np.logaddexp(0, own["step_bias"])), -3, -1),
        (np.exp(own["log_rate"]), least_rate, 16),
        (own["value_conv/kernel"], -0.5, 0.5),
    ):
        shares = np.quantile((values - low) / (high - low), [0, 0.5, 1])
        np.testing.assert_allclose(shares, [0.03, 0.5, 0.97], atol=0.12)
        assert 0 <= shares[0] < shares[2] <= 1


@slow
def test_a_scanned_hybrid_equals_the_unrolled_one():
    model, variables = model_with_weights(HYBRID)
    scanned = type(model)(dataclasses.replace(model.config, scan_layers=True))
    tokens = np.random.default_rng(0).integers(23, size=(2, 12))
    np.testing.assert_allclose(logits(scanned, variables, tokens), logits(model, variables, tokens), atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model.family": "encoder", "objective.name": "masked_lm"}, "reads from left to right"),
        ({"model.family": "encoder_decoder", "objective.name": "span_corruption"}, "reads from left to right"),
        ({"model.family": "prefix_decoder", "objective.name": "prefix_lm"}, "has no prefix"),
        ({"model.window": 4, "model.attention_softcap": 2.0}, "model.window, model.attention_softcap would have no"),
        ({"model.attention_sinks": True}, "model.attention_sinks would have no effect"),
        ({"model.position": "alibi"}, "model.position would have no effect"),
        ({"model.prefix_tokens": 2}, "model.prefix_tokens would have no effect"),
        ({"model.num_kv_heads": 1}, "model.num_kv_heads would have no effect"),
        ({"model.layer_overrides": {"0": {"window": 4}, "1": {"attention": "softmax"}}}, "model.window would have"),
        ({"model.gated_deltanet.key_heads": 3}, "key_heads=3 must divide the 4 heads"),
        (settings("mamba2", groups=3), "groups=3 must divide the 8 heads"),
        (settings("mamba2", head_dim=100), "is 256, which heads of 100 do not fill"),
    ],
)
def test_what_has_no_meaning_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        typed(DELTA | fields)


def test_an_image_encoder_is_refused():
    with pytest.raises(UserError, match="reads from left to right"):
        param_infos(loaded(DELTA | {"model.family": "vit"}, head="sequence").config)


def test_in_a_hybrid_the_settings_of_attention_go_to_its_layers():
    fields = {"model.window": 4, "model.num_kv_heads": 2, "model.position": "alibi", "model.qk_norm": True}
    infos = param_infos(loaded(HYBRID | fields).config)
    assert [infos[f"decoder/layer_{index}/attention/key/kernel"].shape for index in (0, 1)] == [(16, 16), (16, 8)]


SHARED_KEYS = settings("gated_deltanet", key_heads=1, value_heads=4)


@slow
@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        (SHARED_KEYS, {"data": 2, "fsdp": 2, "tensor": 2}),
        (MAMBA, {"data": 2, "fsdp": 2, "tensor": 2}),
        (MAMBA | {"model.mamba2.groups": 2}, {"context": 2, "tensor": 2}),
        (settings("gated_deltanet", value_heads=3), {"context": 2, "tensor": 2}),
    ],
    ids=["gated_deltanet", "mamba2", "groups", "uneven heads"],
)
@pytest.mark.sampled(2)
def test_a_mesh_gives_the_curve_of_one_device(tiny, model, mesh):
    fields = tiny | model | {"model.init": "fan_in", "optim.name": "sgd", "optim.lr": 0.1, "data.seq_len": 80}
    sharded = fields | {f"mesh.{axis}": size for axis, size in mesh.items()}
    np.testing.assert_allclose(curve(sharded), curve(fields), rtol=1e-4, atol=1e-6)


@slow
@pytest.mark.parametrize("mixer", [DELTA, MAMBA], ids=["gated_deltanet", "mamba2"])
def test_it_descends_under_muon_and_mup_in_bfloat16(tiny, mixer):
    fields = {"optim.name": "muon", "model.base_width": 8, "model.dtype": "bfloat16", "model.init": "fan_in"}
    assert_descends(tiny | mixer | fields, 2e-3)
