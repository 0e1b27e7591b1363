"""A callback that uses every hook, as the text of a user's file."""

# Its batches depend on the weights, on a draw, on a file and on all that it keeps.
REWEIGHT = """
from pathlib import Path

import jax
import numpy as np

from jaxformer import register, setting
from jaxformer.training.callbacks import Callback


@register("callback", "reweight")
class Reweight(Callback):
    decay: float = setting(0.5, traced=True)
    floor_in: str = "floor.txt"
    stop_at: int = 0
    metrics = {"eval/average": True, "train/baseline": None}

    def init(self, trainer, state):
        return {"baseline": 1 / 3, "counts": np.zeros(2, int), "average": state.params}

    def before_step(self, step):
        size = float(abs(step.state.params["embedding"] - step.extra["average"]["embedding"]).sum())
        draw = np.random.default_rng(step.seed).random(step.batch["weights"].shape)
        weights = draw * (size + step.extra["baseline"]) + float(Path(self.floor_in).read_text())
        step.batch = step.batch | {"weights": step.batch["weights"] * weights}
        step.extra["counts"][0] += 1

    def after_step(self, step):
        def mixed(old, new):
            return self.decay * old + (1 - self.decay) * new

        step.extra["baseline"] = mixed(step.extra["baseline"], step.metrics["train/loss"])
        step.extra["average"] = jax.tree.map(mixed, step.extra["average"], step.state.params)
        step.log("train/baseline", step.extra["baseline"])
        if step.number == self.stop_at:
            step.stop()

    def evaluate(self, trainer, state):
        state.extra["counts"][1] += 1
        return {"eval/average": -state.extra["baseline"]}
"""
