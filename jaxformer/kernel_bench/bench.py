"""Races the attention backends on the device at hand, and keeps the order for `auto`."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxformer import storage
from jaxformer.core.errors import UserError, suggestion
from jaxformer.kernel_bench.cases import FEATURES, MIN_LENGTH, Case
from jaxformer.kernel_bench.measure import Measurement, measure, measure_in, result_of
from jaxformer.kernel_bench.reference import TOLERANCE
from jaxformer.kernels import results
from jaxformer.kernels.choice import BACKENDS, kind_of, ranking
from jaxformer.kernels.results import RaceResult
from jaxformer.parallel.target import Target, target
from jaxformer.parallel.worker import Lost, Worker

logger = logging.getLogger(__name__)

MASKS = ("causal", "causal+window", "causal+packed", "causal+window+packed")
ON_CPU = {"lengths": (256,), "dtype": "float32", "heads": 4, "kv_heads": 2, "window": 64}
ON_ACCELERATOR = {"lengths": (4096, 8192, 16384), "dtype": "bfloat16", "heads": 16, "kv_heads": 4, "window": 1024}


def start_jax(worker: Worker, seconds: float, describe_devices: Callable[[], Any]) -> Any:
    """A worker's first use of the device. Returns what the function says of it."""
    try:
        return worker.call(seconds, describe_devices)
    except Lost as error:
        raise UserError(f"JAX did not start: {error}. See that no other process holds the device.") from None


def bench_attention(
    *,
    masks: Sequence[str] = MASKS,
    head_sizes: Sequence[int] = (64, 128),
    lengths: Sequence[int] | None = None,
    dtype: str | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    window: int | None = None,
    backends: Sequence[str] | None = None,
    budget: float = math.inf,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Checks, tunes and times every backend that this device has. What is None depends on the device.

    A mask is some of causal, window, packed, prefix, cross, alibi and softcap, joined by "+", or full. With `backends`,
    only those run and nothing is stored. No measurement starts after `budget` seconds.

    With a `timeout`, the backends run in another process, which is replaced if it dies or spends that many seconds on
    one mask and head size. This process must then not have used the device yet.
    """
    started = time.monotonic()
    _check_names(masks, dtype, backends)
    if not (budget > 0 and (timeout is None or timeout > 0)):
        raise UserError("budget and timeout are numbers of seconds above 0.")
    with contextlib.closing(Worker()) as worker:
        device: Target = target() if timeout is None else start_jax(worker, 300, target)
        given = {"lengths": lengths, "dtype": dtype, "heads": heads, "kv_heads": kv_heads, "window": window}
        settings: dict[str, Any] = dict(ON_CPU if device.platform == "cpu" else ON_ACCELERATOR)
        settings |= {name: value for name, value in given.items() if value is not None}
        kinds = _cases(masks, head_sizes, **settings)
        if backends is None:
            storage.make_folder(results.path_for(device.kind).parent, results.REMEDY)
        names = backends or [name for name, backend in BACKENDS.items() if backend.platform in (None, device.platform)]
        records: list[Measurement] = []
        # Kind by kind, so that a spent budget leaves whole races. The reference, which cannot win, comes last.
        races = sorted(itertools.product(kinds.items(), dict.fromkeys(names)), key=lambda race: race[1] == "reference")
        for (kind, cases), name in races:
            left = budget - (time.monotonic() - started)
            record: Measurement = {"status": "skipped", "reason": "the time budget was spent", "timings": []}
            if left > 0 and timeout is None:
                record = measure(name, cases)
            elif left > 0:
                outcome = measure_in(worker, min(timeout or 0, left), measure, name, cases)
                is_cut_short = outcome["status"] == "crashed" and time.monotonic() - started >= budget
                record = record if is_cut_short else outcome
            logger.info("%s, %s: %s.", name, kind, record["reason"] or record["status"])
            case = {"backend": name, "kind": kind, "mask": cases[0].mask, "head_size": cases[0].dim}
            records.append(case | {"blocks": None, "error": None, "tuning": []} | record)

    if backends and (unable := [record for record in records if record["status"] == "unable"]) == records:
        raise UserError(f"The {unable[0]['backend']} backend cannot be checked: {unable[0]['reason']}.")
    found = {} if backends else _rank(records)
    path = None
    if found:
        with results.locked(device.kind):
            path = results.save(device.kind, found)
    with results.fixed(device.kind, stored := results.load(device.kind)):
        kept = {kind: ranking(kinds[kind][0].small().call(), device) for kind in found if stored[kind].ranking}
    return {
        "device": device.kind,
        "jax": jax.__version__,
        "settings": settings,
        "results": records,
        "winners": {kind: choices[0]._asdict() for kind, choices in kept.items() if choices},
        "stored": path and str(path),
    }


def _rank(records: Sequence[Measurement]) -> dict[str, RaceResult]:
    """Ranks the backends for each kind of call. The reference backend is only a baseline, and is left out."""
    found: dict[str, RaceResult] = {}
    for kind in dict.fromkeys(record["kind"] for record in records):
        by_backend = {r["backend"]: r for r in records if r["kind"] == kind and r["backend"] != "reference"}
        result = result_of(by_backend)
        if any(record["status"] == "skipped" for record in by_backend.values()):  # An incomplete race has no winner.
            result = result._replace(ranking=())
        found |= {kind: result} if any(result) else {}
    return found


def _cases(
    masks: Sequence[str],
    head_sizes: Sequence[int],
    lengths: Sequence[int],
    dtype: str,
    heads: int,
    kv_heads: int,
    window: int,
) -> dict[str, list[Case]]:
    """By kind of call. A shorter row comes in a larger batch, so that each call holds about as many tokens."""
    least = {"lengths": MIN_LENGTH, "head_sizes": 1, "heads": 1, "kv_heads": 1, "window": 4}
    for name, values in zip(least, (lengths, head_sizes, [heads], [kv_heads], [window]), strict=True):
        if not values or min(values) < least[name]:
            raise UserError(f"{name} must be at least {least[name]}, not {min(values, default='empty')}.")
    if heads % kv_heads:
        raise UserError(f"heads={heads} is not a multiple of kv_heads={kv_heads}. Set both.")
    kinds = {}
    for mask, dim in itertools.product(masks, head_sizes):
        cases = [Case(mask, dim, dtype, n, max(lengths) // n, heads, kv_heads, window) for n in sorted(set(lengths))]
        kinds[kind_of(cases[0].small().call())] = cases
    return kinds


def _check_names(masks: Sequence[str], dtype: str | None, backends: Sequence[str] | None) -> None:
    features = [feature for mask in masks or [""] for feature in mask.split("+")]
    named = [("mask", features, FEATURES), ("dtype", [dtype] if dtype else [], TOLERANCE)]
    for what, names, known in [*named, ("attention backend", [] if backends is None else backends or [""], BACKENDS)]:
        for name in names:
            if name not in known:
                hint = suggestion(name, list(known)) or f" Choose from {', '.join(known)}."
                raise UserError(f"There is no {what} {name!r}.{hint}")
    for mask in masks:
        if "prefix" in mask and "causal" not in mask:
            raise UserError(f"A prefix widens a causal mask, so write causal+{mask}.")
