"""What a forward pass has to say beside its output: terms to minimise, means to report, and peaks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Peaks = dict[str, Float[Array, ""]]


class Term(NamedTuple):
    """A mean in two parts. Each is totalled over micro-batches and devices before they are divided."""

    sum: Float[Array, ""]
    weight: Float[Array, ""]

    def following(self, other: Float[Array, ""]) -> "Term":
        """This value with the gradient of another sum, so that a loss is reported without what is added to it."""
        return Term(jax.lax.stop_gradient(self.sum) + (other - jax.lax.stop_gradient(other)), self.weight)


class Scores(NamedTuple):
    losses: dict[str, Term] = {}  # The sum of their means is minimised. "loss" is the task's own.
    metrics: dict[str, Term] = {}  # Only reported.
    peaks: Peaks = {}  # Diagnostics that are combined by their maximum.

    def of_layer(self, index: int) -> "Scores":
        """Peaks, and metrics with a / in their name, are kept apart for each layer. The rest are pooled."""
        metrics = {name.replace("/", f"/layer_{index}/", 1): term for name, term in self.metrics.items()}
        return Scores(self.losses, metrics, {f"{name}/layer_{index}": peak for name, peak in self.peaks.items()})

    def of_stack(self, stack: str) -> "Scores":
        """Keeps this stack's layers apart from another's."""
        metrics, peaks = ({k.replace("/layer_", f"/{stack}_layer_"): v for k, v in of.items()} for of in self[1:])
        return Scores(self.losses, metrics, peaks)  # type: ignore[arg-type]


def pooled(parts: Iterable[Scores]) -> Scores:
    """Terms of one name become one mean."""
    together: tuple[dict[str, Any], ...] = ({}, {}, {})
    for part in parts:
        for so_far, more, join in zip(together, part, (jnp.add, jnp.add, jnp.maximum), strict=True):
            so_far |= {name: jax.tree.map(join, so_far[name], x) if name in so_far else x for name, x in more.items()}  # type: ignore[attr-defined]
    return Scores(*together)
