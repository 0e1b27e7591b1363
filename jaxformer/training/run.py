"""A run's folder while it trains: claiming it, recording the run in it, and ending with a result."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints import bases, sharing
from jaxformer.checkpoints.checkpoints import Checkpoints, saved_steps
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.manifest import Manifest, environment_changes
from jaxformer.checkpoints.metrics import seconds_of_steps
from jaxformer.checkpoints.result import RunResult
from jaxformer.core import record
from jaxformer.core.errors import InUse, UserError, from_extra, in_brief, remedy_for
from jaxformer.parallel import hosts, threads
from jaxformer.training import resume, set_scores, trunk
from jaxformer.training.attention import keeping_choices
from jaxformer.training.config import Config
from jaxformer.training.resume import Decision, OnChange
from jaxformer.training.signals import catching_signals
from jaxformer.training.step import TrainState
from jaxformer.training.stepper import Stepper

logger = logging.getLogger(__name__)

UNCHECKED_PARENT = "The run that --from names trained on other data, which was not checked for this held-out text."


class Run:
    """Creating this decides whether to start, resume or answer, and changes nothing.

    Of several hosts, only the first reads and writes the folder's own files. The others touch only checkpoints.
    """

    def __init__(
        self, folder: RunFolder, config: Config, manifest: Manifest, on_change: OnChange, stepper: Stepper
    ) -> None:
        if config.log.wandb:
            from_extra("wandb", "wandb")
        self.folder, self.config, self._on_change, self.stepper = folder, config, on_change, stepper
        self._asked = manifest
        self.decision = resume.decide(folder, config, manifest, on_change)
        self._stored = stored = folder.shared_manifest() if self.decision.action == "resume" else None
        # A milestone stays one even if a later command no longer lists it.
        milestones = sorted({*config.checkpoint.milestones, *(stored.milestones if stored else ())})
        if stored and stored.code != manifest.code:  # Runs that an earlier version made from this one have no copy.
            milestones = sorted({*milestones, *hosts.run_on_main(bases.steps_in_use, folder)})
        partings = sorted({*(manifest.partings or ()), *((stored and stored.partings) or ())})
        self.checkpoints = Checkpoints(folder.checkpoints, config.checkpoint.keep, [*milestones, *partings])
        self.manifest = dataclasses.replace(manifest, milestones=milestones, partings=partings or None)
        if stored:
            self.manifest = dataclasses.replace(
                self.manifest,
                started_from=stored.started_from,
                first_source=stored.first_source,
                kept_defaults=stored.kept_defaults,
                precision=stored.actual_precision,
                sets=(stored.sets or {}) | (manifest.sets or {}) or None,
            )

    @property
    def starts_from_parent(self) -> bool:
        """Whether it is a branch that has no checkpoint of its own yet."""
        if not (origin := self.manifest.started_from):
            return False
        return not (self._stored and any(step >= origin.step for step in self._saved_steps()))

    def answer_or(self, train: Callable[[], RunResult]) -> RunResult:
        """The folder's result if that answers the question, and else what `train` returns."""
        if self.decision.action == "answer":
            return RunResult.from_json(hosts.run_on_main(self._read_result))
        try:
            with hosts.together("a run"):
                return train()
        except Exception as error:
            if isinstance(error, UserError) or not remedy_for(error):
                raise
            # Memory ran out before the first step. The folder may hold a good result, so this one is not recorded.
            return self._failure(error)

    def attention_choices(self) -> Mapping[str, Any] | None:
        """The attention backends of the steps so far, as long as the kind of device and the setting are the same."""
        if self._stored and self._stored.devices["kind"] == self.manifest.devices["kind"]:
            setting = (hosts.run_on_main(self.folder.config) or {})["model.attention_backend"]
            if setting == self.config.model.attention_backend:
                return self._stored.attention_choices
        return self.stepper.choices

    @contextlib.contextmanager
    def claimed(self, manifest: Manifest) -> Iterator[None]:
        """Owns the folder, for a run whose complete manifest this is. A stale run is set aside, if that was asked."""
        self.manifest = dataclasses.replace(manifest, stack=self.stepper.place)
        if self.decision.action == "rerun":
            set_aside(self.folder, self.decision)
            self.decision = Decision("start")
        with sharing.owning(self.folder.path), catching_signals(self.stepper.stop):
            if resume.decide(self.folder, self.config, manifest, self._on_change).action != self.decision.action:
                raise InUse(
                    f"Another run wrote to {self.folder.path} while this one was starting. Run the command again."
                )
            with keeping_choices(manifest.devices["kind"], manifest.attention_choices):
                yield

    def adopt_sets(self) -> RunResult:
        """Drops the figures that the config's held-out sets would not give, and returns what is left of the result."""

        def adopt() -> dict[str, Any]:
            set_scores.adopt_sets(self.folder, self.config, self._asked)
            return (self.folder.result() or RunResult("stopped")).to_json()

        return RunResult.from_json(hosts.run_on_main(adopt))

    def begin(self, like: TrainState, inherited: TrainState | None, tokenizer_model: bytes) -> TrainState | None:
        """Writes the run's record, and returns the state that it goes on from: its newest, or else its parent's."""
        latest = self.checkpoints.restore_latest(like)
        state = inherited or latest
        if state and int(state.step) < self.manifest.first_step:  # Its trunk's best, which is kept only to be chosen.
            raise UserError(f"{self.folder.path} has lost its own checkpoints. Delete it, and run the sweep again.")
        if self.decision.new_sets:
            self.adopt_sets()
        config, manifest, step, self._inherited = self.config, self.manifest, int(state.step) if state else 0, inherited
        if manifest.started_from and manifest.started_from.may_have_seen_held_out:
            manifest = dataclasses.replace(manifest, warnings=[*manifest.warnings, UNCHECKED_PARENT])
            logger.warning(UNCHECKED_PARENT)
        if config.optim.warmup_steps >= max(config.train.steps, 2) and config.train.steps:
            logger.warning(
                "The whole run is warm-up: optim.warmup_steps is %d, and train.steps is %d. Set a shorter warm-up.",
                config.optim.warmup_steps,
                config.train.steps,
            )
        if self._stored:
            manifest = dataclasses.replace(manifest, history=hosts.run_on_main(self._history, self._stored, step))
        self.manifest = manifest = dataclasses.replace(manifest, user_inputs=config.user_inputs.record())
        hosts.run_on_main(self.folder.write, record.to_flat(config), manifest, config.user_source, tokenizer_model)
        trained = manifest.trainable_parameters or 0
        logger.info(
            "%s %s: %s parameters%s, %s tokens of data, %s on %d x %s%s.",
            f"Going on from step {step} in" if step else "Training in",
            self.folder.path,
            f"{manifest.parameters:,}",
            f" ({trained:,} trained)" if trained < manifest.parameters else "",
            "endless" if manifest.data["train"].get("endless") else f"{manifest.data['train']['tokens']:,}",
            config.model.dtype,
            math.prod(manifest.devices["mesh"].values()),
            manifest.devices["kind"],
            "" if threads.count() == threads.default() else f", with {threads.in_words(threads.count())}",
        )
        return state

    def record(self, take_steps: Callable[[], RunResult]) -> RunResult:
        """Writes how the steps ended, even if they failed, and returns that as a later command will read it."""
        try:
            with hosts.together("training"), self.stepper.running():
                if self._inherited:
                    self._take_over(self._inherited)
                ended = self.manifest.trunk and self.manifest.trunk.result  # Before it came to part.
                result = RunResult.from_json(ended) if ended else take_steps()
                result = dataclasses.replace(result, also_in_train=self._also_in_train())
                self.checkpoints.wait()
                has_stepped = self.config.train.steps and not ended
                hosts.run_on_main(self._write_cost, self.stepper.memory() if has_stepped else None)
        except UserError:
            raise
        except Exception as error:
            logger.error("The run in %s failed.", self.folder.path, exc_info=not remedy_for(error))
            with contextlib.suppress(Exception):
                self.checkpoints.wait()
            result = self._failure(error)
        return RunResult.from_json(hosts.run_on_main(self._write_result, result))

    def _take_over(self, state: TrainState) -> None:
        """Once the last of these saves is complete, the run needs nothing from its parent's folder."""
        origin, best = self.manifest.started_from, None
        if origin and origin.trunk:
            hosts.run_on_main(trunk.copy_history, self.manifest, self.folder)
            if (best := origin.trunk.best_step) and best != origin.step:
                self.checkpoints.save(best, trunk.earlier_state(origin, best, state).durable())
        self.checkpoints.save(int(state.step), state.durable(), best)

    def record_inputs(self) -> None:
        """The user's code may open a file at any step. This comes before each checkpoint, and before the result."""
        if hosts.is_first() and (inputs := self.config.user_inputs.record()) != self.manifest.user_inputs:
            self.manifest = dataclasses.replace(self.manifest, user_inputs=inputs)
            self.folder.write_manifest(self.manifest)

    def _also_in_train(self) -> dict[str, int] | None:
        data, held_out = self.manifest.data, "data.eval" if self.config.data.eval else "data.holdout"
        counts = {
            name: data.get(part, {}).get("also_in_train") for part, name in (("eval", held_out), ("test", "data.test"))
        }
        found = {name: count for name, count in (counts | data.get("tasks_in_train", {})).items() if count}
        found |= set_scores.also_in_train(self.config, self.manifest)
        return found if found and self.config.train.steps else None

    def _failure(self, error: Exception) -> RunResult:
        step = max(self._saved_steps(), default=0)
        return RunResult("failed", step, reason=reason_of(error), metrics={"eval/loss": None})

    def _write_cost(self, memory: int | None) -> None:
        """The cost is kept apart from the result, which is the same however a run was executed."""
        seconds = seconds_of_steps(self.folder.metrics, self.manifest)
        cost = {"seconds": seconds, "memory_bytes": memory, "shared": self.stepper.shares_device()}
        storage.write_json(self.folder.path / "cost.json", cost)

    def _write_result(self, result: RunResult) -> dict[str, Any]:
        tolerated = (OSError,) if result.status == "failed" else ()  # The cause may be a full disk.
        with contextlib.suppress(*tolerated):
            self.record_inputs()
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
        if not step:
            environment.pop("devices.threads", None)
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


def move_aside(folder: RunFolder) -> str:
    with sharing.owning(folder.path):
        return hosts.run_on_main(lambda: str(folder.set_aside(whole=resume.holds_work(folder))))


def set_aside(folder: RunFolder, decision: Decision) -> None:
    logger.warning("Changed: %s. The old run is now in %s.", ", ".join(decision.stale), move_aside(folder))


def reason_of(error: Exception) -> str:
    remedy = remedy_for(error)
    return f"{in_brief(error)}. {remedy}" if remedy else f"{type(error).__name__}: {error}"
