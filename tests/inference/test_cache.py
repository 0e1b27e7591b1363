"""A step over the cache gives the logits of reading the whole row again."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
from support import loaded

import jaxformer
from jaxformer.inference import decode as steps
from jaxformer.inference.scoring import rows_of
from jaxformer.layers.attention import AttentionKind
from jaxformer.layers.cache import PAST
from jaxformer.layers.scores import Scores
from jaxformer.models import Lengths
from jaxformer.objectives import Model

CAPACITY, NEW, PROMPTS = 24, 12, (1, 4, 11)
T5 = {"family": "encoder_decoder"}
WINDOW = {"window": 4}
RECURRENT = {"attention": "transformer_xl", "transformer_xl.segment": 4}
QUICK = [
    *({"position": name} for name in ("none", "learned", "sinusoidal", "relative", "alibi")),
    {"num_kv_heads": 2, "qk_norm": True, "attention_softcap": 2.0, "norm_placement": "post", "tie_embeddings": False},
    WINDOW | {"global_tokens": 2, "position": "alibi", "num_layers": 2, "full_attention_every": 2},
    {"attention": "latent", "num_kv_heads": 2, "bias": True, "latent.rank": 5},
    {"attention": "latent", "num_kv_heads": 1, "qk_norm": True},
    {"attention": "linear", "num_kv_heads": 2},
    {"attention": "low_rank"},
    RECURRENT | {"transformer_xl.memory": 3, "position": "relative"},
    {"family": "lstm"},
    {"ngram_length": 4, "ngram_buckets": 32, "prompt_tokens": 2},
    T5 | {"ngram_length": 3, "ngram_buckets": 32},
    {"family": "prefix_decoder", "position": "relative"} | WINDOW,
    T5 | {"position": "relative", "num_kv_heads": 2},
    {"num_experts": 4, "capacity_factor": None, "num_layers": 2, "scan_layers": True},
]
PATTERNS = [WINDOW, WINDOW | {"global_tokens": 3}, {"attention": "latent"}, RECURRENT, RECURRENT | {"window": 6}, T5]
PATTERNS += [{"family": "prefix_decoder"}, {"attention": "linear"}, {"attention": "low_rank"}]
POSITIONS = [{"position": name} for name in ("none", "learned", "sinusoidal", "relative", "alibi", "rotary")]
POSITIONS += [{"rotary.scaling": "yarn", "rotary.factor": 4.0, "rotary.original_length": 8}]
CROSSED = [
    pytest.param(pattern | position, marks=pytest.mark.slow)
    for pattern in PATTERNS
    for position in POSITIONS
    if not (pattern.get("attention") in ("linear", "low_rank") and position.get("position") in ("relative", "alibi"))
]
OF_BLOCKS = dict.fromkeys(("attention_gate", "attention_sinks", "value_residuals", "parallel_residual"), True)
CROSSED += [pytest.param(T5 | OF_BLOCKS | {"num_layers": 2, "norm_placement": "reordered"}, marks=pytest.mark.slow)]


def stepped(model, cached, rows):
    """The logits after each prompt, and after each further token of its row."""
    apart, variables = model.config.family.has_source, steps.variables_of(model)
    pairs = [(row[:size], [0]) for row, size in zip(rows, PROMPTS, strict=True)]
    features = rows_of(model, pairs, len(rows), Lengths(1, 16) if apart else Lengths(16, predicted=1))
    following = np.array([row[size : size + NEW] for row, size in zip(rows, PROMPTS, strict=True)])

    def run(variables):
        first, memory = steps.prefill(model.config, variables, features, CAPACITY, cached)

        def step(memory, given):
            return steps.decode_step(model.config, variables, memory, *given, CAPACITY, cached)[::-1]

        memory, rest = jax.lax.scan(
            step, memory, (following.T, features["padding_mask"].sum(1) + np.arange(NEW)[:, None])
        )
        return jax.numpy.concatenate([first[None], rest]).swapaxes(0, 1), memory

    return jax.jit(run)(variables)


def all_at_once(model, rows):
    """As in training."""
    pairs = [(row[:size], row[size : size + NEW + 1]) for row, size in zip(rows, PROMPTS, strict=True)]
    lengths = Lengths(NEW + 1, 16) if model.config.family.has_source else Lengths(CAPACITY, predicted=NEW + 1)
    features = rows_of(model, pairs, len(rows), lengths)
    logits = jax.jit(lambda params: Model.of(model.config, params).read(features).logits())(model.params)
    return np.take_along_axis(logits, features["places"][..., None], 1) if "places" in features else logits


def model_of(fields):
    return loaded({f"model.{name}": value for name, value in ({"num_layers": 1} | fields).items()}, CAPACITY)


ROWS = np.random.default_rng(0).integers(256, size=(3, CAPACITY), dtype=np.int32)


@pytest.mark.parametrize("fields", QUICK + CROSSED, ids=lambda fields: ",".join(map(str, fields.values())))
@pytest.mark.sampled(4)
def test_cached_equals_uncached(fields):
    model = model_of(fields)
    np.testing.assert_allclose(stepped(model, True, ROWS)[0], all_at_once(model, ROWS), atol=2e-4)


@pytest.mark.parametrize("family", ["prefix_decoder", "encoder_decoder"])
def test_reading_the_row_again_gives_the_same(family):
    model = model_of({"family": family})
    np.testing.assert_allclose(stepped(model, False, ROWS)[0], all_at_once(model, ROWS), atol=2e-4)


def test_a_window_keeps_only_its_own_keys_and_sees_exactly_those():
    model = model_of(WINDOW)
    logits, memory = stepped(model, True, ROWS)
    assert {x.shape for x in jax.tree.leaves(memory[PAST])} == {(3, 4, 4, 4)}
    for place, matters in ((5, False), (6, True)):
        changed = ROWS.copy()
        changed[0, place] ^= 1
        assert np.allclose(stepped(model, True, changed)[0][0, 9], logits[0, 9], atol=1e-6) != matters


def test_latent_attention_keeps_one_latent_and_one_shared_key_for_each_token():
    model = model_of({"attention": "latent", "latent.rank": 5, "num_kv_heads": 2, "bias": True, "num_layers": 2})
    logits, memory = stepped(model, True, ROWS)
    assert {x.shape for x in jax.tree.leaves(memory[PAST])} == {(3, 1, CAPACITY, 2), (3, 1, CAPACITY, 5)}
    np.testing.assert_allclose(logits, all_at_once(model, ROWS), atol=2e-4)


def test_a_kind_of_attention_that_knows_no_cache_still_generates_what_it_would_predict():
    @jaxformer.register("attention", "running_mean")
    class RunningMean(AttentionKind):
        def mix(self, module, inputs):
            values = inputs.keys_values(inputs.source)[1]
            return values.cumsum(1) / np.arange(1, values.shape[1] + 1)[:, None, None], Scores()

    model = model_of({"attention": "running_mean"})
    tokens = jaxformer.generate(model, "abc", max_new_tokens=8)["outputs"][0]["tokens"]
    assert model.run({"inputs": np.array([[256, *b"abc", *tokens]])})[0, 3:-1].argmax(-1).tolist() == tokens


def test_experts_drop_no_token_so_padding_changes_nothing():
    model = model_of({"num_experts": 4, "capacity_factor": 0.5})
    unlimited = dataclasses.replace(model, config=dataclasses.replace(model.config, capacity_factor=None), compiled={})
    write = partial(jaxformer.generate, max_new_tokens=4)
    assert write(model, "abcdefgh")["outputs"] == write(unlimited, "abcdefgh")["outputs"]
