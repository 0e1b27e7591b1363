"""One training run, from a validated config and a folder to its result."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from jaxformer import storage
from jaxformer.checkpoints import checkpoints, sharing
from jaxformer.checkpoints.folder import RunFolder, recorded_precision
from jaxformer.checkpoints.manifest import environment_changes
from jaxformer.checkpoints.metrics import seconds_of_steps
from jaxformer.core import record
from jaxformer.core.errors import InUse, UserError, in_brief, remedy_for
from jaxformer.parallel import hosts, lanes, spanning
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training import branch, resume
from jaxformer.training.attention import Ranker, keeping_choices, settled_setup
from jaxformer.training.config import Config
from jaxformer.training.loop import Loop
from jaxformer.training.resume import Decision, OnChange
from jaxformer.training.setup import Inputs, Setup
from jaxformer.training.signals import StopRequest, catching_signals
from jaxformer.training.step import TrainState
from jaxformer.training.stepping import Seat, StackFailed, has_stepped, lone_seat, stepper

logger = logging.getLogger(__name__)

UNCHECKED_PARENT = "The run that --from names trained on other data, which was not checked for this held-out text."


def train(
    config: Config,
    workdir: Path,
    start_from: str | None = None,
    on_change: OnChange = None,
    stop: StopRequest | None = None,
    *,
    opened: OpenedModels | None = None,
    until: int | None = None,
    seat: Seat | None = None,
    attention_choices: dict[str, Any] | None = None,
    rank: Ranker | None = None,
) -> dict[str, Any]:
    """Starts, resumes or answers. Whatever can be refused is refused before the folder changes.

    Of several hosts, only the first reads and writes the folder's own files. The others touch only checkpoints.
    `until` pauses the run at that step of its whole schedule. `seat` is its place in a stack, and whoever gives one
    decides what follows a StackFailed. `rank` orders the attention backends for runs that must choose alike.
    """
    try:
        with hosts.together("a run"):
            return _train(config, opened, workdir, start_from, on_change, stop, until, seat, attention_choices, rank)
    except StackFailed as error:
        if seat:
            raise
        logger.warning("%s The run in %s goes on unstacked.", error, workdir)
    except Exception as error:
        if isinstance(error, UserError) or not remedy_for(error):
            raise
        # Before the first step, as while weights are read. The folder may hold a good result, so it is not recorded.
        return failure(error, _saved_step(RunFolder(workdir))) | {"workdir": str(workdir)}
    return train(
        config,
        workdir,
        start_from,
        on_change,
        stop,
        opened=opened,
        until=until,
        attention_choices=attention_choices,
        rank=rank,
    )


def _train(
    config: Config,
    opened: OpenedModels | None,
    workdir: Path,
    start_from: str | None,
    on_change: OnChange,
    stop: StopRequest | None,
    until: int | None,
    seat: Seat | None,
    attention_choices: dict[str, Any] | None,
    rank: Ranker | None,
) -> dict[str, Any]:
    folder = RunFolder(workdir)
    hosts.run_on_main(resume.check_config, folder, config)
    inputs = Inputs.of(resume.with_stored_precision(config, folder, start_from), opened)
    config, manifest = inputs.config, inputs.manifest()
    recorded = (hosts.run_on_main(folder.manifest) or {}).get("started_from")
    if start_from:
        manifest["started_from"] = hosts.run_on_main(
            branch.find_origin, start_from, config, inputs.opened, inputs.corpus.hashes, recorded
        )
    decision = resume.decide(folder, config, manifest, on_change)
    if decision.action == "answer":
        return hosts.run_on_main(_stored_result, folder, decision, manifest)
    if decision.action == "resume" and decision.stale:  # The weights know their tokens by the old ids.
        inputs = Inputs.of(
            config, inputs.opened, bytes.fromhex(hosts.run_on_main(lambda: folder.tokenizer_model().hex()))
        )
        manifest |= {key: inputs.manifest()[key] for key in ("hashes", "model", "data", "warnings")}
    if decision.action == "resume" or (decision.action == "rerun" and not start_from):
        manifest["started_from"] = recorded
    if (manifest["started_from"] or {}).get("may_have_seen_held_out"):
        manifest["warnings"] = [*manifest["warnings"], UNCHECKED_PARENT]
        logger.warning(UNCHECKED_PARENT)
    resuming = decision.action == "resume"
    earlier = hosts.run_on_main(_recorded_choices, folder, config, manifest) if resuming else attention_choices
    setup = settled_setup(inputs, earlier, rank)
    manifest["attention_backends"] = setup.programs.attention_backends
    manifest["attention_choices"] = setup.programs.attention_choices
    seat = _seat(
        seat, hosts.run_on_main(folder.manifest) if resuming and hosts.run_on_main(has_stepped, folder) else None, setup
    )
    manifest["stack"] = seat and seat.place
    manifest["parameters"] = setup.layout.count()
    manifest["trainable_parameters"] = setup.layout.count(trained_only=True)
    manifest["adaptation"] = setup.adaptation(workdir)
    manifest["tokens_per_step"] = config.train.batch_size * setup.lengths.tokens
    manifest["flops_per_step"] = config.train.batch_size * setup.flops_per_row
    if config.optim.warmup_steps > config.train.steps > 0:
        logger.warning("optim.warmup_steps is more than train.steps, so the rate never reaches optim.lr.")

    inherited = None
    if manifest["started_from"] and not (resuming and hosts.run_on_main(checkpoints.saved_steps, folder.checkpoints)):
        inherited = _inherit(branch.checkpoint_of(manifest["started_from"]), setup, workdir)
    if decision.action == "rerun":
        set_aside(folder, decision)
        decision = Decision("start")
    stop = StopRequest() if stop is None else stop
    with sharing.owning(workdir), catching_signals(stop):
        if resume.decide(folder, config, manifest, on_change).action != decision.action:
            raise InUse(f"Another run wrote to {workdir} while this one was starting. Run the command again.")
        with keeping_choices(manifest["devices"]["kind"], setup.programs.attention_choices):
            return _run(setup, folder, manifest, decision, inherited, stop, until, seat)


def _seat(offered: Seat | None, stored: dict[str, Any] | None, setup: Setup) -> Seat | None:
    """A stack rounds in its own way, so a resumed run takes the place that it had, as long as it is on one device."""
    place = stored.get("stack") if stored else offered and offered.place
    place = place if setup.mesh.size == 1 else None
    if offered and offered.place == place:
        return offered
    if offered:
        offered.stack.leave(offered.slot)
    return lone_seat(place)


def _unstacked(manifest: dict[str, Any], step: int) -> dict[str, Any]:
    """The history keeps the place in which the steps so far were taken."""
    entry = {"step": step, "changes": {"devices.stack": [manifest["stack"], None]}, "kept_despite": []}
    return manifest | {"stack": None, "history": [*manifest["history"], entry] if step else manifest["history"]}


def _inherit(source: Path, setup: Setup, workdir: Path) -> TrainState:
    with hosts.together("reading the parent's checkpoint"):
        if not checkpoints.is_complete(source):
            raise UserError(f"{workdir} starts from {source}, which is gone. Choose another --from and --workdir.")
        return checkpoints.restore(source, setup.programs.abstract_state.durable())


def _run(
    setup: Setup,
    folder: RunFolder,
    manifest: dict[str, Any],
    decision: Decision,
    inherited: TrainState | None,
    stop: StopRequest,
    until: int | None,
    seat: Seat | None,
) -> dict[str, Any]:
    config, programs = setup.config, setup.programs
    stored = hosts.run_on_main(folder.manifest) if decision.action == "resume" else None
    # A milestone stays one even if a later command no longer lists it.
    manifest["milestones"] = sorted({*config.checkpoint.milestones, *(stored or {}).get("milestones", ())})
    saved = checkpoints.Checkpoints(folder.checkpoints, config.checkpoint.keep, manifest["milestones"])
    state = saved.restore_latest(programs.abstract_state.durable()) or inherited
    step = int(state.step) if state else 0
    if stored:
        manifest |= {
            "first_source": stored["first_source"],
            "precision": recorded_precision(stored),
            "history": hosts.run_on_main(_history, folder, config, manifest, decision, step),
        }
    hosts.run_on_main(folder.write, config, manifest, setup.corpus.tokenizer_model)
    logger.info(
        "%s %s: %s parameters%s, %s training tokens, %s on %d x %s.",
        f"Going on from step {step} in" if step else "Training in",
        folder.path,
        f"{manifest['parameters']:,}",
        f" ({trained:,} trained)" if (trained := manifest["trainable_parameters"]) < manifest["parameters"] else "",
        f"{manifest['data']['train']['tokens']:,}",
        config.model.dtype,
        setup.mesh.size,
        manifest["devices"]["kind"],
    )
    try:
        with hosts.together("training"):
            if inherited:
                saved.save(step, state)  # From here on the run needs nothing from the other folder.
            sound = spanning.from_each_host(np.False_, programs.replicated)
            state = state._replace(diverged=sound) if state else setup.initial_state()
            steps, row_offset = stepper(setup, state, seat), (manifest["started_from"] or {}).get("row_offset", 0)
            result = Loop(setup, folder, saved, steps).run(row_offset, stop, until)
            if seat:
                seat.stack.leave(seat.slot)
            hosts.run_on_main(_write_cost, folder, manifest, steps.memory())
    except UserError:
        raise
    except Exception as error:
        if seat and seat.stack.is_to_blame(error) and step < config.train.steps:
            folder.write(config, _unstacked(manifest, step), setup.corpus.tokenizer_model)
            raise StackFailed(f"A stack of {seat.stack.size} trials could not start: {in_brief(error)}.") from None
        logger.error("The run in %s failed.", folder.path, exc_info=not remedy_for(error))
        with contextlib.suppress(Exception):
            saved.wait()
        result = failure(error, _saved_step(folder))
    return hosts.run_on_main(_recorded, folder, result)


def _saved_step(folder: RunFolder) -> int:
    return max(hosts.run_on_main(checkpoints.saved_steps, folder.checkpoints), default=0)


def _write_cost(folder: RunFolder, manifest: dict[str, Any], memory: int | None) -> None:
    """Apart from the result, which is the same however a run was executed."""
    first = (manifest["started_from"] or {}).get("step", 0)
    seconds = seconds_of_steps(folder.metrics, first, manifest["tokens_per_step"])
    storage.write_json(
        folder.path / "cost.json", {"seconds": seconds, "memory_bytes": memory, "shared": lanes.shares_device()}
    )


def _recorded(folder: RunFolder, result: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(*[OSError] * (result["status"] == "failed")):  # The cause may be a full disk.
        folder.write_result(result)
        result = folder.result() or result
    return result | {"workdir": str(folder.path)}


def set_aside(folder: RunFolder, decision: Decision) -> None:
    with sharing.owning(folder.path):
        kept = hosts.run_on_main(lambda: str(folder.set_aside()))
        logger.warning("Changed: %s. The old run is now in %s.", ", ".join(decision.stale), kept)


def failure(error: Exception, step: int = 0) -> dict[str, Any]:
    remedy = remedy_for(error)
    reason = f"{in_brief(error)}. {remedy}" if remedy else f"{type(error).__name__}: {error}"
    return {"status": "failed", "step": step, "params_sha256": None, "reason": reason, "metrics": {"eval/loss": None}}


def _stored_result(folder: RunFolder, decision: Decision, manifest: dict[str, Any]) -> dict[str, Any]:
    result = (folder.result() or {}) | {"workdir": str(folder.path)}
    if decision.stale:
        logger.warning("The result in %s predates a change of %s.", folder.path, ", ".join(decision.stale))
        return result | {"stale": decision.stale}
    made_by = (folder.manifest() or {})["code"]
    if made_by["sha256"] != manifest["code"]["sha256"]:
        logger.warning("The result in %s is from another build of jaxformer (%s).", folder.path, made_by["version"])
    return result


def _recorded_choices(folder: RunFolder, config: Config, manifest: dict[str, Any]) -> dict[str, Any] | None:
    """The attention backends and block sizes so far, as long as the kind of device and the setting are the same."""
    stored = folder.manifest() or {}
    same_setting = config.model.attention_backend == (folder.config() or {})["model.attention_backend"]
    same_device = stored["devices"]["kind"] == manifest["devices"]["kind"]
    return stored.get("attention_choices") if same_setting and same_device else None


def _history(folder: RunFolder, config: Config, manifest: dict[str, Any], decision: Decision, step: int) -> list[Any]:
    stored = folder.manifest() or {}
    environment = environment_changes(stored, manifest)
    if environment:
        logger.warning(
            "This run's last bits may differ from an unbroken one's:%s", record.describe_changes(environment)
        )
    changes = record.changes(folder.config() or {}, config) | environment
    entry = {"step": step, "changes": changes, "kept_despite": decision.stale}
    return stored["history"] + [entry] * bool(changes or decision.stale)
