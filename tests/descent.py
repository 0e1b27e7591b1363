"""Whether a train step goes downhill."""

import numpy as np
from stepping import start, step


def assert_descends(fields, small_lr=3e-4):
    """A small step lowers the loss, and the same step backwards raises it. More steps stay finite and end lower.

    The three runs draw the same dropout masks, so only the update can tell them apart.
    """
    trainer, _ = start(fields)
    features = trainer.batch(0)

    def losses(lr, steps):
        state, found = trainer.init(), []
        for _ in range(steps):
            state, metrics = step(trainer, state, features, lr)
            found.append(metrics["train/loss"])
        return np.array(found)

    forwards, still, backwards = losses(small_lr, 8), losses(0, 8), losses(-small_lr, 2)
    assert np.isfinite(forwards).all()
    assert forwards[1] < still[1] < backwards[1]
    assert (forwards[1:] < still[1:]).all()
