"""What holds for each method in each family."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from adapting import HIDDEN, LAYERS, VOCAB, WIDTH, adapting, base, common
from stepping import copy, start, step
from support import logged, saved

import jaxformer
from jaxformer import UserError
from jaxformer.models.weights import by_path

METHODS = ("full", "head", "bias", "adapter", "prompt", "prefix", "lora", "qlora")
FAMILIES = ("decoder", "prefix_decoder", "encoder", "encoder_decoder", "lstm")
SHARDED = {"mesh.fsdp": 2, "mesh.tensor": 2}
TEXTS = ["the old cat sees", "a dog"]


def closed_form(method, family):
    w, stacks, vocab = WIDTH, 1 + (family == "encoder_decoder"), VOCAB + (family == "encoder")
    attentions, networks = LAYERS * (2 * stacks - 1), LAYERS * stacks
    if family == "lstm":
        matrices, branches, norms, prefix = [(w, 4 * w)] * 2 * LAYERS, LAYERS, 0, 2 * w * LAYERS
    else:
        matrices = [(w, w)] * 4 * attentions + [(w, HIDDEN), (HIDDEN, w)] * networks
        branches, norms, prefix = attentions + networks, attentions + networks + stacks, 2 * 4 * w * LAYERS * stacks
    biases = 4 * w * LAYERS if family == "lstm" else sum(n for _, n in matrices)
    return {
        "full": vocab * w + sum(m * n for m, n in matrices) + norms * w + biases * (family == "lstm"),
        "head": vocab * w,
        "bias": biases,
        "adapter": branches * (2 * 4 * w + 4 + w),
        "prompt": 4 * w,
        "prefix": prefix,
    }.get(method, sum(2 * (m + n) for m, n in matrices))


def cases():
    for method, family in itertools.product(METHODS, FAMILIES):
        yield pytest.param(method, family, SHARDED, marks=pytest.mark.slow)
    yield "lora", "lstm", {}


@pytest.mark.parametrize(("method", "family", "mesh"), list(cases()))
@pytest.mark.sampled(13)
def test_a_method_trains_what_it_says_and_its_run_resumes_and_serves(method, family, mesh):
    fields = adapting(method, family) | mesh | {"optim.weight_decay": 0.1, "checkpoint.every": 0}
    setup, state = start(fields)
    first = copy(by_path(setup.variables(state.params)))
    whole = jaxformer.train(fields, "whole")
    jaxformer.train(fields | {"train.steps": 1}, "parts")
    assert jaxformer.train(fields, "parts")["params_sha256"] == whole["params_sha256"]

    stored = {name.replace(".", "/"): array for name, array in saved("whole", 3).items()}
    trained = {name.removeprefix("params/"): array for name, array in stored.items() if name.startswith("params/")}
    counted = json.loads(Path("whole/manifest.json").read_text())["trainable_parameters"]
    assert sum(array.size for array in trained.values()) == counted == closed_form(method, family)
    moments = {name.partition("/nu/")[2]: array for name, array in stored.items() if "/nu/" in name}
    assert moments.keys() == trained.keys()
    assert [path for path, squares in moments.items() if not squares.any()] == []

    model = jaxformer.load("whole", mesh)
    assert by_path(model.params).keys() == first.keys()
    for path, array in by_path(model.params).items():
        assert np.array_equal(array, first[path]) != (path in trained), path
    if family == "encoder":
        assert np.isfinite(model(TEXTS)).all()
        return
    assert len(jaxformer.generate(model, TEXTS, max_new_tokens=2)["outputs"]) == 2
    Path("q.jsonl").write_text(json.dumps({"question": "a", "choices": ["b", "cd"], "label": 0}))
    assert jaxformer.evaluate(model, "multiple_choice", "q.jsonl")["count"] == 1


@pytest.mark.parametrize(
    ("method", "family", "more"),
    [
        ("lora", "decoder", {"adapt.lora.dora": True}),
        *(
            pytest.param(method, family, {}, marks=pytest.mark.slow)
            for method in ("head", "bias", "adapter", "lora")
            for family in ("decoder", "encoder", "encoder_decoder", "lstm")
        ),
    ],
)
@pytest.mark.sampled(5)
def test_methods_that_start_as_the_identity_leave_the_logits(method, family, more):
    jaxformer.train(adapting(method, family) | more | {"train.steps": 0}, "run")
    np.testing.assert_allclose(jaxformer.load("run")(TEXTS), jaxformer.load(base(family))(TEXTS), atol=1e-5)


@pytest.mark.slow
def test_a_head_is_trained_with_an_adapter_and_comes_back_with_it():
    fields = adapting("lora", "encoder") | {"objective.name": "classify", "data.fields.pair": "-"}
    result = jaxformer.train(fields | {"eval.task": "classify", "data.eval": fields["data.train"]}, "run")
    again = jaxformer.evaluate("run", "classify", fields["data.train"], overrides={"data.fields.pair": "-"})
    assert again["metrics"]["ece"] == pytest.approx(result["metrics"]["eval/ece"], abs=1e-6)
    assert {name.split(".")[1] for name in saved("run", 3) if name.startswith("params.")} == {"classifier", "encoder"}


def test_rates_and_freezing_go_by_pattern_and_by_layer():
    fields = adapting("full") | {"optim.name": "sgd", "optim.weight_decay": 0.0, "optim.clip_norm": None}

    def moves(more):
        setup, state = start(fields | more)
        before = copy(by_path(setup.variables(state.params)))
        after = by_path(setup.variables(step(setup, state, lr=1.0)[0].params))
        return {path: np.linalg.norm(after[path] - before[path]) for path in before}

    plain = moves({})
    chosen = {"optim.layer_decay": 0.5, "optim.lr_scales": ["value=3"], "adapt.freeze": ["*_norm"]}
    for path, size in moves(chosen).items():
        depth = 1 if "layer_1" in path else 2 if "layer_0" in path else 3
        factor = 0 if "norm" in path else 0.5**depth * (3 if "value" in path else 1)
        assert size == pytest.approx(factor * plain[path], rel=1e-3), path
    layout = start(fields | {"adapt.freeze_layers": 1})[0].compiled.layout
    assert {path.split("/")[1] for path in layout.trained} == {"layer_1", "final_norm"}


@pytest.mark.slow
def test_without_a_base_the_frozen_weights_are_saved_and_stay():
    fields = common("decoder") | {"model.width": 16, "model.num_layers": 1, "adapt.method": "qlora"}
    jaxformer.train(fields | {"checkpoint.every": 3}, "run")
    early, late = saved("run", 3), saved("run", 6)
    moved = {name.rpartition(".")[2] for name in late if "params." in name and (early[name] != late[name]).any()}
    assert moved == {"lora_a", "lora_b"}
    np.testing.assert_allclose(jaxformer.load("run", merge=True)(TEXTS), jaxformer.load("run")(TEXTS), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"model_num_experts": 2}])
@pytest.mark.sampled(2)
def test_how_a_step_executes_changes_nothing_under_dropout_and_dora(more):
    fields = adapting("qlora", **more) | {"adapt.qlora.dropout": 0.3, "adapt.qlora.dora": True}
    ways = {"model.scan_layers": True, "model.remat": "full", "train.microbatches": 2, "mesh.fsdp": 2}
    for name, own in {"plain": {}, "other": ways, "quiet": {"adapt.qlora.dropout": 0.0}}.items():
        jaxformer.train(fields | own, name)
    plain, other, quiet = (list(logged(name, "train/grad_norm").values()) for name in ("plain", "other", "quiet"))
    np.testing.assert_allclose(other, plain, rtol=1e-4)
    assert not np.allclose(quiet, plain, rtol=1e-3)


def test_layers_with_and_without_an_update_scan_apart():
    setup, state = start(adapting("lora") | {"adapt.freeze_layers": 1, "model.scan_layers": True})
    assert all("layer_1" in path for path in by_path(state.params))
    assert np.isfinite(step(setup, state)[1]["train/loss"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"adapt.lora.targets": ["q_proj"]}, "'q_proj', which matches no projection. Paths consist of: decoder"),
        ({"adapt.lora.targets": ["query,value"]}, "In Python, write a list"),
        ({"adapt.lora.targets": ["embedding"]}, "a tied output projection cannot"),
        ({"adapt.freeze": ["embeding"]}, "adapt.freeze has 'embeding', which matches no weight"),
        ({"adapt.train": ["norms"]}, "adapt.train has 'norms', which matches no weight"),
        ({"optim.lr_scales": ["embedding=2"]}, "matches no trained weight"),
        ({"optim.lr_scales": ["embedding"]}, "PATTERN=FACTOR"),
        ({"adapt.freeze": ["lora_*"]}, "leaves no weight of this model to train"),
        ({"adapt.freeze_layers": 3}, "more than the model's 2 blocks"),
        ({"model.quantization": "int8", "adapt.train": ["query"]}, "cannot be trained"),
        ({"adapt.method": "prefix", "adapt.freeze_layers": 1}, "frozen at its random start"),
        ({"retain.replay": 0.1}, "needs something to replay"),
    ],
)
def test_mistakes_are_refused_before_the_folder_is_made(fields, message):
    with pytest.raises(UserError, match=message):
        jaxformer.train(adapting("lora") | fields, "run")
    assert not Path("run").exists()


def test_untying_a_readout_that_mup_scales_keeps_the_logits():
    fields = adapting("head", model_base_width=WIDTH // 4) | {"train.steps": 0}
    untied, tied = jaxformer.train(fields, "run"), jaxformer.train(fields | {"adapt.method": "none"}, "plain")
    assert untied["metrics"]["eval/loss"] == pytest.approx(tied["metrics"]["eval/loss"], rel=1e-6)
