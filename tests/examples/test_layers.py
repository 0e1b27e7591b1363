"""The examples that change a layer, each against another library or another way to the same result."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from reference_decoder import attend, reference_logits
from scipy.special import expit, log_softmax, softmax
from support import ROOT, assert_decodes_as_it_reads, loaded

import jaxformer
from jaxformer.inference.scoring import likelihoods
from jaxformer.objectives import Model

TOKENS = np.random.default_rng(0).integers(256, size=(2, 12), dtype=np.int32)
BARE = {"position": "none", "norm": "none", "mlp": "none", "num_layers": 1}  # The embeddings plus the mixer's output.


def example(name, folder="examples", **fields):
    """The model, its embeddings of TOKENS, and its layers' weights."""
    imports = {"imports": [str(ROOT / folder / f"{name}.py")]}
    model = loaded(imports | {f"model.{path}": value for path, value in fields.items()})
    params = jax.device_get(model.params)
    return model, params["embedding"][TOKENS], [params["decoder"][f"layer_{i}"] for i in range(model.config.num_layers)]


def hidden(model, **features):
    batch = {"inputs": TOKENS} | features
    return jax.jit(lambda params: Model.of(model.config, params).read(batch).hidden)(model.params)


def test_differential_attention_equals_its_formula_in_float64():
    model, x, (layer,) = example("differential_attention", attention="differential", num_kv_heads=2, **BARE)
    weights, pairs = layer["attention"], []
    q, k, v, share = (x.astype(float) @ weights[name]["kernel"] for name in ("query", "key", "value", "share"))
    for pair in range(2):
        keys, values = (y[..., 4 * pair : 4 * pair + 4] for y in (k, v))
        first, second = (
            softmax(np.where(np.tri(12), queries @ keys.swapaxes(1, 2) / 2, -np.inf), -1)
            for queries in np.split(q, 4, -1)[2 * pair : 2 * pair + 2]
        )
        pairs.append((first - expit(share[..., pair, None]) * second) @ values)
    np.testing.assert_allclose(hidden(model), x + np.concatenate(pairs, -1) @ weights["out"]["kernel"], atol=1e-5)


def test_norm_scaling_is_the_float64_decoder_with_smaller_norm_weights():
    model = example("norm_scaling", block="norm_scaling", num_layers=3)[0]
    params = jax.tree.map(np.float64, jax.device_get(model.params))
    for index, name in itertools.product(range(3), ("attention_norm", "feed_forward_norm")):
        params["decoder"][f"layer_{index}"][name]["scale"] /= np.sqrt(index + 1)
    expected = reference_logits(model.config, params, TOKENS[0])
    np.testing.assert_allclose(model.run({"inputs": TOKENS})[0], expected, atol=1e-4)


@pytest.mark.parametrize("dilation", [1, 2])
def test_denseformer_equals_its_depth_weighted_average_in_float64(dilation):
    fields = BARE | {"block": "denseformer", "denseformer.dilation": dilation, "num_layers": 3}
    model, x, layers = example("denseformer", **fields)
    average = (outputs := [x[0].astype(float)])[0]
    for depth, weights in enumerate(layers, 1):
        outputs.append(average + attend(average, weights["attention"], model.config, None))
        alphas = weights["shares"][::-1] + np.eye(len(weights["shares"]))[-1]  # The paper's start as 0, ..., 0, 1.
        average = np.tensordot(alphas, [y for j, y in enumerate(outputs) if j % dilation == depth % dilation], 1)
    np.testing.assert_allclose(hidden(model)[0], average, atol=1e-4 * abs(average).max())


def test_the_linear_mixer_equals_its_quadratic_form_in_float64_on_packed_rows():
    model, x, (layer,) = example("linear_mixer", attention="gated_linear", **BARE)
    segments, weights = np.array([[1] * 5 + [2] * 7, [1] * 12]), layer["attention"]
    q, k, v, gate = (
        (x.astype(float) @ weights[name]["kernel"]).reshape(2, 12, 4, -1) for name in ("query", "key", "value", "decay")
    )
    total = np.log(expit(gate + 2)).cumsum(1)
    visible = (segments[:, :, None] == segments[:, None]) & np.tri(12, dtype=bool)
    scores = np.einsum("bqhd,bkhd->bqkh", q * np.exp(total), k / np.exp(total)) / 2 * visible[..., None]
    expected = x + np.einsum("bqkh,bkhd->bqhd", scores, v).reshape(x.shape) @ weights["out"]["kernel"]
    np.testing.assert_allclose(hidden(model, segment_ids=segments), expected, atol=1e-5)


def test_recalls_rwkv_equals_its_sum_over_earlier_tokens_in_float64():
    model, x, (layer,) = example("recall", "experiments", attention="rwkv", **BARE)
    weights, previous = layer["attention"], np.pad(x.astype(float), ((0, 0), (1, 0), (0, 0)))[:, :-1]
    k, v, gate = (
        (previous + weights[f"{name}_mix"] * (x - previous)) @ weights[name]["kernel"]
        for name in ("key", "value", "gate")
    )
    distance = np.subtract.outer(range(12), range(12))[..., None]
    bias = np.where(distance == 0, weights["bonus"], (1 - distance) * np.exp(weights["log_decay"]))
    shares = np.exp(log_softmax(k[:, None] + np.where(distance < 0, -np.inf, bias), axis=2))
    expected = x + (expit(gate) * (shares * v[:, None]).sum(2)) @ weights["out"]["kernel"]
    np.testing.assert_allclose(hidden(model), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("linear_mixer", {"attention": "gated_linear"}),
        ("denseformer", {"block": "denseformer"}),
        ("looped", {"family": "looped"}),
    ],
)
def test_decoding_from_the_cache_after_padded_prompts_equals_reading_the_row(name, fields):
    assert_decodes_as_it_reads(example(name, **fields)[0], TOKENS, atol=1e-4)


def test_a_looped_model_scores_and_generates_as_its_unrolled_copy():
    looped, _, layers = example("looped", family="looped")
    stack = looped.params["decoder"] | {f"layer_{index}": layers[index % 2] for index in range(4)}
    unrolled = dataclasses.replace(loaded({"model.num_layers": 4}), params=looped.params | {"decoder": stack})
    assert sorted(looped.params["decoder"]) == ["final_norm", "layer_0", "layer_1"]

    row = np.r_[256, TOKENS[0]]
    expected = log_softmax(np.float64(unrolled.run({"inputs": row[None]})[0]), -1)[np.arange(10, 12), row[11:]].sum()
    assert likelihoods(looped, [(row[:11], row[11:])], 2)[0].total == pytest.approx(expected, abs=1e-4)
    ours, theirs = (jaxformer.generate(each, "abc", max_new_tokens=8)["outputs"][0] for each in (looped, unrolled))
    assert ours["tokens"] == theirs["tokens"]
