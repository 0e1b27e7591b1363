import jax
import numpy as np
import optax
import pytest
from stepping import copy, start, step, trained
from support import assert_trees_close, typed

from jaxformer.core import registry
from jaxformer.models import Network
from jaxformer.models.weights import by_path, matches
from jaxformer.training.config import learning_rate


@pytest.mark.parametrize("optimizer", registry.options("optimizer"))
@pytest.mark.parametrize(
    "execution",
    [{"mesh.data": 2, "mesh.fsdp": 2}, {"train.microbatches": 4}, {"model.scan_layers": True}],
    ids=["four devices", "four micro-batches", "scanned"],
)
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_how_a_step_executes_changes_only_rounding(tiny, optimizer, execution):
    fields = tiny | {"optim.name": optimizer, "model.num_layers": 2, "model.dropout": 0.1, "data.packing": "whole"}
    fields |= {"optim.adafactor.min_factored_size": 8, "model.init": "fan_in"}
    if optimizer != "soap":
        assert_trees_close(trained(fields | execution), trained(fields), atol=2e-5)
        return
    # Rounding turns the eigenvectors of close eigenvalues, and either basis is right. What leads to them must agree.
    first = (by_path(trained(each, steps=1)[0]) for each in (fields | execution, fields))
    assert_trees_close(*({path: x for path, x in each.items() if "basis" not in path} for each in first), atol=2e-6)
    np.testing.assert_allclose(trained(fields | execution)[1], trained(fields)[1], rtol=2e-3)


def test_weights_and_optimizer_state_are_really_split(tiny):
    fields = tiny | {"mesh.data": 1, "mesh.fsdp": 4, "train.microbatches": 2}
    state, losses = trained(fields)
    halves = [leaf for path, leaf in by_path(state).items() if path.endswith("up/kernel")]
    assert [leaf.addressable_shards[0].data.shape for leaf in halves] == [(4, 64)] * 3
    np.testing.assert_allclose(losses, trained(tiny)[1], rtol=1e-5)


def test_adamw_with_clipping_and_decay_matches_optax_by_hand(tiny):
    fields = tiny | {
        "optim.clip_norm": 0.1,
        "optim.no_decay": "embedding",
        "optim.weight_decay": 0.5,
        "data.packing": "none",
    }
    setup, state = start(fields)
    params = copy(state.params)
    mask = jax.tree.map(lambda weight: weight.ndim == 2, params) | {"embedding": False}
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, 0.9, 0.95, weight_decay=0.5, mask=mask))

    @jax.jit
    def by_hand(params, statistics, batch):
        def loss(params):
            logits = (
                Network(setup.compiled.static.model).apply({"params": params}, {"inputs": batch["inputs"]}).logits()
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean(
                where=batch["weights"] > 0
            )

        updates, statistics = optimizer.update(jax.grad(loss)(params), statistics, params)
        return optax.apply_updates(params, updates), statistics

    statistics = optimizer.init(params)
    for index in range(3):
        params, statistics = by_hand(params, statistics, copy(setup.batch(index)))
        state, _ = step(setup, state)
    assert_trees_close(state.params, params)


def test_micro_batches_weigh_by_their_tokens(tiny):
    results = []
    for parts in (1, 2):
        setup, state = start(tiny | {"train.batch_size": 2, "train.microbatches": parts, "optim.name": "sgd"})
        features = copy(setup.batch(0)) | {"weights": np.float32(np.arange(16) < [[2], [14]])}
        state, metrics = step(setup, state, features, lr=1)
        results.append((state.params, metrics["train/loss"]))
    assert_trees_close(*results)


def test_muon_orthogonalises_each_of_the_blocks_matrices_only(tiny):
    fields = {"optim.name": "muon", "optim.weight_decay": 0, "model.init": "fan_in"}
    setup, state = start(tiny | fields | {"model.num_experts": 2, "model.shared_experts": 1})
    before = by_path(copy(state.params))
    after = by_path(step(setup, state)[0].params)
    for up in ("decoder/layer_0/feed_forward/shared/up/kernel", "decoder/layer_0/feed_forward/experts/up/kernel"):
        singular = np.linalg.svd((after[up] - before[up]) / (0.01 * 0.2 * 64**0.5), compute_uv=False)
        assert 0.6 < singular.min() < singular.max() < 1.3
    assert np.median(abs(after["embedding"] - before["embedding"])) == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("fault", ["loss", "update"])
def test_a_non_finite_step_changes_nothing_and_neither_do_those_behind_it(tiny, fault):
    setup, state = start(tiny)
    before, features = copy(state), copy(setup.batch(0))
    features["weights"][0, 0] = np.inf if fault == "loss" else 1
    state, metrics = step(setup, state, features, lr=np.inf if fault == "update" else 0.01)
    assert metrics["diverged"]
    jax.tree.map(np.testing.assert_array_equal, step(setup, state)[0][:3], before[:3])


def test_the_step_consumes_its_state(tiny):
    setup, state = start(tiny)
    step(setup, state)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))


def test_small_updates_reach_norm_scales_under_bfloat16(tiny):
    setup, state = start(tiny | {"model.dtype": "bfloat16"})
    for _ in range(20):
        state, _ = step(setup, state, lr=1e-4)
    weights = by_path(state.params)
    assert {str(weight.dtype) for weight in weights.values()} == {"float32"}
    scales = [weight for path, weight in weights.items() if matches(path, ["scale"])]
    assert len(scales) == 3
    assert all((scale != 1).all() for scale in scales)


def test_dropout_masks_differ_by_row_and_step_and_repeat_for_a_seed(tiny):
    setup, state = start(tiny | {"model.dropout": 0.5})
    same_rows = jax.tree.map(lambda x: np.repeat(x[:1], 8, 0), copy(setup.batch(0)))

    def loss(at, row):
        features = same_rows | {"weights": same_rows["weights"] * np.float32(np.arange(8) == row)[:, None]}
        return step(setup, copy(state)._replace(step=np.int32(at)), features)[1]["train/loss"]

    assert len({loss(at, row) for at in range(2) for row in range(8)}) == 16
    assert loss(1, 3) == loss(1, 3)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", [0.5, 1, 0.868198, 0.55, 0.231802, 0.1]),
        ("linear", [0.5, 1, 0.775, 0.55, 0.325, 0.1]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 1, 0.55, 0.1]),
    ],
)
def test_schedules(schedule, rates):
    optim = typed({"optim": {"lr": 1, "warmup_steps": 2, "schedule": schedule, "wsd.decay_fraction": 0.5}}).optim
    assert [learning_rate(optim, 6, number) for number in range(1, 7)] == pytest.approx(rates, abs=1e-6)


def test_inverse_sqrt_is_the_original_transformers_whatever_the_runs_length():
    fields = {"lr": (512 * 4000) ** -0.5, "warmup_steps": 4000, "schedule": "inverse_sqrt"}
    optim, slower = typed({"optim": fields}).optim, typed({"optim": fields | {"inverse_sqrt.timescale": 10**4}}).optim
    for number in (1, 3999, 4000, 4001, 10**5, 10**6):
        paper = 512**-0.5 * min(number**-0.5, number * 4000**-1.5)
        assert learning_rate(optim, 10**6, number) == learning_rate(optim, 10**7, number) == pytest.approx(paper)
    assert learning_rate(slower, 10**6, 34_000) == pytest.approx(slower.lr / 2)
