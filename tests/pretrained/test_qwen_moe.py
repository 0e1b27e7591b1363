"""What is particular to Qwen3-MoE. test_families.py has the rest."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxformer
from jaxformer import UserError
from jaxformer.pretrained.hf.families.qwen_moe import Qwen3Moe

SETTINGS = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 3}
SETTINGS |= {"num_key_value_heads": 1, "num_hidden_layers": 2, "num_experts": 3, "moe_intermediate_size": 12}
IDS = np.random.default_rng(0).integers(50, size=(2, 12))


def assert_same(peer, ours, theirs):
    expected = peer("outputs", theirs, {"input_ids": IDS})
    np.testing.assert_allclose(jaxformer.load(ours).run({"inputs": IDS}), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{"num_experts_per_tok": 2, "decoder_sparse_step": 2}, {"num_experts_per_tok": 1}], ids=str
)
@pytest.mark.sampled(1)
def test_stacked_experts_come_in_and_go_out_one_by_one(peer, more):
    peer("make", "single", "Qwen3MoeForCausalLM", SETTINGS | more)
    peer("peer_experts.save_fused", "single", "stacked")
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file("stacked/model.safetensors")
    assert_same(peer, "stacked", "single")
    jaxformer.export("stacked", "ours")
    np.testing.assert_equal(load_file("ours/model.safetensors"), load_file("single/model.safetensors"))
    assert_same(peer, "stacked", "ours")


@pytest.mark.slow
def test_a_model_of_ours_with_experts_in_one_layer_goes_out(peer, tiny):
    fields = {"model.num_layers": 2, "model.qk_norm": True, "model.activation": "swiglu", "train.steps": 1}
    fields |= {"model.layer_overrides": {"1": {"num_experts": 3, "experts_per_token": 1, "mlp_dim": 8}}}
    jaxformer.train(tiny | fields | {"model.init": "fan_in"}, "run")
    assert jaxformer.export("run", "ours")["model_type"] == "qwen3_moe"
    assert_same(peer, "run", "ours")


@pytest.mark.parametrize(
    "keys",
    [
        {"num_experts": 1},
        {"num_experts": 4, "num_local_experts": 8},
        {"num_experts_per_tok": 1, "norm_topk_prob": True},
        {"decoder_sparse_step": 0},
        {"shared_expert_intermediate_size": 8},
    ],
    ids=str,
)
def test_keys_that_we_cannot_follow_are_refused_by_name(keys):
    with pytest.raises(UserError, match=next(iter(keys))):
        Qwen3Moe().read(keys)
