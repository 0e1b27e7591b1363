"""Which of GRPO, DAPO, Dr. GRPO and RLOO does best, each at its own best learning rate?

The policy learns to write four digits backwards, and stops after 150 steps, before it has mastered that. Each batch of
completions is used for two updates, so that clipping matters. Three seeds choose each learning rate. Seeds vary so
widely here that they may still choose badly, so a difference may be due to the rates.
"""

from jaxformer import Experiment, grid, load_config


def get_experiment(size: str = "cpu") -> Experiment:
    if size == "cpu":
        config = load_config("grpo_tiny:steps=150", {"eval.limit": 256, "eval.every": 0, "optim.lr": 4e-3})
    else:
        fields = {"data.train": ["puzzles:add-10"], "decode.max_new_tokens": 256, "train.batch_size": 64}
        fields |= {"adapt.method": "full", "optim.lr": 3e-6, "eval.limit": None, "eval.batch_size": 512}
        config = load_config("grpo:steps=500", fields)
    config.objective.grpo.updates_per_rollout = 2
    variants = {"objective.grpo.variant": ["grpo", "dapo", "dr_grpo", "rloo"]}
    rates = {"optim.lr": [config.optim.lr * factor for factor in (0.5, 1, 2)]}
    return Experiment(
        config, grid(variants | rates), seeds="auto", margin=0.1, tuned=["optim.lr"], tuning_seeds=range(10_000, 10_003)
    )
