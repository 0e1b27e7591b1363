"""Timing jaxformer in turns with a PyTorch peer, which stays warm in processes of its own."""

import contextlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
from torch_modes import MODES

from jaxformer.parallel.limits import usable_cores

SCORES = "reference_scores.py"


def cpuinfo() -> dict[str, str]:
    file = Path("/proc/cpuinfo")
    return dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", file.read_text())) if file.exists() else {}


def machine() -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(KeyError):
        # A virtual machine's name for its processor may leave out the generation.
        processor = "{model name} (family {cpu family}, model {model})".format_map(cpuinfo())
    return f"{usable_cores()} cores of {processor}, with JAX {jax.__version__}"


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - started, result


def with_range(ratios: Iterable[float]) -> str:
    ordered = sorted(ratios)
    return f"{statistics.median(ordered):.2f} ({ordered[0]:.2f}-{ordered[-1]:.2f})"


class Peer(subprocess.Popen[str]):
    """Calls the functions of a script under a Python that has PyTorch."""

    def __init__(self, python: str, mode: str = "eager", script: str = SCORES) -> None:
        command, env = [python, Path(__file__).with_name(script)], os.environ | {"PEER_MODE": mode}
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        self.mode = mode

    def __call__(self, *call: Any) -> dict[str, Any]:
        print(json.dumps(call, default=str), file=self.stdin, flush=True)
        return json.loads(self.stdout.readline() or sys.exit(f"PyTorch failed, {MODES[self.mode]}."))


@contextlib.contextmanager
def fastest_peer(python: str, *call: Any, script: str = SCORES) -> Any:
    """The peer of the mode in which the call is fastest, once it has loaded and compiled."""
    with contextlib.ExitStack() as stack:
        peers, seconds = [stack.enter_context(Peer(python, mode, script)) for mode in MODES], {}
        for peer in peers:
            peer(*call)
        for peer in peers:
            seconds[peer] = timed(peer, *call)[0]
        print(", ".join(f"{peer.mode} {value:.2f} s" for peer, value in seconds.items()), file=sys.stderr)
        yield min(peers, key=seconds.get)


class Race(NamedTuple):
    seconds: float  # The medians.
    peer_seconds: float
    ratio: str  # With its range.
    result: Any  # Of the last round.
    peer_result: Any
    mode: str


def race(ours: Callable[[], Any], peer: Peer, call: tuple[Any, ...], rounds: int) -> Race:
    """The peer is warm already. Our first call loads and compiles, and is not timed."""
    ours()
    own, other = zip(*((timed(ours), timed(partial(peer, *call))) for _ in range(rounds)), strict=True)
    medians = (statistics.median(seconds for seconds, _ in side) for side in (own, other))
    ratio = with_range(theirs[0] / mine[0] for mine, theirs in zip(own, other, strict=True))
    return Race(*medians, ratio, own[-1][1], other[-1][1], peer.mode)


def race_fastest(
    ours: Callable[[], Any], python: str, call: tuple[Any, ...], rounds: int, script: str = SCORES
) -> Race:
    with fastest_peer(python, *call, script=script) as peer:
        return race(ours, peer, call, rounds)
