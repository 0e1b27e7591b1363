"""Reading weights that will not change: quantised a layer at a time, hashed, and held once however many use them."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jax

from jaxformer.adaptation.arrays import Quantizable, Values, quantized_paths, quantized_shapes
from jaxformer.checkpoints.stored import Arrays, Weights
from jaxformer.core.record import digest
from jaxformer.kernels.config import Quantization
from jaxformer.kernels.quantization import Quantized, quantize
from jaxformer.models.weights import sha256
from jaxformer.parallel import hosts
from jaxformer.parallel.mesh import fitted


@dataclass(eq=False)
class Frozen:
    """One weight."""

    arrays: Values
    sha256: str  # Of its values before they were quantised.


_in_use = weakref.WeakValueDictionary[Any, Frozen]()
_kept: list[list[Frozen]] = []


def read_frozen(weights: Weights, shapes: Arrays, kind: Quantization, cache: Path | None = None) -> dict[str, Frozen]:
    """Given the `cache` that identifies the weights, arrays are shared with other readers, so none may be donated."""
    identity = digest(weights.identity(cache)) if cache else object()
    keys = {path: (identity, path, _kind_for(x, kind), x.sharding) for path, x in shapes.items()}
    found = {path: known for path, key in keys.items() if (known := _in_use.get(key))}
    if cache:  # Hosts collect garbage at different times, and all must read and hash the same arrays.
        common = set.intersection(*map(set, hosts.gather(sorted(found), "sharing frozen weights")))
        found = {path: known for path, known in found.items() if path in common}
    for group in by_layer({path: x for path, x in shapes.items() if path not in found}):
        for path, array in weights.read(group).items():
            found[path] = _in_use[keys[path]] = Frozen(stored(path, array, shapes[path], kind), sha256(array))
    return found


def arrays_of(frozen: Mapping[str, Frozen]) -> Values:
    return {path: array for each in frozen.values() for path, array in each.arrays.items()}


def by_layer(shapes: Arrays) -> Iterator[Arrays]:
    for _, group in itertools.groupby(sorted(shapes), lambda path: path.split("/")[:2]):
        yield {path: shapes[path] for path in group}


def stored_like(path: str, like: Any, kind: Quantization) -> Arrays:
    """The shapes and shardings of what stands for a wanted weight."""
    if _kind_for(like, kind) == "none":
        return {path: like}
    return {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=fitted(like.sharding, x.shape))
        for name, x in zip(quantized_paths(path), quantized_shapes(like.shape, kind), strict=True)
    }


def stored(path: str, array: jax.Array, like: Any, kind: Quantization) -> Values:
    if path in (parts := stored_like(path, like, kind)):
        return {path: array}
    return dict(zip(parts, _quantizer(kind, *(x.sharding for x in parts.values()))(array), strict=True))


def _kind_for(like: Any, kind: Quantization) -> Quantization:
    return kind if isinstance(like, Quantizable) else "none"


@lru_cache(64)
def _quantizer(kind: Quantization, *shardings: Any) -> Any:
    return jax.jit(partial(quantize, kind=kind), out_shardings=Quantized(*shardings))


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """Within this, each run's frozen weights outlive it, until the next run has taken those that it needs."""
    _kept.append([])
    try:
        yield
    finally:
        _kept.pop()


def keep(frozen: Iterable[Frozen]) -> None:
    if _kept:
        _kept[-1] = list(frozen)
