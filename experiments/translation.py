"""Where should a translator's layers go: evenly, or mostly into one side?

Every arm has as many blocks in all, and one rate. It translates Multi30k from English into German, greedily.
"""

from jaxformer import Experiment, load_config, named


def get_experiment(size: str = "cpu") -> Experiment:
    config = load_config(f"translate_study:size={size}")
    blocks = 2 * config.model.num_layers
    arms: dict[str, dict[str, object]] = {
        "even": {},
        "deep encoder": {"model.encoder_layers": blocks - 1, "model.num_layers": 1},
        "deep decoder": {"model.encoder_layers": 1, "model.num_layers": blocks - 1},
    }
    return Experiment(config, named(arms), metric="eval/bleu")
