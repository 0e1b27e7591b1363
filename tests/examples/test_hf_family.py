import json
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

import jaxformer
from jaxformer import UserError
from jaxformer.cli import main

EXAMPLE = ROOT / "examples/hf_family.py"
IMPORTS = {"imports": [str(EXAMPLE)]}
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
IDS = np.random.default_rng(0).integers(50, size=(2, 16))


def assert_same_logits(model, expected):
    assert np.abs(model.run({"inputs": IDS}) - expected).max() <= 1e-4 * np.abs(expected).max()


@pytest.mark.slow
def test_a_model_that_transformers_saved_comes_in_and_goes_out(peer):
    peer("make", "saved", "ArceeForCausalLM", SIZES)
    with pytest.raises(UserError, match=r"model_type='arcee'.*hf_model.*--config.imports"):
        jaxformer.load("saved")
    model = jaxformer.load("saved", IMPORTS)
    assert_same_logits(model, peer("outputs", "saved", {"input_ids": IDS}))
    assert jaxformer.export("saved", "exported", IMPORTS)["class"] == "ArceeForCausalLM"
    assert_same_logits(model, peer("outputs", "exported", {"input_ids": IDS}))


@pytest.fixture
def base(tiny):
    """An Arcee folder with a tokenizer, exported from a run that knew nothing of the type."""
    jaxformer.train(tiny | {"model.activation": "squared_relu", "train.steps": 0}, "scratch")
    with pytest.raises(UserError, match=r"(?s)squared_relu.*hf_model"):
        jaxformer.export("scratch", "base")
    assert main(["export", "scratch", "base", f"--config.imports={EXAMPLE}"]) == 0
    return "base"


@pytest.mark.slow
def test_generate_and_eval_take_the_file(tiny, base, forget_imports):
    for command in (["generate", "--prompt=the"], ["eval", "--task=perplexity", f"--data={tiny['data.train'][0]}"]):
        forget_imports()
        assert main([*command, base]) == 2
        assert main([*command, base, f"--config.imports={EXAMPLE}", "--config.mesh.data=1"]) == 0


@pytest.mark.slow
def test_lora_trains_on_it_and_exports_merged_or_as_an_adapter(tiny, base, forget_imports):
    fields = {path: value for path, value in tiny.items() if not path.startswith("model.")}
    jaxformer.train(fields | IMPORTS | {"model.pretrained": base, "adapt.method": "lora", "optim.lr": 0.05}, "run")
    forget_imports()  # The run has its own copy of the file.
    tuned = jaxformer.load("run").run({"inputs": IDS})
    assert np.abs(tuned - jaxformer.load(base).run({"inputs": IDS})).max() > 0.01
    for out in ("merged", "adapter"):
        assert jaxformer.export("run", out, adapter=out == "adapter")["model_type"] == "arcee"
        assert_same_logits(jaxformer.load(out), tuned)


def test_export_prefers_a_common_type_and_names_what_a_table_lacks(tiny):
    jaxformer.train(tiny | {"model.activation": "swiglu", "train.steps": 0}, "run")
    Path("twin.py").write_text(
        EXAMPLE.read_text().replace('"arcee"', '"a-twin"').replace('"relu2": "squared_relu"', '"silu": "swiglu"')
    )
    Path("twin.py").write_text(
        Path("twin.py").read_text().replace("BLOCK = {", 'BLOCK = {"feed_forward/gate": "mlp.gate_proj",')
    )
    assert jaxformer.export("run", "out", {"imports": ["twin.py"]})["model_type"] == "llama"

    settings = Path("out/config.json")
    kept = json.loads(settings.read_text())
    settings.write_text(json.dumps(kept | {"model_type": "a-twin", "architectures": ["ArceeForCausalLM"]}))
    assert jaxformer.export("out", "again", {"imports": ["twin.py"]})["model_type"] == "a-twin"
    Path("twin.py").write_text(Path("twin.py").read_text().replace('"mlp.up_proj"', '"mlp.wrong"'))
    with pytest.raises(UserError, match=r"no place for: layers.0.mlp.up_proj.weight"):
        jaxformer.load("out", {"imports": ["twin.py"]})
