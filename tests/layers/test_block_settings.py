"""The gate, sinks, norm placements, the parallel residual and value residuals: alone and together."""

import dataclasses

import jax
import numpy as np
import pytest
from reference_decoder import reference_logits
from support import assert_decodes_as_it_reads, assert_trees_close, loaded, logits, model_with_weights

from jaxformer import UserError, register
from jaxformer.kernels import attention
from jaxformer.layers.attention import AttentionKind
from jaxformer.layers.block import Block
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.linear import Linear
from jaxformer.layers.options import Mlp
from jaxformer.layers.scores import Scores
from jaxformer.models import Family
from jaxformer.models.weights import by_path
from jaxformer.objectives import Model
from jaxformer.training.checks.fields import warn_of_unread_fields

TOKENS = np.random.default_rng(0).integers(23, size=(2, 12), dtype=np.int32)
OF_ATTENTION = {"attention_gate": True, "attention_sinks": True, "value_residuals": True}
ALL = OF_ATTENTION | {"norm_placement": "sandwich", "parallel_residual": True}
HYBRID = {"num_layers": 6, "layer_overrides": {"0::2": {"attention": "gated_deltanet"}}}
SIZES = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "rms_norm_eps": 1e-5}
ONE_LAYER = {"position": "none", "num_layers": 1, "num_kv_heads": 2, "mlp_dim": 24}
ONLY_ATTENTION = ONE_LAYER | {"norm": "none", "mlp": "none"}
PROJECTIONS = {"query": "q", "key": "k", "value": "v", "out": "o"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def under_model(fields):
    return {f"model.{name}": value for name, value in fields.items()}


def build(fields):
    """The model, its embeddings of TOKENS, and its layers' weights."""
    model = loaded(under_model(fields))
    params = jax.device_get(model.params)
    return model, params["embedding"][TOKENS], [params["decoder"][f"layer_{i}"] for i in range(model.config.num_layers)]


def hidden(model):
    return jax.jit(lambda params: Model.of(model.config, params).read({"inputs": TOKENS}).hidden)(model.params)


def rms(x, weights):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * np.asarray(weights["scale"])


def renamed(weights, names, pattern="{}"):
    """As PyTorch calls them."""
    return {
        f"{pattern.format(theirs)}.{'bias' if leaf == 'bias' else 'weight'}": x
        for ours, theirs in names.items()
        for leaf, x in weights[ours].items()
    }


def of_llama(layer):
    mlp = renamed(layer["feed_forward"], {name: name for name in ("gate", "up", "down")}, "mlp.{}_proj")
    return mlp | renamed(layer["attention"], PROJECTIONS, "self_attn.{}_proj")


@pytest.mark.slow
def test_the_gate_is_qwen3_nexts(peer):
    model, x, (layer,) = build(ONE_LAYER | {"mlp": "none", "qk_norm": True, "attention_gate": True})
    ours = layer["attention"]
    weights = renamed(ours, PROJECTIONS, "{}_proj")
    by_head = [ours[name]["kernel"].reshape(16, 4, 4) for name in ("query", "gate")]
    weights["q_proj.weight"] = np.concatenate(by_head, axis=-1).reshape(16, 32)
    weights |= {f"{name[0]}_norm.weight": ours[f"{name}_norm"]["scale"] - 1 for name in ("query", "key")}
    mixed = peer("hf_layer", "qwen3_next", "Qwen3NextAttention", SIZES, weights, rms(x, layer["attention_norm"]))
    np.testing.assert_allclose(hidden(model), rms(x + mixed, model.params["decoder"]["final_norm"]), atol=1e-4)


@pytest.mark.slow
def test_sinks_are_gpt_osss(peer):
    model, x, (layer,) = build(ONLY_ATTENTION | {"attention_sinks": True, "bias": True})
    weights = renamed(layer["attention"], PROJECTIONS, "{}_proj") | {"sinks": layer["attention"]["sinks"]}
    mixed = peer("hf_layer", "gpt_oss", "GptOssAttention", SIZES, weights, x)
    np.testing.assert_allclose(hidden(model), x + mixed, atol=1e-4)


@pytest.mark.slow
def test_sandwich_norms_are_gemma_2s(peer):
    model, x, (layer,) = build(ONE_LAYER | {"norm_placement": "sandwich", "activation": "geglu"})
    norms = {"attention": "input", "attention_output": "post_attention"}
    norms |= {"feed_forward": "pre_feedforward", "feed_forward_output": "post_feedforward"}
    weights = {f"{theirs}_layernorm.weight": layer[f"{ours}_norm"]["scale"] - 1 for ours, theirs in norms.items()}
    settings = SIZES | {"intermediate_size": 24, "query_pre_attn_scalar": 4, "attn_logit_softcapping": None}
    expected = peer("hf_layer", "gemma2", "Gemma2DecoderLayer", settings, weights | of_llama(layer), x)
    np.testing.assert_allclose(hidden(model), rms(expected, model.params["decoder"]["final_norm"]), atol=1e-4)


@pytest.mark.slow
def test_reordered_norms_are_olmo_2s(peer):
    fields = {"norm_placement": "reordered", "activation": "swiglu", "qk_norm": True, "qk_norm_across_heads": True}
    model, x, (layer,) = build(ONE_LAYER | fields)
    norms = {"attention_output_norm": "attention", "feed_forward_output_norm": "feedforward"}
    weights = of_llama(layer) | renamed(layer, norms, "post_{}_layernorm")
    weights |= renamed(layer["attention"], {"query_norm": "q", "key_norm": "k"}, "self_attn.{}_norm")
    expected = peer("hf_layer", "olmo2", "Olmo2DecoderLayer", SIZES | {"intermediate_size": 24}, weights, x)
    np.testing.assert_allclose(hidden(model), rms(expected, model.params["decoder"]["final_norm"]), atol=1e-4)


@pytest.mark.slow
def test_the_parallel_residual_is_gpt_neoxs(peer):
    fields = {"parallel_residual": True, "norm": "layernorm", "bias": True, "activation": "gelu_exact"}
    model, x, (layer,) = build(ONE_LAYER | fields | {"num_kv_heads": 4})
    parts = [layer["attention"][name] for name in ("query", "key", "value")]
    by_head = jax.tree.map(lambda y: y.reshape(-1, 4, 4), parts)
    fused = jax.tree.map(lambda *each: np.stack(each, 2).reshape(-1, 48).squeeze(), *by_head)
    weights = renamed(layer["attention"] | {"all": fused}, {"all": "query_key_value", "out": "dense"}, "attention.{}")
    weights |= renamed(layer["feed_forward"], {"up": "h_to_4h", "down": "4h_to_h"}, "mlp.dense_{}")
    weights |= renamed(layer, {"attention_norm": "input", "feed_forward_norm": "post_attention"}, "{}_layernorm")
    settings = {"hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 24, "use_parallel_residual": True}
    y, last = peer("hf_layer", "gpt_neox", "GPTNeoXLayer", settings, weights, x), model.params["decoder"]["final_norm"]
    np.testing.assert_allclose(hidden(model), rms(y - y.mean(-1, keepdims=True), last) + last["bias"], atol=1e-4)


@pytest.mark.slow
def test_value_residuals_are_those_of_x_transformers(peer):
    model, x, layers = build(ONLY_ATTENTION | {"value_residuals": True, "num_layers": 3})
    names = PROJECTIONS | {"out": "out", "value_mix": "value_residual_mix.0"}
    weights = [renamed(ours := each["attention"], {name: names[name] for name in ours}, "to_{}") for each in layers]
    dealt = np.arange(16).reshape(4, 4)[[0, 2, 1, 3]].ravel()  # It deals query heads out to the key heads in turn.
    for each in weights:
        each |= {"to_q.weight": each["to_q.weight"][:, dealt], "to_out.weight": each["to_out.weight"][dealt]}
    np.testing.assert_allclose(hidden(model), peer("value_residual_stack", weights, x, 4, 2), atol=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        ALL | {"num_kv_heads": 2, "position": "alibi", "window": 4, "attention_softcap": 2.0, "bias": True},
        slow(ALL | {"num_layers": 4, "layer_overrides": {"0": {"value_residuals": False}, "2": {"num_heads": 4}}}),
        slow(OF_ATTENTION | {"attention": "latent", "norm_placement": "reordered", "bias": True}),
        slow(ALL | {"attention": "linear", "attention_sinks": False}),
    ],
    ids=str,
)
def test_together_they_give_a_packed_document_the_logits_of_float64(fields):
    module, variables = model_with_weights(under_model(fields))
    segments, positions = np.array([[1] * 5 + [2] * 7]), np.array([[*range(5), *range(7)]])
    expected = reference_logits(module.config, variables["params"], TOKENS[0, 5:])
    np.testing.assert_allclose(logits(module, variables, TOKENS[:1], segments, positions)[0, 5:], expected, atol=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        ALL | {"num_kv_heads": 2, "window": 4},
        {"attention": "latent", "attention_sinks": True, "bias": True, "num_layers": 1},
        slow({"attention": "latent", "attention_sinks": True, "attention_gate": True, "num_kv_heads": 2}),
        slow({"attention": "latent", "value_residuals": True}),
        slow(ALL | HYBRID | {"num_layers": 4}),
        slow(ALL | {"prefix_tokens": 2, "position": "relative"}),
        slow(ALL | {"attention": "linear", "attention_sinks": False}),
        slow(ALL | {"attention": "transformer_xl", "transformer_xl.segment": 4, "transformer_xl.stop_gradient": False}),
    ],
    ids=str,
)
def test_decoding_from_the_cache_after_padded_prompts_equals_reading_the_row(fields):
    assert_decodes_as_it_reads(build(fields)[0], TOKENS, atol=2e-4)


@pytest.mark.parametrize(
    ("fields", "mixing"),
    [({"num_layers": 3, "mlp": "none"}, [1, 2]), slow(HYBRID, [3, 5])],
    ids=["plain", "hybrid"],
)
def test_layers_after_the_first_values_are_scanned_and_give_the_same_gradients(fields, mixing, caplog):
    dropout = Dropout(jax.random.split(jax.random.key(0), 2), 0.2)

    def traced(**execution):
        module, variables = model_with_weights(under_model(ALL | fields | execution))

        def loss(variables):
            output = module.apply(variables, {"inputs": TOKENS}, dropout=dropout, watch_logits=True)
            return (output.logits() ** 2).mean(), output.scores.peaks

        logistics = str(jax.make_jaxpr(loss)(variables)).count("= logistic")
        return logistics, jax.jit(jax.grad(loss, has_aux=True))(variables)

    (unrolled, plain), (looped, scanned) = traced(), traced(scan_layers=True, remat="full")
    assert looped < unrolled
    assert "no effect" not in caplog.text
    assert_trees_close(scanned, plain, atol=1e-4)
    gradients = by_path(plain[0])
    assert all(gradient.any() for gradient in gradients.values())
    assert [i for i in range(6) if any(f"layer_{i}/attention/value_mix" in path for path in gradients)] == mixing


@pytest.mark.slow
def test_a_layer_that_runs_twice_mixes_in_its_own_first_values():
    @register("model", "looped")
    class Looped(Family):
        def layer_order(self, config):
            return [0, 0]

    looped, _, (layer,) = build({"value_residuals": True, "family": "looped", "num_layers": 1, "remat": "full"})
    first = layer | {"attention": {name: x for name, x in layer["attention"].items() if name != "value_mix"}}
    params = jax.device_get(looped.params)
    params["decoder"] |= {"layer_0": first, "layer_1": layer}
    expected = reference_logits(build({"value_residuals": True})[0].config, params, TOKENS[0])
    np.testing.assert_allclose(looped.run({"inputs": TOKENS})[0], expected, atol=1e-4)


@pytest.mark.slow
def test_a_users_carry_beside_the_first_values_still_unrolls_the_layers():
    @register("mlp", "summing")
    class Summing(Mlp):
        def __call__(self, module, x, context):
            context.carry["sum"] = context.carry.get("sum", 0) + x
            return context.carry["sum"]

    model = build({"value_residuals": True, "mlp": "summing", "num_layers": 3})[0]
    scanned = dataclasses.replace(model, config=dataclasses.replace(model.config, scan_layers=True))
    np.testing.assert_allclose(hidden(scanned), hidden(model), atol=1e-5)


def test_a_users_mix_and_residual_take_the_settings():
    @register("attention", "twice")
    class Twice(AttentionKind):
        def mix(self, module, inputs):
            return (super().mix(module, inputs)[0] + super().mix(module, inputs)[0]) / 2, Scores()

    @register("block", "sandwich")
    class Sandwich(Block):
        def residual(self, module, name, x, branch, context):
            return x + module.norm(branch(module.norm(x, f"{name}_norm")), f"{name}_output_norm")

    ours = build(ALL | {"attention": "twice", "block": "sandwich", "norm_placement": "pre"})[0]
    expected = reference_logits(build(ALL)[0].config, jax.device_get(ours.params), TOKENS[0])
    np.testing.assert_allclose(ours.run({"inputs": TOKENS})[0], expected, atol=1e-4)


def test_those_that_a_users_part_leaves_out_are_named(caplog):
    @register("attention", "bare")
    class Bare(AttentionKind):
        def mix(self, module, inputs):
            return attention(inputs.q, inputs.q, inputs.q, causal=True), Scores()

    @register("block", "serial")
    class Serial(Block):
        def __call__(self, module, x, context):
            return x + module.mixer(x, context)

    model = loaded(under_model(ALL | {"attention": "bare", "block": "serial", "position": "none"}))
    warn_of_unread_fields(model.config, {"inputs": TOKENS})
    named = {message.split("=")[0].removeprefix("model.") for message in caplog.messages}
    assert named == ALL.keys() - {"attention_gate"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attention": "gated", "attention_gate": True}, "Rename yours"),
        ({"attention": "linear", "attention_sinks": True}, "model.attention_sinks acts on each pair"),
        ({"attention": "transformer_xl", "value_residuals": True}, "stop_gradient=False"),
        ({"value_residuals": True, "layer_overrides": {"1": {"num_kv_heads": 1}}}, "the same num_kv_heads"),
        ({"attention": "mamba2", "value_residuals": True}, "model.value_residuals would have no effect"),
        ({"value_residuals": True, "num_layers": 1}, "unless two attention layers"),
        (
            {"value_residuals": True, "num_layers": 4, "layer_overrides": {":3": {"attention": "gated_deltanet"}}},
            "unless two attention layers",
        ),
        ({"norm_placement": "reordered", "attention_norm": False}, "no norm for model.attention_norm"),
        ({"family": "lstm", "attention_sinks": True}, "model.attention_sinks"),
        ({"family": "lstm", "layer_scale": 0.1}, "model.layer_scale"),
    ],
)
def test_what_cannot_work_is_refused_by_name(fields, message):
    @register("attention", "gated")
    class Gated(AttentionKind):
        def mix(self, module, inputs):
            heads, scores = super().mix(module, inputs)
            return heads * Linear(module.config, 16, 16, name="gate")(inputs.source).reshape(heads.shape), scores

    with pytest.raises(UserError, match=message):
        model_with_weights(under_model(fields))
