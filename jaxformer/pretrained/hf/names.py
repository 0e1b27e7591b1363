"""Tables of weight names: from a parameter's path in jaxformer to its name in transformers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

QKV = ("attention/query", "attention/key", "attention/value")


class Exact(str):
    """The full name of one array, for a name that does not end in .weight or .bias."""


class Fused(NamedTuple):
    """One of several projections that transformers stores side by side in one matrix."""

    name: str
    part: int
    parts: int | tuple[int, ...]  # How many equal parts there are, or the parts' sizes in any one unit.
    groups: int = 1  # The matrix repeats its parts so many times, such as once for each head.

    @property
    def sizes(self) -> tuple[int, ...]:
        return (1,) * self.parts if isinstance(self.parts, int) else self.parts

    def columns(self, outputs: int) -> np.ndarray:
        """Which of the whole matrix's outputs are this part's."""
        by_group = np.arange(outputs).reshape(self.groups, -1)
        edges = np.cumsum([0, *self.sizes]) * by_group.shape[1] // sum(self.sizes)
        return by_group[:, edges[self.part] : edges[self.part + 1]].ravel()

    def divides(self, outputs: int) -> bool:
        return not any(outputs * size % (sum(self.sizes) * self.groups) for size in self.sizes)

    def in_stored_order(self, side_by_side: np.ndarray) -> np.ndarray:
        """From all the parts, one after another along the last axis, to the whole matrix."""
        if self.groups == 1:
            return side_by_side
        columns = [self._replace(part=part).columns(side_by_side.shape[-1]) for part in range(len(self.sizes))]
        return side_by_side[..., np.argsort(np.concatenate(columns))]


WHOLE = Fused("", 0, 1)

# An entry names a module, which stands for its weight and its bias, or one array. {i} is a layer and {e} an expert.
Table = Mapping[str, str | Fused]


class HfTensor(NamedTuple):
    """Where and how transformers stores one of our arrays."""

    names: tuple[str, ...]  # One, or one for each expert.
    stacked: bool = False  # Our array has a first axis for the experts.
    transposed: bool = False
    part: Fused = WHOLE  # Along our last axis.
    skipped: int = 0  # Stored rows that come before ours.


def in_layers(stack: str, hf_stack: str, block: Table) -> Table:
    """One block's table for every layer: from STACK/layer_0/PATH to HF_STACK.0.NAME, and so on."""

    def in_layer(name: str | Fused) -> str | Fused:
        if isinstance(name, Fused):
            return name._replace(name=f"{hf_stack}.{{i}}.{name.name}")
        return type(name)(f"{hf_stack}.{{i}}.{name}")

    return {f"{stack}/layer_{{i}}/{path}": in_layer(name) for path, name in block.items()}


def fused(name: str, paths: Sequence[str], sizes: Sequence[int] = (), groups: int = 1) -> Table:
    """The entries for the projections that one matrix holds, in its order. With no sizes they are equally large."""
    return {path: Fused(name, part, tuple(sizes) or len(paths), groups) for part, path in enumerate(paths)}


def attention(module: str, query: str, key: str, value: str, out: str, path: str = "attention") -> Table:
    """The four projections of an attention layer, which transformers keeps under `module`."""
    names = {"query": query, "key": key, "value": value, "out": out}
    return {f"{path}/{projection}": f"{module}.{name}" for projection, name in names.items()}


def mlp(norm: str, up: str, down: str) -> Table:
    return {"feed_forward_norm": norm, "feed_forward/up": up, "feed_forward/down": down}
