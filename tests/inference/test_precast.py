"""Generation in bfloat16 casts its weights once, and gets the logits of casting them for each token."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.extend import core
from lowered import PLAIN_GPU, equations, recording
from support import loaded

import jaxformer
from jaxformer.inference import decode as steps
from jaxformer.layers.attention import AttentionKind
from jaxformer.layers.precast import PRECAST
from jaxformer.layers.scores import Scores
from jaxformer.models.weights import by_path, nested

MODELS = {
    "tied": {"bias": True, "norm": "layernorm", "num_experts": 2},
    "untied": {"tie_embeddings": False, "readout_transform": True, "prefix_tokens": 2, "adapter_size": 4},
    "experts": {"num_experts": 4, "shared_experts": 1, "bias": True},
    "latent": {"attention": "latent", "bias": True},
    "lstm": {"family": "lstm"},
    "encoder_decoder": {"family": "encoder_decoder"},
}
SLOW = [("untied", True), ("experts", True), ("latent", True), ("lstm", False), ("encoder_decoder", False)]


def model_of(fields, updates=False):
    fields = {"num_layers": 1, "dtype": "bfloat16"} | fields
    model = loaded({f"model.{name}": value for name, value in fields.items()})
    params, rng = by_path(model.params), np.random.default_rng(1)
    for path in [path for path in params if updates and path.endswith("/kernel")]:  # DoRA's, on every matrix.
        (*experts, inputs, outputs), module = params[path].shape, path.removesuffix("kernel")
        shapes = {"a": (*experts, inputs, 2), "b": (*experts, 2, outputs), "magnitude": (*experts, outputs)}
        params |= {f"{module}lora_{name}": np.float32(rng.normal(0, 0.3, shape)) for name, shape in shapes.items()}
        params[f"{module}lora_scale"] = np.float32(2)
    return dataclasses.replace(model, params=jax.tree.map(jax.numpy.asarray, nested(params)))


def casts_of_weights(trace):
    """The shapes of the arrays that a token's step casts to bfloat16, and that depend on the weights alone."""
    (loop,) = (each for each in trace.jaxpr.jaxpr.eqns if each.primitive.name == "while")
    body, count = loop.params["body_jaxpr"].jaxpr, loop.params["body_nconsts"]
    fixed, found = set(body.invars[:count]), []
    for equation in body.eqns:
        inputs = [x for x in equation.invars if not isinstance(x, core.Literal)]
        if inputs and all(x in fixed for x in inputs):
            fixed.update(equation.outvars)
            result = equation.outvars[0].aval
            if result.dtype == "bfloat16" and inputs[0].aval.dtype == "float32" and result.size > 1:
                found.append(result.shape)
    assert any(each.primitive.name == "dot_general" for each in equations(body))
    return found


def loops(monkeypatch, model, **options):
    with recording(monkeypatch) as seen:
        outputs = jaxformer.generate(model, "abc", max_new_tokens=4, **options)["outputs"]
    return seen, outputs, [casts_of_weights(trace) for name, trace, _ in seen if name == "advance"]


@pytest.mark.parametrize(
    ("name", "updates"), [("tied", False), *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)]
)
@pytest.mark.sampled(2)
def test_a_token_casts_no_weight_and_gets_the_same_logits(monkeypatch, name, updates):
    monkeypatch.setattr(steps, "MAX_COPIED_WEIGHTS", 0)  # As on an accelerator.
    model = model_of(MODELS[name], updates)
    seen, _, casts = loops(monkeypatch, model)
    assert casts == [[]]
    state, variables, *_ = seen[-1][2]
    kept = by_path(variables[PRECAST])
    assert {str(x.dtype) for x in kept.values()} == {"bfloat16"}
    assert not [path for path in kept if "router" in path or "norm" in path]

    ids, memory = np.array([7], np.int32), jax.tree.map(lambda x: jax.numpy.ones(x.shape, x.dtype), state.cache)
    step = jax.jit(
        lambda own: steps.decode_step(model.config, own, memory, ids, ids, 32, True)[0],
        # Otherwise a CPU may skip a rounding that it can see both ends of.
        compiler_options={"xla_allow_excess_precision": False},
    )
    # Only the order of a float32 sum may differ. One more rounding to bfloat16 would move a logit by 1e-3.
    np.testing.assert_allclose(step(variables), step({"params": model.params}), rtol=0, atol=1e-6)


def test_the_reading_finds_casts_where_there_are_some(monkeypatch):
    monkeypatch.setattr("jaxformer.inference.generation.with_precast", lambda model, variables, *_: variables)
    assert len(loops(monkeypatch, model_of({}))[2][0]) == 7  # Four of attention, two of the feed-forward, the table.


@pytest.mark.slow
def test_every_way_of_decoding_shares_one_cast(monkeypatch):
    model, names = model_of({}), []
    for options in ({}, {"temperature": 1.0, "top_k": 5}, {"beams": 2}, {"regex": "[a-z]{4}"}):
        seen, _, casts = loops(monkeypatch, model, **options)
        assert casts
        assert not any(casts)
        names += [name for name, *_ in seen]
    assert names.count("_precast") == 1


@pytest.mark.slow
def test_a_users_model_casts_once_too_when_its_cache_is_verified(monkeypatch):
    @jaxformer.register("attention", "values")
    class Values(AttentionKind):
        def mix(self, module, inputs):
            return inputs.keys_values(inputs.source)[1], Scores()

    assert loops(monkeypatch, model_of({"attention": "values", "num_layers": 2, "scan_layers": True}))[2] == [[]]


def test_float32_makes_no_copy(monkeypatch):
    with recording(monkeypatch, PLAIN_GPU) as seen:
        jaxformer.generate(model_of({"dtype": "float32"}), "abc", max_new_tokens=2)
    assert PRECAST not in seen[-1][2][1]
