"""A tiny online run, and batches with completions that a test chooses."""

import json
from functools import partial
from pathlib import Path

import jax
import numpy as np

from jaxformer.parallel.target import tracing_on
from jaxformer.training.step import accumulate

GROUP, NEW_TOKENS = 3, 4


def sums(path="sums.jsonl", count=40):
    """Prompts of several lengths."""
    records = [{"question": f"{n**2}+1=", "answer": str(n**2 + 1), "level": n % 3} for n in range(count)]
    Path(path).write_text("\n".join(map(json.dumps, records)))
    return path


def online_fields(**more):
    return {
        "objective.name": "grpo",
        "objective.grpo.group_size": GROUP,
        "reward.functions": ["overlap"],
        "reward.score_truncated": True,
        "data.train": [sums()],
        "data.holdout": 0.2,
        "data.seq_len": 8,
        "decode.max_new_tokens": NEW_TOKENS,
        "tokenizer.kind": "char",
        "model.num_layers": 1,
        "model.width": 16,
        "model.num_heads": 2,
        "model.init": "fan_in",
        "optim.lr": 0.01,
        "train.steps": 4,
        "train.batch_size": 8,
        "mesh.data": 1,
        "log.every": 1,
        "log.tensorboard": False,
        "log.progress": False,
    } | {name.replace("__", "."): value for name, value in more.items()}


def with_completions(batch, vocab_size, eos, seed=0):
    """Random ones of any length. Those that fill their room may be truncated, and the first group's rewards tie."""
    rng, shape = np.random.default_rng(seed), batch["targets"].shape
    lengths = rng.integers(1, shape[2] + 1, shape[:2])
    finished = (lengths < shape[2]) | (rng.random(shape[:2]) < 0.3)
    tokens = rng.choice([id_ for id_ in range(vocab_size) if id_ != eos], shape)
    places = np.arange(1, shape[2] + 1)
    tokens = np.where((places == lengths[..., None]) & finished[..., None], eos, tokens)
    weights, rewards = places <= lengths[..., None], rng.normal(size=shape[:2])
    rewards[0] = 0.1
    filled = {"targets": tokens * weights, "weights": weights, "finished": finished, "rewards": rewards}
    return batch | {name: x.astype(batch[name].dtype) for name, x in filled.items()}


def gradient_of(trainer):
    """A function from a state and a batch to the step's gradient, and each term's mean."""
    compiled = jax.jit(partial(accumulate, trainer.compiled.static))

    def gradient(state, batch):
        with tracing_on(trainer.mesh):
            gradients, scores = compiled(state._replace(extra=None), batch, trainer.hyperparams)
        return gradients, {
            name: float(x.sum / x.weight) for name, x in (scores.losses | scores.metrics).items() if x.weight
        }

    return gradient
