"""The held-out data during training: the objective's loss on it, and the metrics and predictions of eval.task."""

import dataclasses
import logging
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxformer.checkpoints.manifest import Manifest
from jaxformer.core.errors import UserError, warn_once
from jaxformer.core.record import digest
from jaxformer.core.used_code import choices_of, used_code
from jaxformer.core.user_inputs import cleared_on_edit
from jaxformer.data.batches import evaluation_batch
from jaxformer.data.folders import for_use
from jaxformer.evaluation.folder import EvalFolder, identity
from jaxformer.evaluation.loss import derived_names, held_out_metrics
from jaxformer.evaluation.records import Item, Records
from jaxformer.evaluation.scoring import Evaluation, check_fields
from jaxformer.evaluation.sets import SETS, predictions_of, set_of
from jaxformer.inference.model import LoadedModel
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features
from jaxformer.objectives.online import is_online
from jaxformer.parallel import hosts, spanning
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.compiled import CompiledSteps
from jaxformer.training.config import Config
from jaxformer.training.corpus import Corpus, count_trained, doubts_of
from jaxformer.training.describe import describe_objective
from jaxformer.training.held_out_sets import batch_size_of_set, corpora_of_sets
from jaxformer.training.mesh import check_fits_mesh
from jaxformer.training.resolve import scored_as_trained
from jaxformer.training.set_configs import blaming_set
from jaxformer.training.static_config import Hyperparams

logger = logging.getLogger(__name__)

REHEARSED = 4  # Records.
KEPT_TOKENS = 2**18  # Held-out data up to this size is made into batches once for a run.


@cleared_on_edit
@lru_cache(4)
def _compile_cache(*_: Any) -> dict[Any, Any]:
    return {}


def sharing_compiled(model: LoadedModel, config: Config) -> LoadedModel:
    """Shares the model's executables, so that a sweep's trials compile each shape of a task once."""
    return dataclasses.replace(model, compiled=_compile_cache(model.config, model.mesh, config.user_source))


class Validation:
    """`parts` are what eval.task scores: "eval" and perhaps "test", or nothing if there is no task.

    Each of its named `sets` is the Validation of a run that has only that set. They are scored with the part "eval".
    """

    def __init__(
        self, config: Config, opened: OpenedModels, corpus: Corpus, mesh: Mesh, name: str = "", rows: int | None = None
    ) -> None:
        """A set has a `name`, and its own number of `rows` in a batch."""
        check_fields(config)
        self._name, self._rows = name, rows or config.train.batch_size // config.train.microbatches
        self.config, self.task, self._corpus, self._mesh = config, config.eval.task, corpus, mesh
        self._usage = opened.usage(corpus.task, config.train.steps)
        self._batches: dict[str, list[Features]] = {}
        self.parts: dict[str, Evaluation] = {}
        if self.task.metrics:
            self.task.check_model(self._unloaded, config)
            data = corpus.task.config.data  # It names the splits that a training folder brings.
            sources = [for_use(source, "eval", config) for source in config.eval.data] or data.eval
            self.parts["eval"] = Evaluation.of(config, sources or data.train, None if sources else self._split())
            tests = [for_use(source, "test", config) for source in config.eval.test_data]
            if tests := tests or ([] if config.eval.data else list(data.test)):
                self.parts["test"] = Evaluation.of(config, tests).limited(None)
        self.sets: dict[str, Validation] = {}
        for name, its_corpus in corpora_of_sets(corpus).items():
            with blaming_set(name):
                fields, of_set = config.eval.named_sets[name], scored_as_trained(its_corpus.task.config, opened)
                if its_corpus.held_out:
                    check_fits_mesh(of_set, dict(mesh.shape))
                rows = batch_size_of_set(config, of_set, fields.get("batch_size"), mesh)
                self.sets[name] = Validation(of_set, opened, its_corpus, mesh, name, rows)

    def _label(self, part: str) -> str:
        """What the names of the part's metrics start with."""
        return f"eval/{self._name}" if self._name else part

    def _of_sets(self, part: str, score: Callable[["Validation"], dict[str, float]]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, each in self.sets.items() if part == "eval" else ():
            with blaming_set(name):
                metrics |= score(each)
        return metrics

    @cached_property
    def _unloaded(self) -> LoadedModel:
        corpus = self._corpus
        model = LoadedModel(corpus.task.model, None, corpus.tokenizer, self._usage, "this model", self._mesh)
        return sharing_compiled(model, self.config)

    def model(self, params: Tree = None) -> LoadedModel:
        return dataclasses.replace(self._unloaded, params=params, _derived={})

    def _split(self) -> Records:
        documents = enumerate(self._corpus.held_out_documents(), 1)
        items = [Item(f"Held-out record {number}", fields) for number, fields in documents]
        for role in self.task.all_roles(self.config):
            if role.required and role.name not in items[0].fields:
                raise UserError(
                    f"eval.task={self.task.option_name} reads the field {role.name}, which the objective does not keep"
                    " of what it holds out. Give the task its own file, with eval.data."
                )
        by_line = self.task.plain_text == "line" and self.config.data.text_unit == "file"
        if by_line and any("\n" in item.fields.get("text", "").strip() for item in items):
            raise UserError(
                f"eval.task={self.task.option_name} scores lines, but what is held out is not cut into lines. Set"
                " data.text_unit=line, or give the task a file that is not trained on, with eval.data."
            )
        return Records(items, self._corpus.hashes["eval_data"])

    def loss(self, compiled: CompiledSteps, hyperparams: Hyperparams, params: Tree, part: str) -> dict[str, float]:
        """The objective's metrics of "eval" or "test"."""
        # A set may have only a task. And an online objective's loss takes samples, so `metrics` gives it.
        if not (data := self._corpus.held_out.get(part)) or is_online(self.config):
            return {}
        config, objective, size = self.config, self.config.objective.name, self._rows
        is_small = data.count * objective.lengths(config).tokens <= KEPT_TOKENS
        metrics = held_out_metrics(
            lambda features: compiled.evaluate(params, hyperparams, features, self._corpus.task.model.max_positions),
            lambda rows: self._features(compiled, rows),
            objective,
            data,
            size,
            spanning.own_rows(compiled.by_rows, size),
            self._batches.setdefault(part, []) if is_small else None,
        )
        metrics = {f"{self._label(part)}/{name}": value for name, value in metrics.items()}
        return metrics | self._of_sets(part, lambda each: each.loss(compiled, hyperparams, params, part))

    def _features(self, compiled: CompiledSteps, rows: Any) -> Features:
        features = self.config.objective.name.features(rows, self._corpus.task)
        return spanning.from_own_rows(features, compiled.by_rows, self._rows)

    def loss_names(self, compiled: CompiledSteps) -> list[str]:
        return (
            []
            if is_online(self.config)
            else [
                f"{self._label(part)}/{name}"
                for part, data in self._corpus.held_out.items()
                for name in (*compiled.scored_names, *derived_names(self.config.objective.name, data))
            ]
            + [name for each in self.sets.values() for name in each.loss_names(compiled)]
        )

    def check_set_names(self, compiled: CompiledSteps) -> None:
        """A set's figures are known by their prefix, so no other metric may have it."""
        others = [*self._task_names(), *(name for each in self.config.callbacks for name in each.metrics)]
        others += [f"eval/{name}" for name in compiled.scored_names]
        if clashing := [name for name in others if set_of(name) in self.sets]:
            raise UserError(f"The run has a metric {clashing[0]}, so give {SETS}{set_of(clashing[0])} another name.")

    def metric_names(self) -> list[str]:
        return self._task_names() + [name for each in self.sets.values() for name in each.metric_names()]

    def _task_names(self) -> list[str]:
        names = self.task.metrics_under(self._unloaded, self.config) if self.parts else []
        names += ["loss"] if is_online(self.config) and "reward" in names else []
        return [f"{self._label(part)}/{name}" for part in self.parts for name in names]

    def described(self, manifest: Manifest) -> Manifest:
        """The manifest, with what tells whether two runs' task metrics are on one scale."""
        if self.sets:
            sets = {name: each._as_set(self.config.eval.named_sets[name]) for name, each in self.sets.items()}
            ranking = {"ranking_set": sets[name]["key"]} if (name := set_of(self.config.eval.metric)) in sets else {}
            doubts = [*manifest.warnings, *(warning for facts in sets.values() for warning in facts["warnings"])]
            manifest = dataclasses.replace(manifest, sets=sets, hashes=manifest.hashes | ranking, warnings=doubts)
        if not self.parts:
            return manifest
        inputs, facts = [evaluation.hashes() for evaluation in self.parts.values()], self._task_facts()
        read = digest([{key: value for key, value in each.items() if key != "source"} for each in inputs])
        hashes, warnings, data = manifest.hashes | {"evaluation": read}, list(manifest.warnings), dict(manifest.data)
        for name, (count, total) in self._trained_records.items():
            warnings.append(f"{count:,} of the {total:,} records of {name} are in data.train too.")
            warn_once(logger, warnings[-1])
            data["tasks_in_train"] = data.get("tasks_in_train", {}) | {name: count}
        return dataclasses.replace(manifest, evaluation=facts, hashes=hashes, warnings=warnings, data=data)

    def _task_facts(self) -> dict[str, Any]:
        scales = {self._label(part): each.scale(self._corpus.tokenizer) for part, each in self.parts.items()}
        return {"metrics": self._task_names(), "scales": scales}

    def _as_set(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A set's entry in the manifest. Its figures hold as long as its "key" stays, and the run is not stale."""
        corpus, field = self._corpus, SETS + self._name
        counts, (leaked, total) = corpus.counts.get("eval", {}), self._trained_records.get("eval.data", (0, 0))
        warnings = list(doubts_of(self.config, counts, f"of {field}")) if counts else []
        if leaked:
            warnings.append(f"{leaked:,} of the {total:,} records of {field} are in data.train too.")
        for warning in warnings:
            warn_once(logger, warning)
        settings = {name: value for name, value in fields.items() if name not in ("data", "batch_size")}
        # A change of the run's own held-out text makes the whole run stale, so it is left out here.
        rows = corpus.hashes["eval_data"] if counts and (fields.get("data") or self.config.data.is_generated) else None
        choices = choices_of(self.config.eval, self.config.data, self.config.decode)
        inputs = self.parts["eval"].hashes() if self.parts else {}
        content = [rows, {key: x for key, x in inputs.items() if key != "source" and x != corpus.hashes["eval_data"]}]
        return {
            "key": digest([settings, content, used_code(self.config.user_source, choices)]),
            "data": corpus.hashes["eval_data"],
            "counts": counts,
            "task": describe_objective(self.config),
            "evaluation": self._task_facts(),
            "also_in_train": counts.get("also_in_train") or leaked,
            "warnings": warnings,
        }

    @cached_property
    def _trained_records(self) -> dict[str, tuple[int, int]]:
        """By the field of the task's own files, how many leak, and of how many. The corpus checks the objective's."""
        found = {}
        for part, name in (("eval", "data"), ("test", "test_data")):
            if self.config.train.steps and getattr(self.config.eval, name):
                corpus, evaluation = self._corpus, self.parts[part]
                records, roles = [item.fields for item in evaluation.records.items], self.task.roles(self.config)
                found[f"eval.{name}"] = count_trained(
                    corpus.task.config, corpus.training_side, records, roles, evaluation.sources
                )
        return {name: counts for name, counts in found.items() if counts[0]}

    def sanity_check(self, params: Tree) -> None:
        """On a few records, so that a mistake in a template or a setting shows before the first step."""
        for evaluation in self.parts.values():
            evaluation.limited(REHEARSED).score(self.model(params), intervals=False)

    def try_sets(self, compiled: CompiledSteps, hyperparams: Hyperparams, params: Tree, variables: Tree) -> None:
        """One batch of each, so that rows too long for the memory or for a teacher show before the next step."""

        def first_batch(each: Validation) -> dict[str, float]:
            if (data := each._corpus.held_out.get("eval")) and not is_online(self.config):
                rows = evaluation_batch(data, spanning.own_rows(compiled.by_rows, each._rows) or range(each._rows), 0)
                positions = each._corpus.task.model.max_positions
                jax.block_until_ready(compiled.evaluate(params, hyperparams, each._features(compiled, rows), positions))
            each.sanity_check(variables)
            return {}

        self._of_sets("eval", first_batch)

    def metrics(self, params: Tree, part: str, keep_in: Path | None = None, step: int = 0) -> dict[str, float]:
        """Given a run's folder, it saves the predictions and the intervals there too."""
        of_sets = self._of_sets(part, lambda each: each.metrics(params, part, keep_in, step))
        if part not in self.parts:
            return of_sets
        evaluation = self.parts[part]
        scored = evaluation.score(self.model(params), intervals=keep_in is not None)
        if keep_in is not None:
            scored.result["model"] = f"{keep_in}@{step}"
            folder = EvalFolder(keep_in / predictions_of(self._label(part)))
            hosts.run_on_main(folder.write, evaluation, scored, identity(evaluation, {"step": str(step)}))
        values = scored.result["metrics"] | {"examples": scored.result["count"]}
        if is_online(self.config) and "reward" in values:
            values["loss"] = -values["reward"]
        if truncated := scored.result["truncated"]:
            values["examples_truncated"] = truncated
        return {f"{self._label(part)}/{name}": value for name, value in values.items()} | of_sets
