"""What a forward pass has to say beside its output: terms to minimise, means to report, and peaks."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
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
    statistics: dict[str, Any] = {}  # Sums that each `RunningState` has observed, by its path.

    def of_layer(self, index: int) -> "Scores":
        """Peaks, and metrics with a / in their name, are kept apart for each layer. The rest are pooled."""
        metrics = {name.replace("/", f"/layer_{index}/", 1): term for name, term in self.metrics.items()}
        return self._replace(metrics=metrics, peaks={f"{name}/layer_{index}": x for name, x in self.peaks.items()})

    def of_stack(self, stack: str) -> "Scores":
        """Keeps this stack's layers apart from another's."""
        metrics, peaks = ({k.replace("/layer_", f"/{stack}_layer_"): v for k, v in of.items()} for of in self[1:3])
        return self._replace(metrics=metrics, peaks=peaks)  # type: ignore[arg-type]

    def within(self, *path: str) -> "Scores":
        """For a module that was applied on its own, and so does not know that its parameters lie under `path`."""
        return self._replace(statistics={"/".join((*path, name)): x for name, x in self.statistics.items()})


def pooled(parts: Iterable[Scores]) -> Scores:
    """Terms of one name become one mean."""
    together: tuple[dict[str, Any], ...] = ({}, {}, {}, {})
    for part in parts:
        for so_far, more, join in zip(together, part, (jnp.add, jnp.add, jnp.maximum, jnp.add), strict=True):
            so_far |= {name: jax.tree.map(join, so_far[name], x) if name in so_far else x for name, x in more.items()}  # type: ignore[attr-defined]
    return Scores(*together)


class _Collector(NamedTuple):
    found: list[Scores]
    padding_mask: Array | None


_collector: ContextVar[_Collector | None] = ContextVar("collector", default=None)


@contextlib.contextmanager
def collecting(padding_mask: Array | None = None) -> Iterator[list[Scores]]:
    """Gathers what is reported meanwhile. A layer returns its own as outputs, so they pass through remat and scan."""
    token = _collector.set(collector := _Collector([], padding_mask))
    try:
        yield collector.found
    finally:
        _collector.reset(token)


def report(scores: Scores) -> None:
    """Adds to the scores of the forward pass that is being traced."""
    if collector := _collector.get():
        collector.found.append(scores)


def log_scalar(name: str, value: ArrayLike) -> None:
    """Logs the mean of `value` as train/logged/NAME, or in a layer as train/logged/layer_N/NAME."""
    report(Scores(metrics={f"logged/{name}": jax.lax.stop_gradient(_mean_term(value))}))


def add_loss(name: str, value: ArrayLike) -> None:
    """Adds the mean of `value` to what is minimised, and logs it. Layers that use one name share one mean."""
    report(Scores({f"added_loss/{name}": _mean_term(value)}))


def _mean_term(value: ArrayLike) -> Term:
    """An array of [batch, length, ...] is averaged without the padding."""
    values, collector = jnp.asarray(value, jnp.float32), _collector.get()
    if collector is None or (mask := collector.padding_mask) is None or values.shape[:2] != mask.shape:
        return Term(values.sum(), jnp.float32(values.size))
    by_token = values.reshape(*mask.shape, -1)
    return Term(by_token.sum(where=mask[..., None]), mask.sum(dtype=jnp.float32) * by_token.shape[-1])
