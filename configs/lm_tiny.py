"""A byte-level language model of Python's standard library that trains in seconds on a CPU."""

import glob
import sysconfig

from ml_collections import ConfigDict

from jaxformer import default_config


def get_config(width: int = 64, layers: int = 2, steps: int = 150) -> ConfigDict:
    config = default_config()
    config.data.train = [f"{glob.escape(sysconfig.get_path('stdlib'))}/*.py"]
    config.data.seq_len = 32
    config.data.holdout_max_bytes = 50_000

    config.model.width = width
    config.model.num_layers = layers
    config.model.num_heads = 2
    config.model.init = "fan_in"
    # Tokens, learned positions and sinusoids all start at about this size, so that none drowns another.
    config.model.sinusoidal.amplitude = config.model.get_ref("width") ** -0.5

    config.optim.lr = 6e-3
    config.optim.warmup_steps = 20
    config.train.steps = steps
    config.train.batch_size = 16
    config.eval.every = 50
    return config
