import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support import ROOT

import jaxformer
from jaxformer import UserError
from jaxformer.core import user_code
from jaxformer.data.rows import Rows
from jaxformer.inference.samplers import Draft
from jaxformer.inference.search import SearchParams

EXAMPLE = ROOT / "examples/masked_diffusion.py"
MASK = 3
TOKENIZER = SimpleNamespace(specials={"<mask>": MASK})


def model_of(table):
    """A stand-in whose logits for a row of three tokens are looked up by the whole row."""

    def read(batch):
        return SimpleNamespace(logits=lambda: jnp.asarray(table, jnp.float32)[tuple(batch["inputs"][:, :3].T)])

    return SimpleNamespace(read=read)


def test_the_loss_is_the_negative_elbo_in_expectation():
    objective, rows = user_code.run_file(EXAMPLE).MaskedDiffusion(), 20_000
    table, text = np.random.default_rng(0).normal(0, 1, (4, 4, 4, 4, 4)), np.array([2, 0, 1])
    elbo = 0.0
    for masked in map(np.array, list(itertools.product((False, True), repeat=3))[1:]):
        chances = special.log_softmax(table[tuple(np.where(masked, MASK, text))][:3, :MASK], axis=-1)
        # The integral over t of 1 / t times the chance of this mask, t^k (1 - t)^(3 - k).
        elbo += special.beta(masked.sum(), 4 - masked.sum()) * chances[range(3), text][masked].sum()

    batch = Rows.of(np.tile([*text, 0], (rows, 1)), np.tile([1, 1, 1, 0], (rows, 1)), False)
    features = objective.features(batch._replace(seeds=np.arange(rows)), SimpleNamespace(tokenizer=TOKENIZER))
    total, count = objective(model_of(table), features).losses["loss"]
    assert count == 3 * rows
    assert total / count == pytest.approx(-elbo / 3, rel=0.01)


def test_with_exact_conditionals_the_sampler_draws_from_the_joint_distribution():
    joint, rows = np.random.default_rng(0).dirichlet(np.full(27, 2.0)).reshape(3, 3, 3), 4000
    table = np.zeros((4, 4, 4, 3, 4))
    for row, place in itertools.product(np.ndindex(4, 4, 4), range(3)):
        fits = joint[np.ix_(*(range(3) if id_ == MASK or at == place else [id_] for at, id_ in enumerate(row)))]
        table[row][place, :MASK] = np.log(np.moveaxis(fits, place, 0).sum((1, 2)))
    keys = np.random.default_rng(0).integers(2**32, size=(rows, 2), dtype=np.uint32)
    to_fill = np.tile([False, True, True], (rows, 1))
    draft = Draft(np.full((rows, 3), 1), np.ones_like(to_fill), to_fill, TOKENIZER, SearchParams(None, None, keys))

    def p_value(steps):
        sampler = user_code.run_file(EXAMPLE).Unmask(steps)
        tokens = np.asarray(jax.jit(lambda: sampler.generate(model_of(table), draft))())
        assert (tokens[:, 0] == 1).all()
        counts = np.bincount(tokens[:, 1:] @ [3, 1], minlength=9)
        return stats.chisquare(counts, rows * joint[1].ravel() / joint[1].sum()).pvalue

    assert p_value(100) > 0.001
    assert p_value(1) < 1e-6  # One step draws the two tokens independently.


@pytest.mark.slow
def test_a_run_generates_what_it_memorised_with_no_flag(tiny, forget_imports):
    texts = ["the cat sat up", "a dog ran away"]
    Path("train.txt").write_text("\n".join(texts * 20))
    Path("asked.jsonl").write_text("\n".join(json.dumps({"source": text[:3], "target": text[3:]}) for text in texts))
    fields = {"imports": [str(EXAMPLE)], "objective.name": "masked_diffusion", "model.family": "encoder"}
    fields |= {"data.train": ["train.txt"], "data.eval": ["train.txt"], "data.packing": "none", "log.every": 100}
    fields |= {"model.position": "learned", "model.width": 32, "train.steps": 300, "train.batch_size": 16}
    asking = {"decode.temperature": 0, "decode.max_new_tokens": 12, "decode.unmask.steps": 4}
    asking |= {"eval.task": "answer", "eval.data": ["asked.jsonl"], "prompt.template": "{{ question }}"}
    result = jaxformer.train(tiny | fields | asking, "run")
    assert result["metrics"]["eval/exact_match"] == 1

    forget_imports()
    overrides = {"decode.unmask.steps": 4, "mesh.data": 1}
    generated = jaxformer.generate("run", ["the", "a d"], temperature=0, max_new_tokens=12, overrides=overrides)
    assert [(each["text"], each["stop_reason"]) for each in generated["outputs"]] == [
        (" cat sat up", "eos"),
        ("og ran away", "eos"),
    ]
    assert generated["cost"]["tokens"] == 4 * 2 * 16  # Steps x rows x length.
    with pytest.raises(UserError, match="autoregressive"):
        jaxformer.evaluate("run", "perplexity", "train.txt")
