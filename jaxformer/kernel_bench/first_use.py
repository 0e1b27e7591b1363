"""Checking and timing a kernel that `auto` does not trust yet, when a run first makes a call that it could serve."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from jaxformer.core.errors import UserError, warn_once
from jaxformer.kernel_bench.cases import Case
from jaxformer.kernel_bench.measure import VERDICTS, Measurement, measure, measure_in, result_of
from jaxformer.kernels import results
from jaxformer.kernels.call import AttentionCall
from jaxformer.kernels.choice import BACKENDS, FALLBACK, kind_of, ranking
from jaxformer.kernels.dispatch import AttentionRequest
from jaxformer.kernels.results import Choice, RaceResult
from jaxformer.parallel.target import Target, target
from jaxformer.parallel.worker import Lost, Worker

logger = logging.getLogger(__name__)

SECONDS_TO_START = 60  # For the child to import JAX and reach the device.
SECONDS_EACH = 120  # For one backend on one kind of call, even on one core. One that takes longer counts as hung.
SECONDS_IN_ALL = 90  # No kind of call is begun later. The next run goes on with those that are left.

Rankings = dict[str, list[Choice]]  # By kind of call, best first.


def rankings(requests: Mapping[str, AttentionRequest], device: Any) -> Rankings:
    """For each kind of call on a device of this host. Where the choice is `auto`'s, untried kernels are tried first."""
    calls = {kind: request.call for kind, request in requests.items() if request.backend == "auto"}
    kind_of_device = Target.of(device)
    known = results.load(kind_of_device.kind)
    if _untried(calls, kind_of_device, known):
        with contextlib.ExitStack() as held:
            with contextlib.suppress(UserError):  # The cache is read-only, or the holder is stuck.
                held.enter_context(results.locked(kind_of_device.kind))
            known = results.load(kind_of_device.kind)  # Whoever held the lock may have done the work.
            cases = _untried(calls, kind_of_device, known)
            try:
                for kind, result in _race(cases, device) if cases else ():
                    known = results.merged(known, {kind: result})
                    _store(kind, result, kind_of_device)
            except Lost as error:
                logger.warning("Some attention kernels could not be checked, so this run does without them: %s.", error)
    with results.fixed(kind_of_device.kind, known):
        return {kind: ranking(request.call, kind_of_device) for kind, request in requests.items()}


def _untried(calls: Mapping[str, AttentionCall], device: Target, known: Mapping[str, RaceResult]) -> dict[str, Case]:
    if device.platform == "tpu":  # Only one process can use it.
        return {}
    cases: dict[str, Case] = {}
    for kind, call in calls.items():
        with results.fixed(device.kind, known):
            settled = {choice.backend for choice in ranking(call, device)} | set(known.get(kind, RaceResult()).barred)
        if any(name not in settled and not BACKENDS[name].objection(call, device) for name in _kernels(call, device)):
            case = Case.like(call)  # A kind with a feature that no case has, such as dropout, cannot be checked.
            cases |= {kind: case} if kind_of(case.small().call()) == kind else {}
    return cases


def _kernels(call: AttentionCall, device: Target) -> list[str]:
    """The kernels that `auto` would consider for this call if they passed their check."""
    names = [name for name, backend in BACKENDS.items() if backend.platform == device.platform]
    with results.fixed(device.kind, {kind_of(call): RaceResult(tuple(map(Choice, names)))}):
        considered = {choice.backend for choice in ranking(call, device)}
    return [name for name in names if name in considered]


def beside(device: Any) -> dict[str, str]:
    """The environment of a worker that shares one GPU with this process, which has taken most of its memory."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")  # If it is set, as by Slurm, GPUs are numbered within it.
    number = device.local_hardware_id or 0
    return {
        "CUDA_VISIBLE_DEVICES": listed.split(",")[number].strip() if listed else str(number),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def _race(cases: Mapping[str, Case], device: Any) -> Iterator[tuple[str, RaceResult]]:
    """Yields each fault at once, since a kernel that hung may leave the GPU unable to take another child."""
    kind_of_device, deadline = Target.of(device), time.monotonic() + SECONDS_IN_ALL
    logger.info(
        "Checking and timing the attention kernels on this %s for %s. This takes a minute or two, and is done once.",
        kind_of_device.kind,
        "; ".join(cases),
    )
    with contextlib.closing(Worker(beside(device))) as worker:
        for kind, case in cases.items():
            if time.monotonic() > deadline:
                raise Lost("the time for checking is spent")
            barred, records = results.load(kind_of_device.kind).get(kind, RaceResult()).barred, {}
            for name in (*_kernels(case.small().call(), kind_of_device), FALLBACK):
                if name not in barred:
                    records[name] = _measured(worker, name, case, kind_of_device)
                    yield kind, result_of(records)._replace(ranking=())
            yield kind, _result(kind, records)


def _measured(worker: Worker, name: str, case: Case, device: Target) -> Measurement:
    """Raises Lost if the child does not get as far as the backend, as on a GPU that admits only one process."""
    try:
        reached = worker.call(SECONDS_TO_START, target)
    except Lost as error:
        raise Lost(f"a second process did not reach the device, as {error}") from None
    if reached != device:
        raise Lost(f"a second process found only {reached.kind}")
    record = measure_in(worker, SECONDS_EACH, measure, name, [case])
    if record["status"] in ("wrong", "crashed"):
        logger.warning("The %s attention backend failed its check for %s: %s.", name, case.mask, record["reason"])
    return record


def _store(kind: str, result: RaceResult, device: Target) -> None:
    try:
        results.save(device.kind, {kind: result})
    except UserError as error:
        warn_once(logger, f"{error} Until then, each run checks the attention kernels again.")


def _result(kind: str, records: Mapping[str, Measurement]) -> RaceResult:
    """If an obstacle kept a kernel out of the race, only the faults count, and the next run races again."""
    result = result_of(records)
    for name, record in records.items():
        if name != FALLBACK and record["status"] not in VERDICTS:
            logger.warning(
                "%s takes its default backend, as %s could not be checked: %s.", kind, name, record["reason"]
            )
            return result._replace(ranking=())
    return result
