"""Which positional encoding suits a language model?"""

from jaxformer import Experiment, grid, load_config, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    config.model.sinusoidal.amplitude = config.model.width**-0.5  # As large as the embeddings.
    kinds = grid({"model.position": ["rotary", "learned", "sinusoidal", "relative", "alibi", "none"]})
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.5, 1, 2)]})
    return Experiment(config, product(kinds, rates), seeds="auto", margin=0.02, tuned=["optim.lr"])
