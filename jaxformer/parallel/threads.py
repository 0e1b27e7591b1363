"""How many threads XLA computes with on a CPU. It decides how sums are split, and so a result's last bits.

XLA fixes that number when it makes its CPU client. So another number takes another client, beside JAX's own, and
with it other devices.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax
from jax._src import cache_key
from jax._src.lib import xla_client

from jaxformer.parallel.limits import core_count

VARIABLE = "PJRT_NPROC"  # XLA reads it, and then NPROC, before it counts the cores.

_in_use: ContextVar[int | None] = ContextVar("threads", default=None)
_insists = ContextVar("insists", default=False)
_clients: dict[int, Any] = {}


def asked(*names: str) -> int | None:
    """The number of threads that the first of these environment variables gives."""
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


@cache
def default() -> int:
    """The threads of JAX's own CPU client, which has at least one for each device."""
    devices = len(jax.local_devices(backend="cpu")) if jax.default_backend() == "cpu" else 1
    wanted = asked(VARIABLE, "NPROC")
    return max(core_count() if wanted is None else wanted, devices)


def count() -> int:
    return _in_use.get() or default()


def in_words(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def devices() -> Sequence[Any] | None:
    """The devices that take the place of JAX's own within `using`."""
    return _clients[threads].devices() if (threads := _in_use.get()) else None


def can_choose() -> bool:
    """A client of ours would know neither an accelerator nor the other hosts."""
    return jax.default_backend() == "cpu" and jax.process_count() == 1


@contextlib.contextmanager
def using(threads: int | None) -> Iterator[None]:
    """The meshes and arrays that this thread makes meanwhile compute with so many threads. None changes nothing."""
    if threads is None or threads == count() or not can_choose():
        yield
        return
    is_default = threads == default()
    device = jax.devices()[0] if is_default else _client(threads).devices()[0]
    token = _in_use.set(None if is_default else threads)
    try:
        with jax.default_device(device), _limiting_blas(threads):
            yield
    finally:
        _in_use.reset(token)


@contextlib.contextmanager
def insisting_on(threads: int | None) -> Iterator[None]:
    """`using`, even for a run that has had another number so far."""
    token = _insists.set(True)
    try:
        with using(threads):
            yield
    finally:
        _insists.reset(token)


def are_fixed() -> bool:
    """Whether the user or `insisting_on` has said how many threads every run takes."""
    return _insists.get() or bool(asked(VARIABLE))


def _client(threads: int) -> Any:
    if threads not in _clients:
        before, os.environ[VARIABLE] = os.environ.get(VARIABLE), str(threads)
        try:
            _clients[threads] = xla_client.make_cpu_client(num_devices=min(jax.device_count(), threads))
        finally:
            os.environ.pop(VARIABLE)
            if before is not None:
                os.environ[VARIABLE] = before
    return _clients[threads]


@contextlib.contextmanager
def _limiting_blas(threads: int) -> Iterator[None]:
    """JAX leaves QR and eigenvectors, which SOAP needs, to SciPy's LAPACK, and that has threads of its own."""
    with contextlib.ExitStack() as limits:
        for library in _blas().lib_controllers:
            if (before := library.num_threads) > threads:  # More threads than cores would make it crawl.
                library.set_num_threads(threads)
                limits.callback(library.set_num_threads, before)
        yield


@cache
def _blas() -> Any:
    importlib.import_module("scipy.linalg")  # Only libraries that are loaded can be found.
    return importlib.import_module("threadpoolctl").ThreadpoolController().select(user_api="blas")


@cache
def key_compilation_cache() -> None:
    """XLA splits a program's loops among the threads as it compiles, but JAX's cache keys leave their number out.

    A run on 64 threads would get the program that a trial compiled for one.
    """
    usual = cache_key.get

    def with_threads(module: Any, devices: Any, options: Any, backend: Any, *more: Any, **named: Any) -> str:
        key = usual(module, devices, options, backend, *more, **named)
        if backend.platform != "cpu":
            return key
        return f"{key}-{next((n for n, client in _clients.items() if client is backend), default())}"

    cache_key.get = with_threads  # type: ignore[assignment]
