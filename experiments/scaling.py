"""How does the loss fall with compute, when the width and the steps grow together?

All widths share one learning rate, which muP transfers between them.
"""

from jaxformer import Experiment, load_config, zipped


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    width, steps = config.model.width, config.train.steps
    config.model.base_width = width
    factors = (0.5, 0.75, 1, 1.5, 2)
    sizes = {"model.width": [int(width * x) for x in factors], "train.steps": [int(steps * x) for x in factors]}
    return Experiment(config, zipped(sizes), seeds="auto", margin=0.02, scaling="flops")
