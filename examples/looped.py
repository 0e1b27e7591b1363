"""Can layers that run twice stand in for twice as many layers, as in looped Transformers (arXiv 2502.17416)?"""

from jaxformer import Experiment, load_config, named, register, setting
from jaxformer.models import Family


@register("model", "looped")
class Looped(Family):
    """A decoder that runs all of its layers several times, with the same weights."""

    loops: int = setting(2, "Times that the layers run.", minimum=1)

    def layer_order(self, config):
        return list(range(config.num_layers)) * self.loops


def get_experiment(steps=150):
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__]})
    arms = {
        "2 layers": {},
        "2 layers, twice": {"model.family": "looped"},  # The first arm's parameters, and the third arm's FLOPs.
        "4 layers": {"model.num_layers": 4},
    }
    return Experiment(config, named(arms))
