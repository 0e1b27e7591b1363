"""Which model carries parity to longer rows than it was trained on?"""

from typing import Any

from jaxformer import Experiment, grid, load_config, named, product


def get_experiment(steps: int = 1000) -> Experiment:
    deltanet = {"model.attention": "gated_deltanet", "model.num_layers": 1}
    kinds: dict[str, dict[str, Any]] = {
        "Transformer": {},
        "LSTM": {"model.family": "lstm", "model.num_layers": 1},
        "Mamba-2": {"model.attention": "mamba2", "model.mamba2.state_size": 8, "model.num_layers": 1},
        "Gated DeltaNet": deltanet,
        "Gated DeltaNet, negative eigenvalues": deltanet | {"model.gated_deltanet.negative_eigenvalues": True},
    }
    arms = product(named(kinds), grid({"optim.lr": [3e-3, 1e-2, 3e-2]}))
    config = load_config(f"parity:steps={steps}")
    return Experiment(config, arms, seeds="auto", metric="eval/long/accuracy", tuned=["optim.lr"])
