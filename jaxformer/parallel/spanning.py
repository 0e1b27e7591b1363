"""Arrays whose devices belong to several hosts, each of which can touch only its own part."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def own_rows(sharding: NamedSharding, batch_size: int) -> list[int]:
    """The places in a batch that this host's devices hold. Hosts that split a row's work both hold that row."""
    parts = sharding.addressable_devices_indices_map((batch_size,)).values()
    return sorted({place for part in parts for place in range(batch_size)[part[0]]})  # type: ignore[index]


def from_own_rows(tree: Any, sharding: NamedSharding, batch_size: int) -> Any:
    """A batch on the devices, from arrays that hold this host's `own_rows`."""
    if sharding.is_fully_addressable:
        # A CPU takes NumPy arrays as they are. For an accelerator this copies them while earlier steps run.
        return tree if jax.default_backend() == "cpu" else jax.device_put(tree, sharding)
    places = own_rows(sharding, batch_size)

    def spread(rows: np.ndarray) -> jax.Array:
        def part(index: Any) -> np.ndarray:
            return rows[np.searchsorted(places, range(batch_size)[index[0]])]

        return jax.make_array_from_callback((batch_size, *rows.shape[1:]), sharding, part)

    return jax.tree.map(spread, tree)


def from_each_host(tree: Any, sharding: NamedSharding) -> Any:
    """Values that every host has, on the devices. `jax.device_put` would have the hosts compare them first."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__), tree)


def whole(array: Any) -> np.ndarray:
    """An array in this host's memory. If it spans hosts, all must ask for it together."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        # Always a new array: one keeps its host copy for as long as it lives.
        array = _copier(array.sharding.mesh)(array).addressable_data(0)  # type: ignore[attr-defined]
    return np.asarray(array)


@cache
def _copier(mesh: Mesh) -> Any:
    return jax.jit(jnp.copy, out_shardings=NamedSharding(mesh, PartitionSpec()))


class Vote:
    """A logical OR across hosts. The devices compute it asynchronously, so no host waits for another."""

    def __init__(self, mesh: Mesh) -> None:
        one_each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._ballots = [from_each_host(np.full(mesh.size, value, np.int32), one_each) for value in (0, 1)]
        self._count = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def cast(self, yes: bool) -> jax.Array:
        return self._count(self._ballots[yes])
