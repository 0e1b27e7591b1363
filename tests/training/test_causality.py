from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxformer
from jaxformer import UserError
from jaxformer.layers.attention import AttentionKind


@pytest.fixture
def shifted(tiny):
    @jaxformer.register("attention", "shifted")
    class Shifted(AttentionKind):
        ahead: bool = False

        def mix(self, module, inputs):
            out, scores = super().mix(module, inputs)
            v = jnp.pad(inputs.keys_values(inputs.source)[1], ((0, 0), (1, 1), (0, 0), (0, 0)))
            return out + (v[:, 2:] if self.ahead else v[:, :-2]), scores

    return tiny | {"model.attention": "shifted"}


@pytest.mark.parametrize(("init", "has_trained"), [("fan_in", False), ("zero_outputs", True)])
def test_a_layer_that_sees_the_next_token_gives_no_result(shifted, init, has_trained):
    with pytest.raises(UserError, match=r"sees the future.*your shifted"):
        jaxformer.train(shifted | {"model.shifted.ahead": True, "model.init": init}, "run")
    log = Path("run/metrics.jsonl")
    text = log.read_text() if log.exists() else ""
    assert ("train/loss" in text, "eval/loss" in text) == (has_trained, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"model.dtype": "bfloat16", "model.num_experts": 4, "model.capacity_factor": 0.5},
        {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "train.batch_size": 4},
        {"model.family": "encoder_decoder", "objective.name": "span_corruption"},
        {"model.family": "prefix_decoder", "objective.name": "prefix_lm"},
        {"model.family": "encoder", "objective.name": "masked_lm", "model.shifted.ahead": True},
    ],
)
def test_a_layer_that_sees_only_what_it_may_is_left_alone(shifted, fields):
    assert jaxformer.train(shifted | fields, "run")["status"] == "done"
