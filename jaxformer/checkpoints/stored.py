"""Weights that are stored somewhere, and a run's checkpoint as such."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import jax

from jaxformer import storage
from jaxformer.checkpoints import checkpoints
from jaxformer.core.errors import LESS_MEMORY, UserError, remedy_for
from jaxformer.models.weights import EXTRA_HEAD

Arrays = dict[str, jax.ShapeDtypeStruct]


class Weights(Protocol):
    @property
    def shapes(self) -> dict[str, tuple[int, ...]]: ...

    def read(self, shapes: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        """Some of the arrays by path, straight into their shardings."""

    def identity(self, cache: Path) -> dict[str, str]:
        """A fingerprint that changes whenever the weights do."""

    def address(self) -> str:
        """A name that opens exactly these again, from any folder."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def _all_shapes(self) -> dict[str, tuple[int, ...]]:
        with self._reading():
            return checkpoints.shapes(self.path)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        stored = self._all_shapes
        params = {path.removeprefix("params/"): shape for path, shape in stored.items() if path.startswith("params/")}
        return {path: shape for path, shape in params.items() if not path.startswith(f"{EXTRA_HEAD}/")}

    def read(self, shapes: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        if not shapes:
            return {}
        stored = self._all_shapes
        with self._reading():
            return checkpoints.restore(self.path, {"params": shapes}, partial=True, stored=stored)["params"]

    def identity(self, cache: Path) -> dict[str, str]:
        return {"step": self.path.name, "sha256": checkpoints.stamp(self.path)}

    def address(self) -> str:
        return f"{storage.absolute(self.path.parent.parent)}@{self.path.name}"

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            if remedy_for(error) == LESS_MEMORY:
                raise
            raise UserError(
                f"{self.path} is damaged ({checkpoints.cause_of(error)}). Name another step. If it is the last, delete"
                " the run's result.json and train again: it goes on from the checkpoint before."
            ) from None
