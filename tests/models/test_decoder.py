import itertools

import jax
import numpy as np
import pytest
from reference_decoder import reference_logits
from support import assert_trees_close, logits, model_with_weights

from jaxformer import UserError
from jaxformer.core import registry
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.stack import repeating_period
from jaxformer.models.ngrams import hashes
from jaxformer.models.weights import by_path, count

TOKENS = np.random.default_rng(0).integers(23, size=(1, 12))
VARIANTS = [
    {"position": "none", "activation": "relu", "norm_placement": "post", "norm": "layernorm", "bias": True},
    {"position": "learned", "activation": "gelu_exact", "norm": "layernorm", "tie_embeddings": False},
    {"position": "sinusoidal", "activation": "squared_relu", "scale_embeddings": True, "num_kv_heads": 1},
    {"position": "relative", "activation": "geglu", "window": 5, "logit_softcap": 2.0},
    {"position": "alibi", "num_heads": 6, "head_dim": 5, "num_kv_heads": 2, "attention_softcap": 1.5, "bias": True},
    {"position": "rotary", "activation": "swiglu", "qk_norm": True, "num_kv_heads": 2, "mlp_dim": 24},
    {"ngram_length": 14, "ngram_buckets": 7, "scale_embeddings": True, "num_layers": 1},
    {"rotary.base": 50.0, "rotary.fraction": 0.5, "head_dim": 8},
    {"num_layers": 3, "layer_overrides": {"1": {"window": 2, "position": "alibi"}, "-1": {"num_heads": 2}}},
    {"window": 3, "global_tokens": 2, "full_attention_every": 2},
    {"attention": "latent", "head_dim": 8, "num_kv_heads": 2, "qk_norm": True, "bias": True},
    {"attention": "transformer_xl", "transformer_xl.segment": 5, "transformer_xl.memory": 3, "position": "relative"},
    {"attention": "transformer_xl", "transformer_xl.segment": 2, "transformer_xl.memory": 5, "window": 6},
    {"num_experts": 4, "capacity_factor": 0.7, "activation": "swiglu", "shared_experts": 1, "bias": True},
    {"num_experts": 3, "shared_experts": 2, "shared_expert_dim": 5, "shared_expert_gate": True, "num_layers": 1},
    {"layer_overrides": {"1": {"num_experts": 3, "experts_per_token": 1}}, "capacity_factor": None},
    {"norm_placement": "sandwich", "attention_gate": True, "num_kv_heads": 2, "head_dim": 6, "bias": True},
    {"norm_placement": "reordered", "layer_overrides": {"1": {"parallel_residual": True, "attention_gate": True}}},
    {"parallel_residual": True, "norm": "layernorm", "bias": True, "attention": "latent", "attention_gate": True},
]


def model(fields):
    return model_with_weights({f"model.{name}": value for name, value in fields.items()})


@pytest.mark.parametrize("fields", VARIANTS, ids=str)
def test_logits_match_a_float64_reference(fields):
    module, variables = model(fields)
    expected = reference_logits(module.config, variables["params"], TOKENS[0])
    np.testing.assert_allclose(logits(module, variables, TOKENS)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        *({"position": position} for position in registry.options("position") if position != "longrope"),
        {"position": "longrope", "longrope.short_factors": (1.0, 2.0), "longrope.long_factors": (3.0, 4.0)},
        {"attention": "linear", "num_kv_heads": 2},
        {"attention": "low_rank", "low_rank.rank": 3, "num_kv_heads": 2},
        {"attention": "transformer_xl", "transformer_xl.segment": 5, "transformer_xl.memory": 2, "position": "alibi"},
        {"window": 2, "global_tokens": 1},
        {"ngram_length": 4, "ngram_buckets": 64, "num_layers": 1},
    ],
    ids=str,
)
def test_packed_documents_do_not_see_each_other(fields):
    module, variables = model(fields)
    segments, positions = np.array([[1] * 5 + [2] * 7]), np.array([[*range(5), *range(7)]])
    packed = logits(module, variables, TOKENS, segments, positions)
    np.testing.assert_allclose(
        packed[0, 5:], reference_logits(module.config, variables["params"], TOKENS[0, 5:]), atol=1e-4
    )


def test_scanning_and_rematerialising_change_no_gradient_and_no_mask():
    fields = {
        "num_layers": 4,
        "position": "relative",
        "attention_dropout": 0.2,
        "layer_overrides": {"1::2": {"window": 3}},
    }
    dropout = Dropout(jax.random.split(jax.random.key(0), 1), 0.2)

    def gradients(**execution):
        module, variables = model(fields | execution)
        assert repeating_period(module.config.layers) == 2

        def loss(variables):
            output = module.apply(variables, {"inputs": TOKENS}, dropout=dropout, watch_logits=True)
            return (output.logits() ** 2).mean(), output.scores.peaks

        return jax.jit(jax.grad(loss, has_aux=True))(variables)

    plain = gradients()
    assert all(gradient.any() for gradient in by_path(plain[0]).values())
    assert_trees_close(gradients(scan_layers=True, remat="full"), plain, atol=1e-4)
    assert_trees_close(gradients(remat="matmuls"), plain, atol=1e-4)


def test_bfloat16_computes_in_bfloat16_and_stays_near():
    module, variables = model({"dtype": "bfloat16"})
    assert jax.eval_shape(module.apply, variables, {"inputs": TOKENS}).hidden.dtype == "bfloat16"
    error = abs(logits(module, variables, TOKENS)[0] - reference_logits(module.config, variables["params"], TOKENS[0]))
    assert 1e-4 < error.mean() < 0.05


def test_an_id_beyond_the_table_is_not_clamped():
    assert np.isnan(logits(*model({}), np.array([[23]]))).all()


@pytest.mark.parametrize(("vocab", "length"), [(64, 2), (16, 3), (8, 4), (2, 12)])
@pytest.mark.parametrize("buckets", [4096, 5000])
def test_ngrams_share_buckets_no_more_than_random_draws_would(vocab, length, buckets):
    ngrams = np.array(list(itertools.product(range(vocab), repeat=length)))
    used = len(np.unique(hashes(ngrams)[:, -1] % buckets))
    assert used > 0.97 * buckets * (1 - (1 - 1 / buckets) ** len(ngrams))


def test_the_parameter_count_has_its_closed_form():
    _, variables = model({})
    matrices = 2 * 12 * 16**2 + 23 * 16
    assert count(variables) == matrices + 5 * 16


def test_full_layers_alternate_with_local_ones_unless_overridden():
    module, _ = model(
        {"num_layers": 6, "window": 4, "full_attention_every": 2, "layer_overrides": {"-1": {"window": 9}}}
    )
    assert [layer.window for layer in module.config.layers] == [4, None, 4, None, 4, 9]


@pytest.mark.parametrize(("stop_gradient", "reached"), [(True, [8, 9]), (False, [6, 7, 8, 9])])
def test_a_recurrent_memory_is_seen_but_takes_a_gradient_only_if_asked(stop_gradient, reached):
    settings = {"transformer_xl.segment": 4, "transformer_xl.memory": 2, "transformer_xl.stop_gradient": stop_gradient}
    module, variables = model({"num_layers": 1, "attention": "transformer_xl"} | settings)
    gradient = jax.jit(jax.grad(lambda v: module.apply(v, {"inputs": np.arange(12)[None]}).hidden[0, 9, 0]))(variables)
    assert np.flatnonzero(abs(gradient["params"]["embedding"]).sum(1)).tolist() == reached


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attention": "linear", "position": "alibi"}, "forms no pairs"),
        ({"attention": "low_rank", "window": 4}, "model.window acts on each pair"),
        ({"attention": "latent", "latent.shared_dim": 3}, "Make it even"),
        ({"attention": "latent", "latent.shared_dim": 4}, "must leave part of a head"),
        ({"num_experts": 2, "experts_per_token": 3}, "is more than model.num_experts"),
        ({"global_tokens": 2}, "needs model.window"),
        ({"parallel_residual": True, "norm_placement": "post"}, "Choose pre, sandwich or reordered"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        model(fields)
