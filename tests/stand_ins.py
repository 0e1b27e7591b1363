"""Attention kernels for a CPU that behave as a GPU's might. A worker process imports this file too."""

import os
import signal
import time
from pathlib import Path

from jaxformer.kernel_bench import first_use, measure
from jaxformer.kernels import blockwise
from jaxformer.kernels.backend import Backend
from jaxformer.kernels.choice import BACKENDS

traced = set()


def _fast(call):
    traced.add("fast")
    return blockwise.reference_attention(call)


def _lies(call):
    return blockwise.reference_attention(call.replace(scale=2 * call.scale))


def _finds_no_memory(call):
    if Path("full").exists():
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 64.00MiB.")
    return blockwise.reference_attention(call)


KERNELS = {
    "fast": _fast,
    "slow": blockwise.reference_attention,
    "lies": _lies,
    "raises": lambda call: 1 / 0,
    "exits": lambda call: os._exit(3),
    "hangs": lambda call: time.sleep(600),
    "is_killed": lambda call: os.kill(os.getpid(), signal.SIGKILL),
    "needs_memory": _finds_no_memory,
}
SECONDS = {"slow": 3.0, "blockwise": 2.0}  # The rest take 1.


def measured(name, cases):
    """The real check, with made-up times. Each leaves a line in the file `measured`."""
    with Path("measured").open("a") as log:
        print(name, os.getpid(), cases[0].mask, cases[0].length, file=log)
    if name in KERNELS:
        BACKENDS.setdefault(name, Backend(KERNELS[name], platform="cpu"))
    real, measure._seconds = measure._seconds, lambda *_: SECONDS.get(name, 1.0)
    try:
        return measure.measure(name, cases)
    finally:
        measure._seconds = real


def measurements():
    return [line.split() for line in Path("measured").read_text().splitlines()] if Path("measured").exists() else []


class InThisProcess:
    """In place of a Worker, where a test is not about the second process."""

    def __init__(self, environment):
        pass

    def call(self, seconds, function, *arguments):
        return function(*arguments)

    def close(self):
        pass


def install(monkeypatch, *names, in_child=False):
    for name in names:
        monkeypatch.setitem(BACKENDS, name, Backend(KERNELS[name], platform="cpu"))
    monkeypatch.setattr(first_use, "measure", measured)
    if not in_child:
        monkeypatch.setattr(first_use, "Worker", InThisProcess)
