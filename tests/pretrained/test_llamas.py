"""Llama's descendants, and what all families share: fused matrices, layer_types and the choice of a type."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file
from stepping import start, step
from support import typed

import jaxformer
from jaxformer import UserError
from jaxformer.checkpoints.migration import FORMER_DEFAULTS
from jaxformer.core import record, registry
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.generation import generate_from_ids
from jaxformer.models.fields import model_config, model_fields
from jaxformer.models.params import position_table
from jaxformer.pretrained.hf import Fused
from jaxformer.pretrained.hf.choosing import choose
from jaxformer.pretrained.hf.importing import Imported, under_model
from jaxformer.pretrained.hf.names import HfTensor
from jaxformer.pretrained.hf.tensors import TensorFiles
from jaxformer.training.resolve import resolve

SIZES = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "pad_token_id": 1}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 4, 9.0]}
# The keys of microsoft/Phi-4-mini-instruct, at a tiny size.
PHI4_MINI = SIZES | {
    "model_type": "phi3",
    "architectures": ["Phi3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
    **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), False),
    **dict.fromkeys(("attention_dropout", "embd_pdrop", "resid_pdrop"), 0.0),
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "max_position_embeddings": 96,
    "original_max_position_embeddings": 24,
    "partial_rotary_factor": 0.75,
    "rope_scaling": LONG_ROPE,
    "rope_theta": 1000.0,
    "sliding_window": 262144,
}
EXTENDED = {"model.longrope.extended": True, "model.max_positions": 64}
IDS = np.random.default_rng(0).integers(2, 50, (2, 40))


def folder_with(hf_config, name="model"):
    Path(name).mkdir(exist_ok=True)
    Path(name, "config.json").write_text(json.dumps(hf_config))
    return name


def imported(hf_config):
    return Imported("model", Path(folder_with(hf_config))).model


def assert_same_logits(peer, model, folder, length):
    expected = peer("outputs", folder, {"input_ids": IDS[:, :length]})
    np.testing.assert_allclose(model.run({"inputs": IDS[:, :length]}), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("sizes", "groups"), [((3, 1, 1), 1), ((1, 1, 1), 5), ((2, 2, 6, 5), 2)])
def test_any_slice_of_a_fused_part_is_read_and_the_parts_join_again(sizes, groups, transposed):
    whole = np.random.default_rng(0).normal(size=(4, 30)).astype(np.float32)
    save_file({"w": np.array(whole.T if transposed else whole, order="C")}, "w.safetensors")
    files = TensorFiles([Path("w.safetensors")], ("", ""))
    split = np.split(whole.reshape(4, groups, -1), np.cumsum(sizes[:-1]) * 30 // groups // sum(sizes), axis=-1)
    parts = [part.reshape(4, -1) for part in split]
    for index, part in enumerate(parts):
        tensor = HfTensor(("w",), transposed=transposed, part=Fused("w", index, sizes, groups))
        assert files.shape_of(tensor) == part.shape
        for shard in (np.s_[:, :], np.s_[2:, 1:-1]):
            np.testing.assert_array_equal(files.read(tensor, shard), part[shard])
    np.testing.assert_array_equal(tensor.part.in_stored_order(np.hstack(parts)), whole)
    with pytest.raises(UserError, match="w has 30 outputs"):
        files.shape_of(tensor._replace(part=Fused("w", 0, 4)))


@pytest.mark.parametrize(
    ("fields", "model_type"),
    [
        ({}, "llama"),
        ({"window": 4}, "mistral"),
        ({"window": 4, "full_attention_every": 2, "qkv_bias": True}, "qwen2"),
        ({"num_experts": 4}, "mixtral"),
        ({"qk_norm": True}, "qwen3"),
        ({"qk_norm": True, "qk_norm_across_heads": True, "norm_placement": "reordered"}, "olmo2"),
        ({"rotary.fraction": 0.5}, "phi3"),
        ({"no_position_every": 2}, "smollm3"),
        ({"layer_overrides": {"0": {"position": "none", "window": 4}}}, "smollm3"),
    ],
)
def test_a_model_goes_out_as_the_commonest_type_that_fits(fields, model_type):
    model = model_config(under_model({"activation": "swiglu", "max_positions": 64} | fields), "vocabulary")
    assert choose(model, 1, None)[0].option_name == model_type


@pytest.mark.parametrize(
    ("hf_config", "message"),
    [
        ({"model_type": "llama9"}, "model_type='llama9'.*hf_model"),
        ({"model_type": "olmo2", "clip_qkv": 8}, "clip_qkv=8.*hf_model"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias=True"),
        ({"model_type": "qwen3", "auto_map": {"AutoModel": "mine.Model"}}, "Python code"),
        ({"model_type": "smollm3", "layer_types": ["chunked_attention"] * 36}, "layer_types='chunked_attention'"),
        ({"model_type": "smollm3", "layer_types": ["full_attention"]}, "1 layer_types"),
        ({"model_type": "smollm3", "no_rope_layers": [0]}, "no_rope_layers"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 0}, "no_position_every"),
        ({"model_type": "smollm3", "num_hidden_layers": 10**12}, "num_hidden_layers"),
        (PHI4_MINI | {"rope_scaling": LONG_ROPE | {"attention_factor": 2.0}}, "attention_factor"),
        (PHI4_MINI | {"rope_scaling": LONG_ROPE | {"long_factor": [1.0]}}, "long_factors"),
        (PHI4_MINI | {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type='linear'"),
        (PHI4_MINI | {"partial_rotary_factor": 1.0}, "short_factor"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(hf_config, message):
    with pytest.raises(UserError, match=message):
        imported(hf_config)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"qk_norm_across_heads": True}, "without model.qk_norm"),
        ({"no_position_every": 2, "position": "learned"}, "no_position_every"),
        ({"position": "longrope"}, "short_factors"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        typed(under_model(fields))


def test_layers_without_positions_outlast_fewer_layers_and_other_overrides():
    base = {"model.pretrained": folder_with(SIZES | {"model_type": "smollm3", "num_hidden_layers": 8})}
    layers = typed(base | {"model.num_layers": 5, "model.layer_overrides": {"3": {"window": 2}}}).model.layers
    assert [layer.position.option_name for layer in layers] == ["rotary", "rotary", "rotary", "none", "rotary"]


@pytest.mark.slow
def test_a_loaded_model_keeps_its_overrides_under_fewer_layers_and_the_users(peer):
    peer("make", "theirs", "SmolLM3ForCausalLM", SIZES | {"num_hidden_layers": 3, "no_rope_layers": [0, 1, 0]})
    assert_same_logits(peer, jaxformer.load("theirs"), "theirs", 12)
    fewer = {"model.num_layers": 2}
    for model in (jaxformer.load("theirs", fewer).config, typed({"model.pretrained": "theirs"} | fewer).model):
        assert [layer.position.option_name for layer in model.layers] == ["none", "rotary"]
    model = jaxformer.load("theirs", {"model.layer_overrides": {"1": {"position": "none"}}}).config
    assert [layer.position.option_name for layer in model.layers] == ["none"] * 3


def modernbert():
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 4}
    return {"model.pretrained": folder_with(sizes | {"model_type": "modernbert"}), "objective.name": "masked_lm"}


@pytest.mark.parametrize(
    ("given", "windows"),
    [
        ({"model.layer_overrides": None}, [None, 65, 65, None]),
        ({"model.layer_overrides": {"0::2": {"window": 9}}}, [9, 65, 9, None]),
        ({"model.layer_overrides": '{"1": {"window": None}}'}, [None, None, 65, None]),
        ({"model.layer_overrides": {"-1": {"window": 9}}, "model.num_layers": 3}, [None, 65, 9]),
    ],
)
def test_the_users_layer_overrides_go_on_top_of_the_models(given, windows):
    config = typed(modernbert() | given)
    assert [layer.window for layer in config.model.layers] == windows
    assert [layer.attention_norm for layer in config.model.layers] == [False, True, True, True][: len(windows)]
    Path("config.json").write_text(json.dumps(record.to_flat(config)))
    assert resolve("config.json")[0].model == config.model


def test_an_older_folder_goes_on_with_the_users_layer_overrides_alone():
    fields = modernbert() | {"model.layer_overrides": {"0": {"window": 9}}}
    layers = resolve(fields, kept_defaults=FORMER_DEFAULTS)[0].model.layers
    assert [layer.window for layer in layers] == [9, None, None, None]


def test_an_evaluation_cannot_stretch_longropes_short_factors():
    with pytest.raises(UserError, match=r"model\.longrope\.extended=True"):
        position_table(imported(PHI4_MINI), 25)


def test_an_image_encoder_keeps_its_positions_beside_a_text_model_that_skips_some():
    fields = {"family": "vision_language", "no_position_every": 2, "vision_language.encoder.position": "rotary"}
    model = model_config(under_model(fields), "vocabulary")
    assert {layer.position.option_name for layer in model.family.tower(model).layers} == {"rotary"}


@pytest.mark.slow
def test_longrope_is_that_of_transformers_on_either_side_of_the_original_length(peer):
    peer("make", "theirs", "Phi3ForCausalLM", SIZES)
    words = tokenizers.models.WordLevel({f"w{id_}": id_ for id_ in range(50)}, "w0")
    tokenizers.Tokenizer(words).save("theirs/tokenizer.json")
    short, extended = jaxformer.load(folder_with(PHI4_MINI, "theirs")), jaxformer.load("theirs", EXTENDED)
    assert_same_logits(peer, short, "theirs", 24)
    assert_same_logits(peer, extended, "theirs", 25)
    for model, prompt in ((short, IDS[0, :19]), (extended, IDS[0, :30])):
        [output] = generate_from_ids(model, [prompt], DecodeConfig(max_new_tokens=8))
        row = np.r_[prompt, output["tokens"]]
        assert len(row) == min(len(prompt) + 8, model.context)
        logits = peer("outputs", "theirs", {"input_ids": row[None]})[0, len(prompt) - 1 : -1]
        assert output["tokens"] == logits.argmax(-1).tolist()

    for too_long in (lambda: short.run({"inputs": IDS}), lambda: jaxformer.load("theirs", {"model.max_positions": 25})):
        with pytest.raises(UserError, match=r"model\.longrope\.extended=True"):
            too_long()

    jaxformer.export("theirs", "same")
    assert_same_logits(peer, short, "same", 24)
    assert_same_logits(peer, extended, "same", 25)
    jaxformer.export("theirs", "extended", EXTENDED)
    assert_same_logits(peer, extended, "extended", 12)
    assert_same_logits(peer, jaxformer.load("extended"), "extended", 40)


@pytest.mark.slow
def test_a_run_under_longrope_trains_only_on_rows_that_its_factors_serve(peer, tiny):
    fields = tiny | {"model.activation": "swiglu", "model.position": "longrope", "model.longrope.original_length": 12}
    fields |= {"model.longrope.short_factors": [1, 2.0], "model.longrope.long_factors": [3.0, 5], "train.steps": 1}
    with pytest.raises(UserError, match=r"serve 12 tokens, not 16"):
        jaxformer.train(fields, "refused")
    jaxformer.train(fields | {"model.longrope.extended": True, "model.longrope.factor": 4}, "run")
    jaxformer.export("run", "out")
    assert_same_logits(peer, jaxformer.load("run"), "out", 10)


@pytest.mark.slow
def test_a_norm_across_heads_spans_the_devices_that_share_them(tiny):
    fields = tiny | {"model.qk_norm": True, "model.qk_norm_across_heads": True, "model.init": "fan_in"}
    fields |= {"model.num_layers": 4, "model.no_position_every": 2}
    found = []
    for more in ({}, {"mesh.tensor": 2, "mesh.fsdp": 2, "model.scan_layers": True, "model.remat": "full"}):
        setup, state = start(fields | more)
        found.append(jax.device_get(step(setup, state, setup.batch(0))[1]))
    for name in ("train/loss", "train/grad_norm"):
        np.testing.assert_allclose(found[0][name], found[1][name], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3", "olmo2", "phi3", "smollm3"])
def test_an_absent_key_has_the_default_of_transformers(peer, model_type):
    written = peer("peer_configs.with_defaults", model_type)
    hf_model = registry.options("hf_model")[model_type]()

    def layers(hf_config):
        model = model_config(under_model(hf_model.read(hf_config)), "vocabulary")
        return [
            model_fields(x) | {"model.num_kv_heads": x.kv_heads, "model.head_dim": x.head_size} for x in model.layers
        ]

    assert layers({}) == layers({key: value for key, value in written.items() if key != "problem_type"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "Qwen3ForQuestionAnswering",
        "Qwen3ForTokenClassification",
        "Olmo2ForSequenceClassification",
        "Phi3ForTokenClassification",
        "SmolLM3ForQuestionAnswering",
    ],
)
@pytest.mark.sampled(2)
def test_another_head_comes_in_and_goes_out(peer, name):
    peer("make", "theirs", name, SIZES)
    model = jaxformer.load("theirs")
    assert jaxformer.export("theirs", "ours")["class"] == name
    for folder in ("theirs", "ours"):
        expected = peer("outputs", folder, {"input_ids": IDS[:1]})
        np.testing.assert_allclose(model.run({"inputs": IDS[:1]}), expected, rtol=0, atol=1e-4)
