"""Tables of weight names: from a parameter's path in jaxformer to its name in transformers."""

from collections.abc import Mapping
from typing import NamedTuple


class Exact(str):
    """The full name of one array, for a name that does not end in .weight or .bias."""


class Fused(NamedTuple):
    """One of several projections that transformers stores side by side in one matrix."""

    name: str
    part: int
    parts: int


# An entry names a module, which stands for its weight and its bias, or one array. {i} is a layer and {e} an expert.
Table = Mapping[str, str | Fused]


class HfTensor(NamedTuple):
    """Where and how transformers stores one of our arrays."""

    names: tuple[str, ...]  # One, or one for each expert.
    stacked: bool = False  # Our array has a first axis for the experts.
    transposed: bool = False
    part: tuple[int, int] = (0, 1)  # As in `Fused`, along our last axis.
    skipped: int = 0  # Stored rows that come before ours.


def in_layers(stack: str, hf_stack: str, block: Table) -> Table:
    """One block's table for every layer: from STACK/layer_0/PATH to HF_STACK.0.NAME, and so on."""

    def in_layer(name: str | Fused) -> str | Fused:
        if isinstance(name, Fused):
            return name._replace(name=f"{hf_stack}.{{i}}.{name.name}")
        return type(name)(f"{hf_stack}.{{i}}.{name}")

    return {f"{stack}/layer_{{i}}/{path}": in_layer(name) for path, name in block.items()}


def attention(module: str, query: str, key: str, value: str, out: str, path: str = "attention") -> Table:
    """The four projections of an attention layer, which transformers keeps under `module`."""
    names = {"query": query, "key": key, "value": value, "out": out}
    return {f"{path}/{projection}": f"{module}.{name}" for projection, name in names.items()}


def mlp(norm: str, up: str, down: str) -> Table:
    return {"feed_forward_norm": norm, "feed_forward/up": up, "feed_forward/down": down}
