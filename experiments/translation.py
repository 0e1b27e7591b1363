"""Where should a translator's layers go: evenly, or mostly into one side?

All arms have the same total number of layers and the same learning rate. They translate Multi30k from English into
German, with greedy decoding.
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
    return Experiment(config, named(arms), seeds="auto", metric="eval/bleu", margin=1)
