"""SOAP and NorMuon: against float64 references, on meshes, in a stack of trials, and across a resume."""

from pathlib import Path

import jax
import numpy as np
import pytest
import reference_optimizers as reference
from stepping import copy, start, step
from support import logged, saved

import jaxformer
from jaxformer import Experiment, grid
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.models.params import ParamInfo
from jaxformer.models.weights import by_path
from jaxformer.training.matrix_optimizers import NorMuon, Soap

STEPS = 20
EXPERTS = {"model.num_experts": 2, "model.experts_per_token": 1}
MESH = {"mesh.fsdp": 2, "mesh.tensor": 2, "mesh.expert": 2}


def gradients_of(shape, seed=0):
    """A lasting part and noise, with rows and columns of unequal sizes."""
    rng = np.random.default_rng(seed)
    sizes = rng.uniform(0.3, 1, (shape[-2], 1)) * rng.uniform(0.3, 1, shape[-1])
    return (0.01 * sizes * (rng.normal(size=shape) + rng.normal(size=(STEPS, *shape)))).astype(np.float32)


def rule_of(optimizer, shape, sides=(1, 1)):
    info = ParamInfo("hidden", (None,) * len(shape), 0, "body", shape, 1, sides=sides)
    return optimizer.for_params({"w": info}).build(1.0)


def run(optimizer, gradients, sides=(1, 1)):
    """What each step subtracts, and the state after each."""
    rule = rule_of(optimizer, gradients.shape[1:], sides)

    def one(state, gradient):
        updates, state = rule.update({"w": gradient}, state, {"w": gradient})
        return state, (-updates["w"], state)

    updates, states = jax.jit(lambda all: jax.lax.scan(one, rule.init({"w": all[0]}), all)[1])(gradients)
    return np.asarray(updates), {path.split("/")[-2]: np.asarray(x) for path, x in by_path(states).items()}


def expected(paper, gradients, **settings):
    return np.array(list(paper(gradients.astype(np.float64).swapaxes(1, 2), **settings))).swapaxes(1, 2)


def error(found, wanted):
    """The largest of any entry at any step, over the updates' root mean square."""
    return abs(found - wanted).max() / np.sqrt(np.mean(wanted**2))


@pytest.mark.parametrize(
    ("shape", "ours", "theirs"),
    [
        ((8, 8), {}, {}),
        ((6, 20), {"max_side": 6, "refresh_every": 3}, {"max_side": 6, "frequency": 3}),
        pytest.param((20, 6), {"max_side": 6}, {"max_side": 6}, marks=pytest.mark.slow),
        pytest.param((5, 7), {"max_side": 4}, {"max_side": 4}, marks=pytest.mark.slow),
        (
            (3, 7, 8),  # One null vector is as good as unique, since its sign does not matter.
            {"momentum": 0.8, "b2": 0.99, "covariance_decay": 0.7, "refresh_every": 4, "eps": 1e-4},
            {"b1": 0.8, "b2": 0.99, "shampoo_beta": 0.7, "frequency": 4, "eps": 1e-4},
        ),
    ],
    ids=str,
)
def test_soap_follows_the_paper_where_the_first_eigenvectors_are_unique(shape, ours, theirs):
    gradients = gradients_of(shape)
    found = run(Soap(**ours), gradients)[0]
    for index in np.ndindex(shape[:-2]):
        assert error(found[:, *index], expected(reference.soap, gradients[:, *index], **theirs)) < 5e-4


def test_soap_follows_the_paper_from_its_own_first_eigenvectors_where_they_are_arbitrary():
    gradients = gradients_of((6, 20))
    found, states = run(Soap(), gradients)
    bases = [states[f"{side}_basis"][0].astype(np.float64) for side in ("output", "input")]
    values = np.linalg.svd(gradients[0].astype(np.float64), compute_uv=False)
    np.testing.assert_allclose(abs(bases[0].T @ gradients[0].T @ bases[1]), np.eye(20, 6) * values, atol=1e-6)
    np.testing.assert_allclose(bases[0].T @ bases[0], np.eye(20), atol=1e-5)
    assert error(found, expected(reference.soap, gradients, first_bases=bases)) < 5e-4


@pytest.mark.slow
def test_rounding_does_not_choose_soaps_basis_of_a_null_space():
    gradients = gradients_of((6, 20))
    assert error(run(Soap(), np.nextafter(gradients, np.float32(1)))[0], run(Soap(), gradients)[0]) < 1e-3


@pytest.mark.parametrize(
    ("shape", "ours", "theirs"),
    [
        ((6, 20), {"nesterov": False, "fixed_rms": True}, {}),
        ((3, 20, 6), {"momentum": 0.8, "neuron_decay": 0.6, "rms": 0.5}, {"b1": 0.8, "b2": 0.6, "rms": 0.5}),
    ],
    ids=str,
)
def test_normuon_follows_the_paper_or_the_authors_code(shape, ours, theirs):
    gradients, optimizer = gradients_of(shape), NorMuon(**ours)
    found = run(optimizer, gradients)[0]
    for index in np.ndindex(shape[:-2]):
        wanted = expected(reference.normuon, gradients[:, *index], as_in_code=optimizer.nesterov, **theirs)
        assert error(found[:, *index], wanted) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [Soap(refresh_every=3), NorMuon()], ids=["soap", "normuon"])
def test_a_kernel_with_an_axis_of_heads_is_one_matrix(optimizer):
    gradients = gradients_of((8, 8))
    found = run(optimizer, gradients.reshape(STEPS, 8, 2, 4), sides=(1, 2))[0]
    np.testing.assert_allclose(found.reshape(STEPS, 8, 8), run(optimizer, gradients)[0], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [Soap(refresh_every=3), NorMuon()], ids=["soap", "normuon"])
def test_an_expert_stays_until_it_gets_its_first_token(optimizer):
    gradients = gradients_of((2, 6, 10))
    gradients[:8, 1] = 0
    found = run(optimizer, gradients)[0]
    assert not found[:8, 1].any()
    assert ((found[8:, 1] * gradients[8:, 1]).sum((1, 2)) > 0).all()
    assert abs(found).max() < 5


def test_a_stack_of_trials_takes_a_qr_only_when_one_of_them_is_due(monkeypatch):
    qr, calls, gradients = jax.numpy.linalg.qr, [], gradients_of((4, 6))
    alone = [run(Soap(refresh_every=every, max_side=4), gradients)[0] for every in (6, 9)]

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return qr(x)

    def one(every, state, gradient):
        return rule_of(Soap(refresh_every=every, max_side=4), (4, 6)).update({"w": gradient}, state)

    monkeypatch.setattr(jax.numpy.linalg, "qr", counted)
    stacked, due = jax.jit(jax.vmap(one, (0, 0, None))), []
    state = jax.vmap(rule_of(Soap(max_side=4), (4, 6)).init)({"w": gradients[:2]})
    for number, gradient in enumerate(gradients):
        updates, state = stacked(np.float32([6, 9]), state, gradient)
        np.testing.assert_allclose(-updates["w"], [each[number] for each in alone], atol=1e-4)
        jax.effects_barrier()
        due += [number] * bool(calls)
        calls.clear()
    assert due == [0, 6, 9, 12, 18]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["soap", "normuon"])
def test_the_state_is_sharded_like_the_weights_and_meshes_agree(tiny, name):
    fields = tiny | EXPERTS | {"optim.name": name, "optim.average_decay": 0.5}
    (alone, state), (sharded, fresh) = start(fields), start(fields | MESH)

    def go_on(setup, state):
        losses = []
        for _ in range(13):
            state, metrics = step(setup, state, lr=0.003)
            losses.append(metrics["train/loss"])
        return state, losses

    # Eigenvectors of small eigenvalues magnify rounding, so meshes agree best if they go on from the same first ones.
    state, fresh = step(alone, state)[0], step(sharded, fresh)[0]
    same_start = jax.device_put(copy(state), jax.tree.map(lambda x: x.sharding, fresh))
    wanted, (state, losses) = go_on(alone, state)[1], go_on(sharded, same_start)
    np.testing.assert_allclose(losses, wanted, rtol=2e-5)
    np.testing.assert_allclose(go_on(sharded, fresh)[1], wanted, rtol=1e-3)
    assert losses[-1] < losses[0] - 0.1

    def shards(x):
        return x.size // x.addressable_shards[0].data.size

    weights, arrays = by_path(state.params), by_path(state.optimizer)
    of_matrices = {path: x for path, x in arrays.items() if x.ndim > 1 and 1 not in x.shape}
    assert any("input_basis" in path for path in of_matrices) == (name == "soap")
    for path, array in of_matrices.items():
        (weight,) = (x for ending, x in weights.items() if path.endswith(f"/{ending}"))
        assert shards(array) == shards(weight) > 1, path


@pytest.mark.slow
@pytest.mark.parametrize("name", ["soap", "normuon"])
def test_a_run_resumes_bit_for_bit_on_a_mesh(tiny, name):
    fields = tiny | {"optim.name": name, "train.steps": 14, "mesh.fsdp": 2, "optim.average_decay": 0.9}
    fields["optim.cautious_decay"] = True
    whole = jaxformer.train(fields, "whole")
    jaxformer.Trainer(fields, "parts").fit(until=7)
    assert jaxformer.train(fields, "parts")["params_sha256"] == whole["params_sha256"]
    np.testing.assert_equal(saved("parts", 14), saved("whole", 14))


@pytest.mark.slow
def test_soaps_numbers_share_a_stack(tiny):
    fields = tiny | {"optim.name": "soap", "optim.average_decay": 0.5}
    arms = grid({"optim.soap.refresh_every": [2, 3]})
    trials = jaxformer.sweep(Experiment(fields, arms, [0]), "sweep", stack=2)["trials"]
    assert [RunFolder(Path(trial["workdir"])).manifest().stack for trial in trials] == [[2, 0], [2, 1]]
    first, second = (list(logged(trial["workdir"], "train/loss").values()) for trial in trials)
    jaxformer.train(fields | arms[1], "alone")
    np.testing.assert_allclose(second, list(logged("alone", "train/loss").values()), rtol=1e-4)
    assert first[:4] == second[:4]
    assert first[4] != second[4]


@pytest.mark.slow
def test_soap_rotates_the_factors_of_lora_on_experts(tiny):
    jaxformer.train(tiny | EXPERTS | {"train.steps": 0}, "base")
    lora = {"model.pretrained": "base", "adapt.method": "lora", "adapt.lora.rank": 2}
    setup, state = start(tiny | EXPERTS | lora | {"optim.name": "soap", "optim.soap.refresh_every": 3})
    before, batch, losses = by_path(copy(state.params)), setup.batch(0), []
    for _ in range(8):
        state, metrics = step(setup, state, batch)
        losses.append(metrics["train/loss"])
    arrays = by_path(state.optimizer)
    assert losses[-1] < losses[0] - 0.05
    for path, factor in by_path(state.params).items():
        (basis,) = (x for name, x in arrays.items() if name.endswith(f"input_basis/{path}"))
        assert basis.shape == (*factor.shape[:-1], factor.shape[-2])
        assert (factor != before[path]).any()
