import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support import loaded

import jaxformer
from jaxformer import UserError, generate, register, setting
from jaxformer.inference.prompts import prompt_ids
from jaxformer.inference.samplers import Sampler
from jaxformer.parallel.config import MeshConfig
from jaxformer.parallel.mesh import mesh_of, sharding


@pytest.fixture(scope="module")
def model():
    return loaded({"model.num_layers": 1}, context=32)


@pytest.fixture(autouse=True)
def _samplers():
    @register("sampler", "min_p")
    class MinP(Sampler):
        p: float = setting(0.1, traced=True)

        def pick(self, logits, key, previous):
            return jax.random.categorical(key, jnp.where(logits >= logits.max() + jnp.log(self.p), logits, -jnp.inf))

    @register("sampler", "count")
    class Count(Sampler):
        stochastic = False

        def pick(self, logits, key, previous):
            return jnp.maximum(previous.max() + 1, ord("a"))

    @register("sampler", "at_once")
    class AtOnce(Sampler):
        blind: bool = False

        def generate(self, model, draft):
            if self.blind:
                return draft.tokens
            logits = model.read({"inputs": draft.tokens, "padding_mask": draft.padding_mask}).logits()
            return draft.sample(logits, 0)


def outputs(model, prompts="abc", **options):
    return generate(model, prompts, **{"max_new_tokens": 6} | options)["outputs"]


def test_min_p_draws_from_the_tempered_and_cut_distribution(model):
    logits = model.run({"inputs": np.array([prompt_ids(model, "abc")])})[0, -1].astype(float) / 0.8
    asked = {"sampler": "min_p", "temperature": 0.8, "samples": 2000, "batch_size": 1024, "max_new_tokens": 1}
    for p, compilations in ((0.02, 1), (0.1, 0)):
        before, kept = len(model.compiled), np.flatnonzero(logits >= logits.max() + np.log(p))
        drawn = [each["tokens"][0] for each in outputs(model, overrides={"decode.min_p.p": p}, **asked)]
        counts = np.bincount(drawn, minlength=257)[kept]
        assert (counts.sum(), len(kept) > 1, min(len(model.compiled) - before, 1)) == (2000, True, compilations)
        assert stats.chisquare(counts, 2000 * special.softmax(logits[kept])).pvalue > 0.001


def test_a_sampler_sees_its_row_and_keeps_stop_texts_streams_and_constraints(model):
    pieces = []
    (cut,) = outputs(model, sampler="count", stop="de", stream=lambda _, text: pieces.append(text))
    assert (cut["text"], cut["stop_reason"], pieces) == ("abc", "stop", ["a", "b", "c"])
    assert outputs(model, sampler="min_p", regex="[xy]{3}")[0]["valid"]
    with pytest.raises(UserError, match="'count' picked no valid token"):
        outputs(model, sampler="count", regex="a[xy]")


def test_a_loop_of_ones_own_does_not_depend_on_the_batch_and_is_cut_at_an_end_token():
    encoder = loaded({"model.family": "encoder", "objective.name": "masked_lm", "model.num_layers": 1}, context=32)
    with pytest.raises(UserError, match="autoregressive"):
        outputs(encoder)
    (alone,) = outputs(encoder, sampler="at_once")
    assert alone == outputs(encoder, ["abc", "a much longer one"], sampler="at_once")[0]
    assert (len(alone["tokens"]), alone["stop_reason"], alone["score"]) == (6, "length", None)
    sharded = dataclasses.replace(encoder, mesh=mesh_of(MeshConfig(data=2, tensor=2)), compiled={})
    sharded = dataclasses.replace(sharded, params=jax.device_put(encoder.params, sharding(sharded.mesh)))
    assert [alone] == outputs(sharded, sampler="at_once")
    assert alone != outputs(encoder, sampler="at_once", seed=1)[0]

    usage = encoder.usage._replace(stop_tokens=(alone["tokens"][1],), sampler="at_once")
    (ended,) = outputs(dataclasses.replace(encoder, usage=usage))
    assert (ended["tokens"], ended["stop_reason"]) == (alone["tokens"][:2], "eos")
    with pytest.raises(UserError, match="no valid token"):
        outputs(
            dataclasses.replace(encoder, params=jax.tree.map(lambda x: x * np.nan, encoder.params)), sampler="at_once"
        )


def test_a_task_uses_the_sampler_and_its_seed_decides_the_result(model):
    Path("asked.jsonl").write_text('{"source": "x", "target": "abcd"}')

    def scored(**fields):
        return jaxformer.evaluate(model, "answer", "asked.jsonl", overrides=fields | {"decode.max_new_tokens": 4})

    counted = scored(**{"decode.sampler": "count", "seed": 1})
    assert counted["metrics"]["exact_match"] == 1
    assert counted["settings"] == {"eval.task": "answer", "decode.max_new_tokens": 4, "decode.sampler": "count"}
    assert scored(**{"decode.sampler": "min_p", "seed": 1})["settings"]["seed"] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sampler": "minp"}, "no sampler called 'minp'. Did you mean min_p"),
        ({"sampler": "beam"}, "needs several beams"),
        ({"sampler": "min_p", "beams": 2}, "keeps no beams"),
        ({"sampler": "greedy", "top_k": 3}, "does not sample"),
        ({"sampler": "min_p", "temperature": 0}, "would have no effect"),
        ({"sampler": "count", "samples": 2}, "every sample would be the same"),
        ({"sampler": "at_once", "regex": "a"}, "takes no schema, regex"),
        ({"sampler": "at_once", "top_p": 0.5, "overrides": {"decode.at_once.blind": True}}, "never calls draft.sample"),
    ],
)
def test_a_setting_that_the_sampler_would_ignore_is_refused(model, options, words):
    with pytest.raises(UserError, match=words):
        outputs(model, **options)
