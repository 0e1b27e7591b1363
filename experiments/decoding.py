"""Which decoding method translates best?

Each seed trains one translator, which all the arms share.
"""

from jaxformer import Experiment, load_config, named


def get_experiment(size: str = "cpu") -> Experiment:
    config = load_config(f"translate_study:size={size}")
    translator = load_config(config, {"eval.task": "loss", "eval.limit": None})
    config.train.steps = 0
    arms: dict[str, dict[str, object]] = {
        "greedy": {},
        "4 beams": {"decode.beams": 4},
        "top-p 0.5": {"decode.top_p": 0.5},
        "sampling": {"decode.temperature": 1.0},
    }
    return Experiment(
        config, named(arms), seeds="auto", metric="eval/bleu", margin=1, stages={"translator": translator}
    )
