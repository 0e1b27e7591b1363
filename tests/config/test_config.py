import json
from pathlib import Path

import pytest
from support import ROOT, typed

from jaxformer import UserError, default_config, load_config
from jaxformer.cli.config_reference import as_markdown
from jaxformer.core import record, shipped
from jaxformer.training.resolve import validate


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optim.learning_rte": 1}, r"Unknown field optim.learning_rte. Did you mean optim.lr\?"),
        ({"train.seq_len": 8}, "Did you mean data.seq_len"),
        ({"model": 3}, "model is a section"),
        ({"train.steps": 2.5}, "train.steps must be a whole number"),
        ({"train.steps": True}, "train.steps must be a whole number"),
        ({"train.batch_size": 0}, "at least 1"),
        ({"optim.lr": float("nan")}, "finite"),
        ({"model.bias": "maybe"}, "true or false"),
        ({"model.dropout": 1}, "below 1"),
        ({"model.position": "rotery"}, "Did you mean rotary"),
        ({"model.dtype": "float16"}, "one of auto, float32, bfloat16"),
        ({"model.width": 130}, "130 is not a multiple of model.num_heads=4"),
        ({"model.num_kv_heads": 3}, "num_kv_heads=3"),
        ({"model.head_dim": 7}, "pairs of features"),
        ({"model.rotary.factor": 2}, "does nothing unless"),
        ({"train.microbatches": 3}, "not a multiple of train.microbatches=3"),
        ({"data.train": ["a"], "data.weights": [1, 2]}, "2 entries for 1 sources"),
        ({"data.encoding": "utf-9"}, "no text encoding"),
        ({"model.layer_overrides": {"7": {"window": 2}}}, "none of the 4 layers"),
        ({"model.layer_overrides": {"0": {"width": 8}}}, "whole model"),
        ({"model.layer_overrides": {"0": {"num_heads": 3}}}, "Layer 0"),
        ({"model.layer_overrides": {"0": {"window": 2}, ":2": {"window": 3}}}, "two values"),
        ({"imports": ["absent.py"]}, "absent.py, which is not a file"),
    ],
)
def test_a_mistake_is_named(fields, message):
    with pytest.raises(UserError, match=message):
        typed(fields)


def test_text_is_read_as_the_fields_type():
    text = {"model.position": "none", "model.window": "None", "train.steps": "1e3", "model.bias": "TRUE"}
    config = validate(load_config({}, text | {"data.train": "a.txt, b.txt", "checkpoint.milestones": "(1,2)"}))
    assert (config.model.position.option_name, config.model.window, config.model.bias) == ("none", None, True)
    assert (config.train.steps, config.data.train, config.checkpoint.milestones) == (1000, ("a.txt", "b.txt"), (1, 2))


def test_derived_values_follow_overrides_and_arguments():
    Path("mine.py").write_text(
        "from jaxformer import default_config\n"
        "def get_config(depth=2):\n"
        "    config = default_config()\n"
        "    config.model.num_layers = depth\n"
        "    config.optim.warmup_steps = config.train.get_ref('steps') // 10\n"
        "    return config\n"
    )
    original = load_config("mine.py:depth=3,model.width=64")
    config = validate(load_config(original, {"train.steps": 50}))
    assert (config.model.num_layers, config.optim.warmup_steps) == (3, 5)
    assert (config.model.head_size, config.model.mlp_size) == (16, 256)
    assert validate(original).optim.warmup_steps == 100
    with pytest.raises(UserError, match="no argument dept"):
        load_config("mine.py:dept=3")


def test_a_fault_in_a_config_file_names_its_line():
    Path("mine.py").write_text("def get_config():\n    return 1 / 0\n")
    with pytest.raises(UserError, match=r"mine\.py, line 2: ZeroDivisionError"):
        load_config("mine.py")


def test_a_misspelt_key_set_on_a_config_dict_is_refused():
    config = default_config()
    config.optim.learning_rte = 0.1
    with pytest.raises(UserError, match="learning_rte"):
        validate(config)


def test_the_recorded_config_loads_back_to_the_same_config():
    layers = {"1::2": {"window": 4, "rotary": {"base": 50.0}}, "0": {"position": "alibi"}}
    config = typed({"model.layer_overrides": layers, "optim.name": "muon", "optim.muon.rms": 0.3})
    Path("config.json").write_text(json.dumps(record.nest(record.to_flat(config))))
    assert validate(load_config("config.json")) == config
    assert [layer.window for layer in config.model.layers] == [None, 4, None, 4]


def test_only_fields_that_decide_a_result_name_it():
    plain = record.identity(typed({"optim.lr": 0.5}))
    assert plain == {"optim.lr": 0.5}
    assert record.identity(typed({"optim.lr": 0.5, "mesh.fsdp": 2, "optim.sgd.momentum": 0.1})) == plain


@pytest.mark.parametrize("name", shipped.shipped("configs"))
def test_shipped_configs_are_valid(name):
    data = validate(load_config(name)).data
    assert data.train or data.is_generated


def test_the_reference_page_is_current():
    assert (ROOT / "docs/config.md").read_text() == as_markdown(), "run `make format`"


@pytest.mark.parametrize("window", [3, 4])
def test_a_layers_own_window_outranks_full_attention_even_if_it_is_the_models(window):
    fields = {"model.window": 4, "model.full_attention_every": 2, "model.layer_overrides": {"1": {"window": window}}}
    config = typed(fields)
    assert [layer.window for layer in config.model.layers] == [4, window, 4, None]
    assert typed(record.to_flat(config)) == config


def test_a_number_in_a_list_is_not_taken_for_a_file_of_that_name():
    Path("100").touch()
    assert typed(load_config({}, {"checkpoint.milestones": "100"})).checkpoint.milestones == (100,)


@pytest.mark.parametrize(
    ("given", "stops"),
    [
        *((text, (text,)) for text in ("\n", "\n\n", "\nQ:", " Q: ", ",", ", ", '"', "'s", "]", "[END]", "7")),
        (r"\nQ:", ("\nQ:",)),
        (r"\n,Q:", ("\n", "Q:")),
        (r'["\n", "Yes, sir"]', ("\n", "Yes, sir")),
        *((text, ("Q:", "A:")) for text in ("Q:,A:", "[Q:, A:]", "('Q:', 'A:')")),
        ([r"\nabla", "a,b"], (r"\nabla", "a,b")),
        *((text, ()) for text in ("", "[]", "None")),
    ],
)
def test_stop_strings_keep_their_white_space(given, stops):
    assert load_config("lm_tiny", {"decode.stop": given}).decode.stop == stops
