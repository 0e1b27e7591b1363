"""An optimizer that goes by each weight's role."""

import jax
import optax

from jaxformer import Experiment, grid, load_config, register, setting
from jaxformer.training.optimizers import Optimizer


@register("optimizer", "matrix_lion")
class MatrixLion(Optimizer):
    """Lion for the hidden and output matrices, and Adam for embeddings, readouts, routers and vectors."""

    size: float = setting(0.2, "Of Lion's update over the rate. 0.2 is about Adam's.", above=0, traced=True)

    def build(self, lr):
        rules = {"lion": optax.lion(self.size * lr, weight_decay=0.0), "adam": optax.adam(lr, b2=0.95)}
        labels = jax.tree.map(lambda info: "lion" if info.role in ("hidden", "output") else "adam", self.param_infos)
        return optax.partition(rules, labels)


def get_experiment(steps: int = 150) -> Experiment:
    config = load_config(f"lm_tiny:steps={steps}")
    config.imports = [__file__]
    return Experiment(config, grid({"optim.name": ["adamw", "matrix_lion"]}))  # Each gets its own best rate.
