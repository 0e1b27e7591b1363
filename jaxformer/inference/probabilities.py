"""From a classifier's logits to its probabilities and its labels."""

import numpy as np
import scipy

from jaxformer.models.config import ModelConfig

THRESHOLD = 0.5  # Under model.multi_label, a text has each label whose probability is above this.


def label_probabilities(config: ModelConfig, logits: np.ndarray) -> np.ndarray:
    """Over the last axis: a softmax, or under model.multi_label a sigmoid for each label."""
    return scipy.special.expit(logits) if config.multi_label else scipy.special.softmax(logits, axis=-1)
