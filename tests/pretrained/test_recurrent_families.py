"""What is particular to Mamba-2 and Qwen3-Next. test_families.py has their parity with transformers."""

import json

import numpy as np
import pytest

import jaxformer
from jaxformer import UserError
from jaxformer.models.fields import model_config
from jaxformer.models.params import param_infos
from jaxformer.pretrained.hf.choosing import choose
from jaxformer.pretrained.hf.hf_model import hf_model_of
from jaxformer.pretrained.hf.importing import under_model

MAMBA = {"attention": "mamba2", "mlp": "none", "mamba2.head_dim": 4, "mamba2.state_size": 6, "mamba2.groups": 2}
QWEN = {"norm": "zero_centered_rmsnorm", "activation": "swiglu", "qk_norm": True, "attention_gate": True}
QWEN |= {"num_layers": 2, "num_kv_heads": 1, "gated_deltanet.value_heads": 4, "gated_deltanet.key_heads": 2}
RECURRENT_BASE = QWEN | {"attention": "gated_deltanet", "layer_overrides": {"1": {"attention": "softmax"}}}
ATTENTION_BASE = QWEN | {"layer_overrides": {"0": {"attention": "gated_deltanet"}}}
ATTENTION_BASE |= {"num_experts": 3, "shared_experts": 1, "shared_expert_gate": True}


def read(model_type, **keys):
    return model_config(under_model(hf_model_of(model_type).read(keys)), "vocabulary")


def test_the_published_qwen3_next_has_its_layers_and_its_80_billion_weights():
    older = {"rope_theta": 1e7, "rope_scaling": None, "partial_rotary_factor": 0.25, "use_sliding_window": False}
    model = read("qwen3_next", full_attention_interval=4, **older)
    assert [layer.attention.option_name for layer in model.layers] == (["gated_deltanet"] * 3 + ["softmax"]) * 12
    one_group = param_infos(read("qwen3_next", num_hidden_layers=4, **older))
    weights = sum(np.prod(info.shape) * (1 if info.layer is None else 12) for info in one_group.values())
    assert round(weights / 1e9) == 80


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}'])
def test_both_spellings_of_unlimited_steps_are_read(infinity):
    assert read("mamba2", time_step_limit=json.loads(f"[0.0, {infinity}]")) == read("mamba2")


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("mamba2", "time_step_limit", [0.0, 100.0]),
        ("mamba2", "hidden_act", "relu"),
        ("qwen3_next", "hidden_act", "gelu_new"),
        ("qwen3_next", "attention_bias", True),
        ("qwen3_next", "full_attention_interval", 0),
        ("qwen3_next", "layer_types", ["sliding_attention"] * 48),
    ],
)
def test_what_would_compute_something_else_is_refused(model_type, key, value):
    with pytest.raises(UserError, match=f"config.json has {key}="):
        read(model_type, **{key: value})


@pytest.mark.parametrize(
    ("fields", "obstacle"),
    [
        (RECURRENT_BASE | {"gated_deltanet.negative_eigenvalues": True}, "negative_eigenvalues=True"),
        (MAMBA | {"mlp": "standard"}, "model.mlp=standard"),
        (MAMBA | {"position": "sinusoidal"}, "model.position=sinusoidal"),
    ],
)
def test_export_names_what_transformers_lacks(fields, obstacle):
    with pytest.raises(UserError, match=obstacle):
        choose(model_config(under_model({"vocab_size": 9, "max_positions": 8} | fields), "vocabulary"), 1, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "model_type"), [(MAMBA, "mamba2"), (RECURRENT_BASE, "qwen3_next"), (ATTENTION_BASE, "qwen3_next")]
)
@pytest.mark.sampled(2)
def test_a_model_from_scratch_goes_out(tiny, peer, fields, model_type):
    jaxformer.train(tiny | under_model(fields) | {"train.steps": 1, "model.init": "fan_in"}, "run")
    assert jaxformer.export("run", "ours")["model_type"] == model_type
    ids = np.random.default_rng(0).integers(256, size=(2, 150))  # Several chunks, both ours and theirs.
    ours = jaxformer.load("run").run({"inputs": ids})
    np.testing.assert_allclose(ours, peer("outputs", "ours", {"input_ids": ids}), rtol=0, atol=1e-4)
