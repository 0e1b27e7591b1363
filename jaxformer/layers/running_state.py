"""State that follows statistics of the training batches, where a weight would follow a gradient."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array

from jaxformer.layers.linear import weight
from jaxformer.layers.scores import Scores, report

StateUpdate = Callable[[Array, Any], Array]


class RunningState(nn.Module):
    """An array that each training step replaces with update(value, the sum of all that was observed in the step).

    It lies among the parameters with the role "state", so it is saved and loaded with them.
    """

    shape: tuple[int, ...]
    update: StateUpdate
    start: float = 0.0

    def setup(self) -> None:
        self.value = weight(self, "value", self.shape, role="state", mean=self.start)

    def __call__(self) -> Array:
        return jax.lax.stop_gradient(self.value)

    def observe(self, statistics: Any) -> None:
        """An array or a tree of them. They are summed over calls, micro-batches and devices."""
        report(Scores(statistics={"/".join((*self.path, "value")): jax.lax.stop_gradient(statistics)}))
