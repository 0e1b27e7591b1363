"""The FLOPs of a model on rows of given lengths, outside any objective."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxformer.kernels.flops import Flops, count_flops
from jaxformer.models.config import ModelConfig
from jaxformer.models.family import Lengths
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features, Model

LOGITS = "logits"  # The scope of the output projection.
ROWS = 1024  # In a traced batch, so that work on the weights alone, such as merging an update, hardly counts.
SHORT = 64  # Rows up to this length share their traces. Longer ones do so up to each power of two.


def row_flops(config: ModelConfig, params: Tree, lengths: Lengths) -> list[Flops]:
    """FLOPs of one row's logits or embedding, and of their gradient in all of `params`, which may be just shapes."""

    def outputs(params: Tree, batches: list[Features]) -> Iterator[jax.Array]:
        for features in batches:
            output = Model.of(config, params).read(features)
            with jax.named_scope(LOGITS):
                result = output.hidden if config.head == "embedding" else output.logits()
            yield result

    parts = count_flops(lambda *arguments: list(outputs(*arguments)), params, list(_batches(config, lengths)))
    return [Flops(scope, forward / ROWS, backward / ROWS) for scope, forward, backward in parts]


def _batches(config: ModelConfig, lengths: Lengths) -> Iterator[Features]:
    """The family's dummy inputs, at these lengths."""
    for dummy in config.family.dummy_inputs():
        if not (lengths.inputs if "inputs" in dummy else lengths.images):  # A dual encoder reads one or the other.
            continue
        sizes = {name: lengths.inputs for name, x in dummy.items() if x.shape[:2] == (1, 1)}
        sizes |= {"source": max(lengths.source, 1)} | ({"pixels": lengths.images} if "inputs" in dummy else {})
        yield {
            name: jax.ShapeDtypeStruct(
                (ROWS, *([sizes[name]] if name in sizes else x.shape[1:2]), *x.shape[2:]), x.dtype
            )
            for name, x in dummy.items()
            if sizes.get(name) != 0
        }


def forward_flops(config: ModelConfig, params: Tree, rows: Mapping[Lengths, int]) -> float:
    """FLOPs of a forward pass, given the number of rows of each length.

    Tracing every length would take longer than running it. FLOPs are quadratic in the lengths, apart from a bend where
    a window fills, so a few traces give the rest. They are made once for each model.
    """
    leaves, tree = jax.tree.flatten(params)
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    # Scanned layers trace faster. A user's may need to know their index. No expert is ever full outside training.
    config = dataclasses.replace(config, scan_layers=not config.user_parts, remat="none", capacity_factor=None)
    fits, flops = _fits(config, tree, shapes), 0.0
    for row, count in rows.items():
        body, logits = fits.at(row._replace(predicted=None), is_alone=len(rows) == 1)
        flops += count * (body + (logits if row.predicted is None else logits * row.predicted / max(row.inputs, 1)))
    return float(round(flops))


class _Fits:
    """A model's forward FLOPs as quadratics in the lengths of its input and its source."""

    def __init__(self, config: ModelConfig, tree: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> None:
        self._config, self._params = config, jax.tree.unflatten(tree, shapes)
        self._traced: dict[Lengths, list[float]] = {}
        self._coefficients: dict[Any, np.ndarray] = {}

    def at(self, row: Lengths, is_alone: bool) -> Any:
        """The FLOPs of the body, and those of the logits at every position."""
        if row in self._traced or (is_alone and not self._traced):  # A single prompt costs a single trace.
            return self._trace(row)
        family = self._config.family
        # An image or a clip has a fixed number of tokens.
        inputs = self._around(row.inputs) if family.takes_text_alone or family.causal else (row.inputs,)
        sources = (row.source,) if family.modality else self._around(row.source)
        if (key := (inputs, sources, row.images)) not in self._coefficients:
            grid = itertools.product(enumerate(inputs), enumerate(sources))
            points = [Lengths(a, b, images=row.images) for (i, a), (j, b) in grid if i + j <= 2]
            terms = [_terms(point, inputs, sources) for point in points]
            self._coefficients[key] = np.linalg.lstsq(terms, list(map(self._trace, points)))[0]
        return _terms(row, inputs, sources) @ self._coefficients[key]

    def _around(self, length: int) -> tuple[int, ...]:
        """Three lengths to trace for a row of this one."""
        if not length:
            return (0,)
        power = max(1 << (length - 1).bit_length(), SHORT)
        room = max((self._config.max_positions or 2**31) - self._config.prompt_tokens, length)
        first, last = power // 2 if power > SHORT else 1, min(power, room)
        return first, (first + last) // 2, last

    def _trace(self, lengths: Lengths) -> list[float]:
        if lengths not in self._traced:
            parts = row_flops(self._config, self._params, lengths)
            logits = sum(part.forward for part in parts if part.scope.startswith(LOGITS))
            self._traced[lengths] = [sum(part.forward for part in parts) - logits, logits]
        return self._traced[lengths]


_fits = lru_cache(16)(_Fits)


def _terms(row: Lengths, inputs: tuple[int, ...], sources: tuple[int, ...]) -> np.ndarray:
    a, b = (row.inputs - inputs[0]) / max(inputs[-1], 1), (row.source - sources[0]) / max(sources[-1], 1)
    return np.array([1, a, b, a * a, a * b, b * b])
