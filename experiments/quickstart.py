"""Does a tiny language model need positions, and which kind?"""

from jaxformer import Experiment, grid, load_config


def get_experiment() -> Experiment:
    return Experiment(
        config=load_config("lm_tiny"),
        arms=grid({"model.position": ["learned", "rotary", "none"]}),  # The first is the baseline.
        seeds=range(3),
        metric="eval/loss",
    )
