"""The online objective against formulas in float64, and against a bandit's exact gradient."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from rolling import GROUP, NEW_TOKENS, gradient_of, online_fields, with_completions
from support import assert_trees_close, loaded

import jaxformer
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.generation import generate_from_ids
from jaxformer.objectives.completions import completion_log_probs
from jaxformer.objectives.grpo import Grpo
from jaxformer.objectives.model import Model
from jaxformer.rewards import Reward
from jaxformer.training import rollouts

PROMPTS = [[5, 6, 7, 8, 9, 10], [11], [12, 13, 14]]


def blank(temperature=0.7):
    lengths, by_token = np.array(list(map(len, PROMPTS))), (len(PROMPTS), GROUP, NEW_TOKENS)
    return {
        "prompts": np.array([ids + [0] * (6 - len(ids)) for ids in PROMPTS], np.int32),
        "prompt_mask": np.arange(6) < lengths[:, None],
        "temperature": np.full(len(PROMPTS), temperature, np.float32),
        "targets": np.zeros(by_token, np.int32),
        "weights": np.zeros(by_token, np.float32),
        "fresh": np.zeros(len(PROMPTS), bool),
        "finished": np.ones(by_token[:2], bool),
        "rewards": np.zeros(by_token[:2], np.float32),
    }


def one_by_one(model, batch):
    """Each completion's log-probabilities and entropies, from an ordinary row that holds only it and its prompt."""
    rows = [PROMPTS[at[0]] + batch["targets"][at].tolist() for at in np.ndindex(batch["rewards"].shape)]
    inputs = np.array([row + [0] * (6 + NEW_TOKENS - len(row)) for row in rows])
    logits = np.float64(jax.jit(lambda x: Model.of(model.config, x)(inputs).logits())(model.params))
    logits /= batch["temperature"][0]
    log_p = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    at = np.array([log_p[index, len(row) - NEW_TOKENS - 1 : len(row) - 1] for index, row in enumerate(rows)])
    at = at.reshape(*batch["targets"].shape, -1)
    return np.take_along_axis(at, batch["targets"][..., None], -1)[..., 0], -(np.exp(at) * at).sum(-1)


@pytest.mark.parametrize(
    ("fields", "shares_prompt"),
    [
        ({"model.num_kv_heads": 2, "model.window": 3, "model.global_tokens": 1, "model.num_experts": 4}, True),
        ({"model.position": "alibi"}, False),
        pytest.param({"model.position": "learned", "model.attention_sinks": True}, True, marks=pytest.mark.slow),
        pytest.param({"model.attention": "latent", "model.scan_layers": True}, None, marks=pytest.mark.slow),
        pytest.param({"model.attention_backend": "blockwise"}, True, marks=pytest.mark.slow),
        pytest.param({"model.attention": "gated_deltanet"}, False, marks=pytest.mark.slow),
    ],
)
def test_sampling_and_training_give_the_log_probabilities_of_plain_rows(fields, shares_prompt):
    model, batch = loaded(fields), blank()
    assert shares_prompt in (None, model.config.family.reads_groups(model.config, 6 + GROUP * NEW_TOKENS))
    settings = DecodeConfig(max_new_tokens=NEW_TOKENS, temperature=0.7)
    outputs = generate_from_ids(model, PROMPTS, settings, 3, group_size=GROUP, log_probs=True)
    batch["targets"][:] = np.reshape([output["tokens"] for output in outputs], batch["targets"].shape)
    batch["weights"][:] = np.arange(NEW_TOKENS) < np.random.default_rng(0).integers(1, 5, (3, GROUP, 1))
    expected, counts = one_by_one(model, batch), batch["weights"] != 0
    np.testing.assert_allclose([x["log_probs"] for x in outputs], expected[0].reshape(-1, NEW_TOKENS), atol=1e-4)
    found = jax.jit(lambda x: completion_log_probs(Model.of(model.config, x), batch))(model.params)
    np.testing.assert_allclose(np.array(found)[:, counts], np.array(expected)[:, counts], atol=1e-4)


def test_a_group_is_what_copies_of_its_prompt_would_get():
    model, settings = loaded(), DecodeConfig(max_new_tokens=NEW_TOKENS, temperature=1.0)
    grouped = generate_from_ids(model, PROMPTS, settings, 3, batch_size=2, group_size=GROUP)
    copies = generate_from_ids(model, [ids for ids in PROMPTS for _ in range(GROUP)], settings, 3)
    assert [x["tokens"] for x in grouped] == [x["tokens"] for x in copies]
    assert len({tuple(x["tokens"]) for x in grouped}) > 2 * len(PROMPTS)


def by_formula(variant, log_p, old, reference, batch, beta):
    """As docs/reinforcement.md writes each."""
    total, tokens = 0.0, 0
    for row, rewards in enumerate(np.float64(batch["rewards"])):
        lengths = batch["weights"][row].sum(1).astype(int)
        if variant == "rloo":
            rewards = rewards - beta * (batch["weights"][row] * (old[row] - reference[row])).sum(1)
        for place, length in enumerate(lengths):
            new, before, base = (x[row, place, :length] for x in (log_p, old, reference))
            advantage = rewards[place] - (np.delete(rewards, place) if variant == "rloo" else rewards).mean()
            advantage /= rewards.std(ddof=1) + 1e-4 if variant in ("grpo", "dapo") else 1
            ratio = np.exp((new - before).sum() if variant == "rloo" else new - before)
            loss = -np.minimum(ratio * advantage, np.clip(ratio, 0.8, 1.28 if variant == "dapo" else 1.2) * advantage)
            if variant != "rloo":
                loss = loss + beta * ratio * (np.exp(base - new) - (base - new) - 1)
            total, tokens = total + (loss.mean() if variant in ("grpo", "rloo") else loss.sum()), tokens + length
    return total / {"dapo": tokens, "dr_grpo": batch["weights"].size}.get(variant, batch["rewards"].size)


def test_each_variants_loss_is_its_formula():
    model, batch = loaded(), with_completions(blank(), 257, 256)
    reference = dataclasses.replace(model, params=jax.tree.map(lambda x: 0.9 * x, model.params))
    log_p, reference_log_p = (one_by_one(each, batch)[0] for each in (model, reference))
    batch["sampled_log_probs"] = old = np.float32(log_p + np.random.default_rng(1).normal(0, 0.25, log_p.shape))
    variants = "grpo", "dapo", "dr_grpo", "rloo"

    def scores(params, reference_params):
        frozen = {"reference": Model.of(model.config, reference_params)}
        policy = dataclasses.replace(Model.of(model.config, params), frozen_models=frozen)
        return [Grpo(variant, kl_weight=0.3)(policy, batch) for variant in variants]

    for variant, found in zip(variants, jax.jit(scores)(model.params, reference.params), strict=True):
        means = {name: float(x.sum / x.weight) for name, x in (found.losses | found.metrics).items()}
        expected = by_formula(variant, log_p, old, reference_log_p, batch, 0.3)
        assert means["surrogate"] + means.get("kl_penalty", 0) == pytest.approx(expected, abs=1e-5)
        assert 0 < means["clipped_share"] < 1
        assert means["reward"] == pytest.approx(batch["rewards"].mean(), abs=1e-6) == -means["loss"]
        assert means["tied_groups"] == pytest.approx(1 / 3)
        assert means["length"] == pytest.approx(batch["weights"].sum(2).mean())
        assert means["truncated_share"] == pytest.approx(1 - batch["finished"].mean())


SPLITS = [{"train.microbatches": 2, "mesh.data": 2}, {"mesh.fsdp": 4, "mesh.tensor": 2}]


@pytest.mark.parametrize(
    "variant", ["dapo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("grpo", "dr_grpo", "rloo"))]
)
def test_the_gradient_does_not_depend_on_micro_batches_or_the_mesh(variant):
    def found(split):
        fields = online_fields(objective__grpo__variant=variant, objective__grpo__mask_truncated=True)
        trainer = jaxformer.Trainer(fields | split)
        tokenizer = trainer.corpus.tokenizer
        batch = with_completions(trainer.batch(0), tokenizer.vocab_size, tokenizer.eos)
        batch["fresh"][:], batch["sampled_log_probs"][:] = False, -np.log(tokenizer.vocab_size)
        return gradient_of(trainer)(trainer.init(), batch)

    gradients, means = found({})
    assert ravel_pytree(gradients)[0].std() > 1e-3
    for split in SPLITS:
        other, its_means = found(split)
        assert_trees_close(other, gradients, atol=1e-6)
        assert its_means == pytest.approx(means, abs=1e-5)


@pytest.mark.parametrize(("variant", "shrinks_by"), [("rloo", 1), ("dr_grpo", (GROUP - 1) / GROUP)])
def test_on_a_bandit_the_sampled_gradient_is_the_exact_one(variant, shrinks_by):
    """A completion is one token, so the expected reward is a sum over the vocabulary."""

    @jaxformer.register("reward", "arms")
    class Arms(Reward):
        def __call__(self, record, completion):
            return np.sin(completion.tokens[0])

    fields = online_fields(objective__grpo__variant=variant, decode__max_new_tokens=1, decode__temperature=0.6)
    trainer = jaxformer.Trainer(fields | {"reward.functions": ["arms"], "train.batch_size": 512})
    state, gradient = trainer.init(), gradient_of(trainer)

    @jax.jit
    @jax.grad
    def exact(params, batch):
        logits = Model.of(trainer.corpus.task.model, params)(batch["prompts"]).logits()
        last = logits[jnp.arange(len(logits)), batch["prompt_mask"].sum(1) - 1]
        return -(jax.nn.softmax(last / 0.6) @ jnp.sin(jnp.arange(last.shape[1]))).mean()

    batches = [rollouts.sample(trainer, state, 1, seed) for seed in range(12)]
    expected = shrinks_by * ravel_pytree(exact(state.params, batches[0]))[0]
    estimates = np.array([ravel_pytree(gradient(state, batch)[0])[0] for batch in batches])
    along = estimates @ expected / (expected @ expected)
    error = along.std(ddof=1) / np.sqrt(len(along))
    assert abs(along.mean() - 1) < 3 * error < 0.1
    noise = np.sqrt(estimates.var(0, ddof=1).sum() / len(estimates))
    assert np.linalg.norm(estimates.mean(0) - expected) < 2 * noise < 0.3 * np.linalg.norm(expected)
