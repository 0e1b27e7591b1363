"""Multi-token prediction as a setting of the causal objective."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from stepping import copy, curve, start, step
from support import ROOT, typed

import jaxformer
from jaxformer import Trainer, UserError
from jaxformer.models.weights import by_path, nested
from jaxformer.training.checks import check_run
from jaxformer.training.flops import flops_of

DEPTH = "objective.causal_lm.mtp_depth"
LLAMA = {"model.init": "fan_in", "model.activation": "swiglu", "model.mlp_dim": 24, "data.mask_documents": True}
slow = pytest.mark.slow


def documents_of(rows):
    return [row[ids == id_] for row, ids in zip(rows.tokens, rows.documents, strict=True) for id_ in set(ids) - {0}]


def shaken(state):
    """With norms that are not all ones."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + random.normal(0, 0.1, x.shape).astype(np.float32), copy(state.params))


@slow
@pytest.mark.every_commit
def test_packed_rows_give_the_losses_of_transformers_on_each_document_alone(tiny, peer):
    setup, state = start(tiny | LLAMA | {DEPTH: 2, "model.tie_embeddings": False})
    params, texts = shaken(state), documents_of(setup.batches.at(0))
    assert len(texts) > 8
    _, metrics = step(setup, state._replace(params=params))
    expected = peer("peer_experts.multi_token_losses", by_path(params), [text.tolist() for text in texts], 2)
    ours = [metrics[f"train/{name}"] for name in ("loss", "token_2_loss", "token_3_loss")]
    np.testing.assert_allclose(ours, expected["losses"], rtol=1e-5)
    assert metrics["train/grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


def test_with_an_idle_layer_it_predicts_from_the_next_tokens_embedding(tiny):
    """The merge passes the embedding on and the layer adds nothing, which leaves a closed form."""
    setup, state = start(tiny | LLAMA | {DEPTH: 1})
    params, texts = by_path(copy(state.params)), documents_of(setup.batches.at(0))
    params["extra_head/mtp_1_merge/kernel"] = np.eye(32, 16, dtype=np.float32)
    for name in ("attention/out", "feed_forward/down"):
        params[f"extra_head/mtp_1/layer_0/{name}/kernel"] *= 0
    table = params["embedding"].astype(float)
    chances = log_softmax(table / np.sqrt((table**2).mean(1, keepdims=True)) @ table.T, axis=1)
    expected = -np.concatenate([chances[text[1:-1], text[2:]] for text in texts]).mean()
    assert len(texts) > 8
    _, metrics = step(setup, state._replace(params=nested(params)))
    assert metrics["train/token_2_loss"] == pytest.approx(expected, rel=1e-4)


@slow
def test_it_leaves_the_model_and_its_loss_alone_and_counts_in_the_flops(tiny):
    found = []
    for fields in ({}, {"model.num_layers": 2}, {DEPTH: 1}):
        setup, state = start(tiny | fields)
        held_out = setup.validation.loss(setup.compiled, setup.hyperparams, state.params, "eval")
        flops = sum(each.forward + each.backward for each in flops_of(setup.compiled))
        key = setup.config.objective.name.comparability_key(setup.config)
        found.append((flops, (held_out, setup.compiled.layout.count(), key)))
    (_, of_plain), (deeper, _), (ours, of_ours) = found
    assert of_ours == of_plain
    assert ours == pytest.approx(deeper + 6 * 8 * 16 * (32 * 16 + 16 * 257), rel=0.01)  # The merge, and a readout.


@slow
@pytest.mark.parametrize(
    "execution",
    [
        {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "train.microbatches": 2},
        {"mesh.context": 2, "mesh.expert": 2, "model.scan_layers": True, "model.remat": "full"},
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_a_mesh_gives_the_curve_of_one_device(tiny, execution):
    fields = tiny | LLAMA | {DEPTH: 1, "model.num_layers": 2, "optim.name": "sgd", "model.dropout": 0.1}
    np.testing.assert_allclose(curve(fields | execution, 3), curve(fields, 3), rtol=2e-5, atol=1e-6)


@slow
def test_it_passes_the_checks_for_leaks(tiny):
    setup, state = start(tiny | LLAMA | {DEPTH: 2, "train.microbatches": 2})
    check_run(setup, state.params, built_in=True)


@slow
def test_a_run_loads_without_it_and_takes_it_again_with_lora_and_a_teacher(tiny):
    fields = tiny | {DEPTH: 1, "train.steps": 2, "model.position": "learned"}
    first = jaxformer.train(fields | {"optim.name": "muon", "model.base_width": 8, "model.dtype": "bfloat16"}, "first")
    assert "extra_head" not in jaxformer.load("first").params
    fields = {path: value for path, value in fields.items() if not path.startswith("model.")}
    fields |= {"model.pretrained": "first", "objective.teacher": "first", "adapt.method": "qlora"}
    second = jaxformer.train(fields, "second")
    assert second["metrics"]["train/token_2_loss"] > 0 < first["metrics"]["train/token_2_loss"]
    assert second["metrics"]["train/teacher_divergence"] > 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({DEPTH: 1, "model.family": "lstm", "model.num_heads": 4}, "no plain stack"),
        ({DEPTH: 1, "data.train": [], "data.generator": "recall", "data.seq_len": 64}, "score some answers"),
        (
            {"imports": [str(ROOT / "examples/token_order.py")], "objective.name": "token_order"}
            | {"objective.token_order.mtp_depth": 1},
            "extra_head of its own",
        ),
    ],
    ids=["lstm", "generated", "two heads"],
)
def test_what_it_cannot_serve_is_refused(tiny, fields, cause):
    with pytest.raises(UserError, match=f"mtp_depth must be 0.*{cause}"):
        Trainer(typed(tiny | fields)).init()
