"""The kind of device that code is being traced for, which need not be present."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh


class Target(NamedTuple):
    platform: str  # cpu, gpu or tpu.
    kind: str
    capability: float = 0.0  # NVIDIA's compute capability.

    @classmethod
    def of(cls, device: Any) -> "Target":
        capability = float(device.compute_capability) if "NVIDIA" in device.device_kind else 0.0
        return cls(device.platform, device.device_kind, capability)


_target: ContextVar[Target | None] = ContextVar("target", default=None)
_device: ContextVar[Any] = ContextVar("device", default=None)


def target() -> Target:
    return _target.get() or Target.of(jax.devices()[0])


def target_device() -> Any:
    """A device of the mesh that `tracing_on` has set, or None."""
    return _device.get()


@contextlib.contextmanager
def targeting(device: Target) -> Iterator[None]:
    token = _target.set(device)
    try:
        yield
    finally:
        _target.reset(token)


def target_of(mesh: Mesh) -> Target:
    """The mesh's devices, unless `targeting` has named others."""
    return _target.get() or Target.of(mesh.devices.flat[0])


@contextlib.contextmanager
def tracing_on(mesh: Mesh, matmul_precision: str = "highest") -> Iterator[None]:
    """Places named axes on this mesh, picks kernels for its target, and multiplies float32 at this precision."""
    token = _device.set(mesh.devices.flat[0])
    try:
        with (
            jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
            targeting(target_of(mesh)),
            matmuls_at(matmul_precision),
        ):
            yield
    finally:
        _device.reset(token)


def matmuls_at(precision: str) -> contextlib.AbstractContextManager[Any]:
    """JAX's setting, for this thread alone. A CPU always multiplies float32 as float32, and needs none."""
    return contextlib.nullcontext() if target().platform == "cpu" else jax.default_matmul_precision(precision)
