"""An experiment's benchmarks, scored on each finished trial and on the weights that trials start from."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jaxformer.adaptation.layout import freezes
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.result import RunResult
from jaxformer.core import record, registry, user_code
from jaxformer.core.errors import UserError
from jaxformer.core.validate import flatten
from jaxformer.evaluation.command import prepare
from jaxformer.evaluation.folder import EvalFolder, fresh_name, identity, name_for
from jaxformer.evaluation.scoring import Evaluation, Scored
from jaxformer.inference.loading import base_model, load
from jaxformer.inference.model import LoadedModel
from jaxformer.parallel import hosts
from jaxformer.sweeps.plan import Plan
from jaxformer.sweeps.stages import within
from jaxformer.sweeps.trials import Trial
from jaxformer.training.contamination import with_trained_count
from jaxformer.training.trainer import Trainer

logger = logging.getLogger(__name__)

Benchmarks = dict[str, Evaluation]


def read_benchmarks(plan: Plan) -> Benchmarks:
    base, benchmarks = plan.base, {}
    shared: dict[str, object] = {"imports": base.imports, "cache_dir": base.cache_dir, "data.dir": base.data.dir}
    shared |= {"data.layout": base.data.layout, "data.label_names": base.data.label_names}
    model = plan.trials[-1].config.model
    shared |= {"data.label_separators": base.data.label_separators} if model.multi_label else {}
    for name, given in plan.experiment.benchmarks.items():
        fields = dict(given)
        try:
            if registry.lookup("task", fields["task"], "task").modality == (
                "audio",
            ) and "decode.translate" not in flatten(fields):
                fields["decode.translate"] = _translates(plan)
            request, benchmarks[name] = prepare("", fields.pop("task"), fields.pop("data"), shared | fields, model)
            if request.changes:
                raise UserError(f"{min(request.changes)} belongs to the arms, so a benchmark cannot set it.")
        except UserError as error:
            raise UserError(f"Benchmark {name}: {error}") from None
    return benchmarks


def _translates(plan: Plan) -> bool:
    """Whether the arms learn to translate speech. One benchmark asks the same of all."""
    trials = [trial for trial in plan.kinds.values() if not trial.stage]
    answers = {trial.opened.translates(trial.config.objective.name, trial.config.train.steps) for trial in trials}
    if len(answers) > 1:
        raise UserError("Only some arms learn to translate. Say which to score, with decode.translate=True or False.")
    return answers.pop()


class ModelToScore(NamedTuple):
    """Weights to score."""

    model: Callable[[], LoadedModel]
    weights: str  # A digest that changes whenever the weights do.
    under: str  # Where in the sweep's folder their evaluations go.

    def folders(self, benchmarks: Benchmarks, workdir: Path) -> dict[str, str]:
        """Each benchmark's folder, named by all that decides its result, so only what is new or changed is scored."""

        def folder_of(name: str, evaluation: Evaluation) -> str:
            facts = identity(evaluation, self.weights)  # An edit of the model's own code runs its trial again.
            return fresh_name(lambda each: workdir / self.under / name_for(name, each), facts, evaluation, frozenset())

        return {name: f"{self.under}/{folder_of(name, each)}" for name, each in benchmarks.items()}

    def score(self, benchmarks: Benchmarks, workdir: Path) -> dict[str, str]:
        model, folders = cache(self.model), hosts.run_on_main(self.folders, benchmarks, workdir)
        for name, evaluation in benchmarks.items():
            folder = EvalFolder(workdir / folders[name])
            if not hosts.run_on_main(folder.result):
                logger.info("Scoring %s.", folders[name])
                hosts.run_on_main(self._write, folder, evaluation, evaluation.score(model()), model().run_folder)
        return folders

    def _write(self, folder: EvalFolder, evaluation: Evaluation, scored: Scored, run: Path | None) -> None:
        # With one name for all trials, the report gives a warning once.
        name = "the base" if self.under == "untrained" else "a trial"
        result = with_trained_count(run, name, evaluation, scored.result)
        folder.write(evaluation, scored._replace(result=result), identity(evaluation, self.weights))


def trained(trial: Trial, workdir: Path, result: RunResult) -> ModelToScore:
    mesh = {f"mesh.{name}": size for name, size in vars(trial.config.mesh).items()}
    folder = RunFolder(workdir / trial.name)

    def as_trained() -> LoadedModel:
        # Loading runs the trial's copy of the user's files, which may have older versions of other arms' options.
        is_older = folder.required_manifest().hashes["source"] != record.digest(trial.config.user_source)
        with user_code.restoring() if is_older else contextlib.nullcontext():
            return load(folder.path, mesh | {"model.dtype": (folder.config() or {})["model.dtype"]})

    return ModelToScore(as_trained, result.params_sha256 or "", f"{trial.name}/evaluations")


def untrained(trial: Trial, workdir: Path, data: str) -> ModelToScore:
    """`data` is a digest of the trial's data and source."""
    opened = within(trial.opened, workdir)
    weights = record.digest([trial.name, data, opened.identities(trial.config.cache)])
    return ModelToScore(lambda: _as_it_starts(Trainer(trial.config, opened=opened)), weights, "untrained")


def first_of_each_base(plan: Plan) -> list[Trial]:
    """For each model that arms start from, a trial that does. From scratch, its random weights are the base."""
    firsts: dict[str | None, Trial] = {}
    scored = [trial for trial in plan.trials if not trial.tunes] if plan.experiment.benchmarks else []
    for trial in (trial for trial in scored if trial.config.seed == scored[0].config.seed):
        firsts.setdefault(trial.config.model.pretrained, trial)
    return list(firsts.values())


def _as_it_starts(trainer: Trainer) -> LoadedModel:
    """The model before training. A pretrained one keeps its original input format, and not its trials'."""
    config, base = trainer.config, trainer.opened.base
    as_it_was = base and base.weights and not base.lacks and base.head == config.model.head
    if base and as_it_was and freezes(config.adapt):  # A prompt, a prefix or quantising would change it already.
        return base_model(base, config.model, trainer.mesh, config.cache)
    model = trainer.validation.model(trainer.variables(trainer.init().params))
    return dataclasses.replace(model, usage=base.usage) if base and as_it_was else model
