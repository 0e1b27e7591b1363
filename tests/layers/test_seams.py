"""What a user's block, mixer, MLP, family or head is given, and what it can give back."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import loaded, logged, typed

import jaxformer
from jaxformer import UserError, add_loss, log_scalar, register
from jaxformer.inference.decode import decode_step, prefill
from jaxformer.layers.block import Block
from jaxformer.layers.linear import weight
from jaxformer.layers.options import Mlp
from jaxformer.models import Family
from jaxformer.models.heads import VocabularyHead
from jaxformer.models.weights import by_path
from jaxformer.objectives import Model

TOKENS = np.random.default_rng(0).integers(256, size=(2, 6), dtype=np.int32)
ONLY_MLP = {"model.attention": "none", "model.norm": "none"}


def read(model, **features):
    return jax.jit(lambda params: Model.of(model.config, params).read({"inputs": TOKENS} | features))(model.params)


def test_a_layer_may_lack_its_mixer_its_mlp_or_its_norms():
    model = loaded({"model.norm": "none", "model.layer_overrides": {"0": {"attention": "none"}, "1": {"mlp": "none"}}})
    parts = {"/".join(path.split("/")[1:3]) for path in by_path(model.params) if path != "embedding"}
    assert parts == {"layer_0/feed_forward", "layer_1/attention"}
    empty = loaded(ONLY_MLP | {"model.mlp": "none"})
    np.testing.assert_array_equal(read(empty).hidden, empty.params["embedding"][TOKENS])


@pytest.mark.parametrize("execution", [{}, {"model.remat": "full"}, {"model.scan_layers": True}], ids=str)
def test_layers_get_their_index_the_carry_and_any_feature_however_they_are_run(execution):
    @register("mlp", "counting")
    class Counting(Mlp):
        def __call__(self, module, x, context):
            context.carry["total"] = context.carry.get("total", 0) + context.features.get("level", jnp.zeros(()))
            return jnp.zeros_like(x) + context.carry["total"] * 10**context.layer_index

    model = loaded(ONLY_MLP | {"model.mlp": "counting", "model.num_layers": 3} | execution)
    np.testing.assert_allclose(read(model, level=1.0).hidden, model.params["embedding"][TOKENS] + 321, rtol=1e-6)


@pytest.mark.parametrize("scan", [False, True])
def test_a_logged_mean_leaves_out_the_padding_and_is_kept_for_each_layer(scan):
    @register("mlp", "logging")
    class Logging(Mlp):
        def __call__(self, module, x, context):
            log_scalar("mean", x)
            return jnp.ones_like(x)

    model = loaded(ONLY_MLP | {"model.mlp": "logging", "model.scan_layers": scan})
    mask = np.arange(6) < np.array([[6], [2]])
    means = {
        name: float(term.sum / term.weight) for name, term in read(model, padding_mask=mask).scores.metrics.items()
    }
    first = float(model.params["embedding"][TOKENS][mask].mean())
    assert means == pytest.approx({"logged/layer_0/mean": first, "logged/layer_1/mean": first + 1}, abs=1e-5)


def test_a_heads_scalar_reaches_the_logs_and_its_loss_is_minimised(tiny):
    @register("head", "pulled")
    class Pulled(VocabularyHead):
        def __call__(self, module, hidden, table, context):
            free = weight(module, "free", (1,))
            log_scalar("free", free)
            add_loss("pull", (free - 1) ** 2)
            return super().__call__(module, hidden, table, context)

    fields = {"optim.name": "sgd", "optim.sgd.momentum": 0.0, "optim.schedule": "constant", "optim.clip_norm": None}
    jaxformer.train(tiny | fields | {"model.output_head": "pulled", "log.tensorboard": True}, "run")
    by_step = logged("run", "train/logged/free")
    assert by_step == pytest.approx({step: 1 - 0.98 ** (step - 1) for step in range(1, 7)}, abs=1e-6)
    assert any(b"train/logged/free" in file.read_bytes() for file in Path("run/tensorboard").iterdir())
    assert json.loads(Path("run/config.json").read_text())["model"]["output_head"] == "pulled"
    assert jaxformer.load("run").params["head"]["free"] == pytest.approx(1 - 0.98**6, abs=1e-6)


def test_a_head_of_another_kind_than_the_objective_needs_is_refused():
    with pytest.raises(UserError, match="output_head=token is a token head, and the objective needs a vocabulary"):
        typed({"model.output_head": "token"})


def test_a_block_that_forgets_the_encoder_is_refused():
    @register("block", "parallel")
    class Parallel(Block):
        def __call__(self, module, x, context):
            h = module.norm(x, "norm")
            return x + module.mixer(h, context) + module.mlp(h, context)

    with pytest.raises(UserError, match="block=parallel never reads the encoder"):
        loaded({"model.block": "parallel", "model.family": "encoder_decoder"})


def test_a_stack_that_is_called_twice_keeps_two_caches_and_takes_no_shortcut():
    @register("model", "twice")
    class Twice(Family):
        def body(self, module, x, context, source, dropout):
            stack = module.stack("decoder")
            return stack(stack(x, context, dropout)[0], context, dropout)

    model = loaded({"model.family": "twice", "model.num_layers": 1})
    expected, variables = model.run({"inputs": TOKENS})[:, -1], {"params": model.params}

    def decode():
        prompts = {"inputs": TOKENS[:, :5], "padding_mask": np.ones((2, 5), bool)}
        cache = prefill(model.config, variables, prompts, 6, True)[1]
        return decode_step(model.config, variables, cache, TOKENS[:, 5], np.full(2, 5), 6, True)[0]

    np.testing.assert_allclose(jax.jit(decode)(), expected, atol=1e-4)
    last = {"output_positions": np.full((2, 1), 5)}
    np.testing.assert_allclose(read(model, **last).logits()[:, -1], expected, atol=1e-4)
    forced = dataclasses.replace(model, config=dataclasses.replace(model.config, verified={"output_positions"}))
    assert abs(read(forced, **last).logits()[:, -1] - expected).max() > 0.01
