"""A run's folder while it trains: claiming it, recording the run in it, and ending with a result."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints import sharing
from jaxformer.checkpoints.checkpoints import Checkpoints, saved_steps
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.manifest import Manifest, environment_changes
from jaxformer.checkpoints.metrics import seconds_of_steps
from jaxformer.checkpoints.result import RunResult
from jaxformer.core import record
from jaxformer.core.errors import InUse, from_extra, in_brief, remedy_for
from jaxformer.parallel import hosts
from jaxformer.training import resume
from jaxformer.training.attention import keeping_choices
from jaxformer.training.config import Config
from jaxformer.training.resume import Decision, OnChange
from jaxformer.training.signals import catching_signals
from jaxformer.training.stepper import Stepper

logger = logging.getLogger(__name__)

UNCHECKED_PARENT = "The run that --from names trained on other data, which was not checked for this held-out text."


class Run:
    """Creating this decides whether to start, resume or answer, and changes nothing.

    Of several hosts, only the first reads and writes the folder's own files. The others touch only checkpoints.
    """

    def __init__(self, folder: RunFolder, config: Config, manifest: Manifest, on_change: OnChange) -> None:
        if config.log.wandb:
            from_extra("wandb", "wandb")
        self.folder, self.config, self._on_change = folder, config, on_change
        self.decision = resume.decide(folder, config, manifest, on_change)
        self._stored = stored = folder.shared_manifest() if self.decision.action == "resume" else None
        # A milestone stays one even if a later command no longer lists it.
        milestones = sorted({*config.checkpoint.milestones, *(stored.milestones if stored else ())})
        self.checkpoints = Checkpoints(folder.checkpoints, config.checkpoint.keep, milestones)
        self.manifest = dataclasses.replace(manifest, milestones=milestones)
        if stored:
            self.manifest = dataclasses.replace(
                self.manifest,
                started_from=stored.started_from,
                first_source=stored.first_source,
                precision=stored.actual_precision,
            )

    @property
    def starts_from_parent(self) -> bool:
        """Whether it is a branch that has no checkpoint of its own yet."""
        return bool(self.manifest.started_from) and not (self._stored and self._saved_steps())

    def stored_result(self) -> RunResult | None:
        """The folder's result, if it answers the question."""
        return RunResult.from_json(hosts.run_on_main(self._read_result)) if self.decision.action == "answer" else None

    def attention_choices(self) -> dict[str, Any] | None:
        """Those of the steps so far, as long as the kind of device and the setting are the same."""
        if not self._stored or self._stored.devices["kind"] != self.manifest.devices["kind"]:
            return None
        setting = (hosts.run_on_main(self.folder.config) or {})["model.attention_backend"]
        return self._stored.attention_choices if setting == self.config.model.attention_backend else None

    @contextlib.contextmanager
    def claimed(self, manifest: Manifest, stepper: Stepper) -> Iterator[None]:
        """Owns the folder, for a run whose complete manifest this is. A stale run is set aside, if that was asked."""
        self.manifest = dataclasses.replace(manifest, stack=stepper.place)
        if self.decision.action == "rerun":
            set_aside(self.folder, self.decision)
            self.decision = Decision("start")
        with sharing.owning(self.folder.path), catching_signals(stepper.stop):
            if resume.decide(self.folder, self.config, manifest, self._on_change).action != self.decision.action:
                raise InUse(
                    f"Another run wrote to {self.folder.path} while this one was starting. Run the command again."
                )
            with keeping_choices(manifest.devices["kind"], manifest.attention_choices):
                yield

    def begin(self, step: int, tokenizer_model: bytes) -> None:
        """Records a run that is about to go on from this step."""
        config, manifest = self.config, self.manifest
        if manifest.started_from and manifest.started_from.may_have_seen_held_out:
            manifest = dataclasses.replace(manifest, warnings=[*manifest.warnings, UNCHECKED_PARENT])
            logger.warning(UNCHECKED_PARENT)
        if config.optim.warmup_steps > config.train.steps > 0:
            logger.warning("optim.warmup_steps is more than train.steps, so the rate never reaches optim.lr.")
        if self._stored:
            manifest = dataclasses.replace(manifest, history=hosts.run_on_main(self._history, self._stored, step))
        self.manifest = manifest
        hosts.run_on_main(self.folder.write, record.to_flat(config), manifest, config.user_source, tokenizer_model)
        trained = manifest.trainable_parameters or 0
        logger.info(
            "%s %s: %s parameters%s, %s training tokens, %s on %d x %s.",
            f"Going on from step {step} in" if step else "Training in",
            self.folder.path,
            f"{manifest.parameters:,}",
            f" ({trained:,} trained)" if trained < manifest.parameters else "",
            f"{manifest.data['train']['tokens']:,}",
            config.model.dtype,
            math.prod(manifest.devices["mesh"].values()),
            manifest.devices["kind"],
        )

    def write_cost(self, stepper: Stepper) -> None:
        """It is kept apart from the result, which is the same however a run was executed."""
        cost = {
            "memory_bytes": stepper.memory() if self.config.train.steps else None,
            "shared": stepper.shares_device(),
        }

        def write() -> None:
            seconds = seconds_of_steps(self.folder.metrics, self.manifest)
            storage.write_json(self.folder.path / "cost.json", {"seconds": seconds} | cost)

        hosts.run_on_main(write)

    def failed(self, error: Exception) -> RunResult:
        logger.error("The run in %s failed.", self.folder.path, exc_info=not remedy_for(error))
        with contextlib.suppress(Exception):
            self.checkpoints.wait()
        return failure(error, self.folder)

    def end(self, result: RunResult) -> RunResult:
        """Writes the result, and returns it as a later command will read it."""
        return RunResult.from_json(hosts.run_on_main(self._write_result, result))

    def _write_result(self, result: RunResult) -> dict[str, Any]:
        tolerated = (OSError,) if result.status == "failed" else ()  # The cause may be a full disk.
        with contextlib.suppress(*tolerated):
            self.folder.write_result(result)
            result = self.folder.result() or result
        return result.to_json()

    def _read_result(self) -> dict[str, Any]:
        result, path, stale = self.folder.result(), self.folder.path, self.decision.stale
        assert result
        made_by = self.folder.required_manifest().code
        if stale:
            logger.warning("The result in %s predates a change of %s.", path, ", ".join(stale))
        elif made_by["sha256"] != self.manifest.code["sha256"]:
            logger.warning("The result in %s is from another build of jaxformer (%s).", path, made_by["version"])
        return dataclasses.replace(result, stale=stale or None).to_json()

    def _saved_steps(self) -> list[int]:
        return hosts.run_on_main(saved_steps, self.folder.checkpoints)

    def _history(self, stored: Manifest, step: int) -> list[dict[str, Any]]:
        environment = environment_changes(stored, self.manifest)
        if step and stored.stack != self.manifest.stack:
            environment["devices.stack"] = stored.stack, self.manifest.stack
        if environment:
            logger.warning(
                "This run's last bits may differ from an unbroken one's:%s", record.describe_changes(environment)
            )
        changes = record.changes(self.folder.config() or {}, self.config) | environment
        if not (changes or self.decision.stale):
            return stored.history
        return [*stored.history, {"step": step, "changes": changes, "kept_despite": self.decision.stale}]


def set_aside(folder: RunFolder, decision: Decision) -> None:
    with sharing.owning(folder.path):
        kept = hosts.run_on_main(lambda: str(folder.set_aside()))
        logger.warning("Changed: %s. The old run is now in %s.", ", ".join(decision.stale), kept)


def failure(error: Exception, folder: RunFolder) -> RunResult:
    step = max(hosts.run_on_main(saved_steps, folder.checkpoints), default=0)
    return RunResult("failed", step, reason=reason_of(error), metrics={"eval/loss": None})


def reason_of(error: Exception) -> str:
    remedy = remedy_for(error)
    return f"{in_brief(error)}. {remedy}" if remedy else f"{type(error).__name__}: {error}"
