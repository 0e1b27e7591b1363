"""`eval`: one task on one model, into a folder."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints import trust
from jaxformer.checkpoints.migration import as_hashed
from jaxformer.core import registry
from jaxformer.core.common import run_imports_in
from jaxformer.core.errors import UserError
from jaxformer.core.settings import fields_of
from jaxformer.core.used_code import Choices
from jaxformer.core.validate import flatten
from jaxformer.evaluation import generated_rows
from jaxformer.evaluation.columns import with_trained_columns
from jaxformer.evaluation.folder import EvalFolder, fresh_name, identity, name_for
from jaxformer.evaluation.former_results import chats_otherwise, has_same_ids
from jaxformer.evaluation.scoring import OF_TRAINING, READING, SECTIONS, Evaluation, Scored
from jaxformer.evaluation.settings import EvalSettings
from jaxformer.evaluation.stored_intervals import with_current_intervals
from jaxformer.evaluation.tasks.classification import ClassifyTask
from jaxformer.evaluation.tasks.rewards import RewardTask
from jaxformer.evaluation.trained_rewards import with_trained_rewards, without_repeats
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.request import Request
from jaxformer.inference.samplers import AutoSampler
from jaxformer.models.config import ModelConfig
from jaxformer.parallel import hosts
from jaxformer.parallel.precision import precision_on
from jaxformer.parallel.target import target

FIELDS = (
    "seed",
    *SECTIONS,
    *READING,
    "data.layout",
    "data.unlabelled",
    "data.label_names",
    "data.label_separators",
    "data.dir",
    "data.tfds_dir",
)


def prepare(
    model: PathLike | LoadedModel,
    task: str,
    data: PathLike | Sequence[PathLike],
    overrides: Mapping[str, Any],
    architecture: ModelConfig | None = None,
) -> tuple[Request[EvalSettings], Evaluation]:
    """Checks the settings, and reads the data. The `architecture` decides what a record is, such as an image."""
    fields = given = flatten(overrides)
    if unused := [path for path in fields if path in (*OF_TRAINING, "eval.task") or path.startswith("eval.sets")]:
        raise UserError(f"{unused[0]} is for evaluating during training, and has no effect here.")
    fields = with_trained_rewards(model, fields) if task == "reward" else fields
    run_imports_in(fields)
    if task == "generated":
        if data:
            raise UserError("The task generated makes its rows, and takes no data. Set fields such as data.seq_len.")
        return generated_rows.prepare(model, fields | {"eval.task": task})
    settings_class = registry.lookup("task", task, "eval.task").settings_class
    sections = {field.name for field in fields_of(settings_class)}
    usable = tuple(path for path in FIELDS if path.partition(".")[0] in sections)
    request = Request.of(model, settings_class, fields | {"eval.task": task}, usable)
    if task == "loss":
        tasks = ", ".join(name for name in registry.options("task") if name != "loss")
        raise UserError(f"An objective's loss is scored by `train`. Choose a task from {tasks}.")
    sources: Any = data if isinstance(data, list | tuple) else [data]
    if not sources or data is None:
        raise UserError(f"The task {task} needs data to score. Name it with --data.")
    if not all(isinstance(each, str | os.PathLike) for each in sources):
        raise UserError("An evaluation's data is named by paths, with --data. Save records as JSON lines.")
    config = request.config
    if not config.eval.generates and "decode.sampler" not in fields:  # The model's own sampler has no bearing on it.
        config = dataclasses.replace(config, decode=dataclasses.replace(config.decode, sampler=AutoSampler()))
    if model and config.eval.generates:
        config = dataclasses.replace(config, decode=config.decode.filled_from(dict(request.usage().decoding), fields))
    if model and isinstance(config.eval.task, RewardTask):
        config = without_repeats(config, given, request.usage().sampler)
    if model and config.eval.task.modality == ("audio",) and "decode.translate" not in fields:
        decode = dataclasses.replace(config.decode, translate=request.usage().translates)
        config = dataclasses.replace(config, decode=decode)
    if len(config.eval.task.modality) > 1 or isinstance(config.eval.task, ClassifyTask):
        scored = architecture or request.architecture()
        of_records = dataclasses.replace(config.model, family=scored.family, multi_label=scored.multi_label)
        config = dataclasses.replace(config, model=of_records)
    if trained := request.usage().trained_columns() if model and request.is_local else {}:
        config = with_trained_columns(config, os.fspath(sources[0]), trained)
    return request, Evaluation.of(config, list(map(os.fspath, sources)))


def run(
    request: Request[EvalSettings],
    evaluation: Evaluation,
    workdir: PathLike | None,
    checked: Callable[[dict[str, Any]], dict[str, Any]],
) -> dict[str, Any]:
    """`checked` adds to a result what is known of the model's training data. A stored result's file stays as it is."""
    trust.remember_own(request.config)
    facts = identity(evaluation, request.identity())
    facts |= {"chat_rules": "transformers"} if chats_otherwise(request, evaluation) else {}
    of_model, inputs = request.choices(), evaluation.config.user_inputs

    def folder_for(facts: dict[str, Any]) -> EvalFolder:
        place = _default_folder(request, evaluation, facts, of_model) if workdir is None else storage.path(workdir)
        return EvalFolder(place)

    # A result from before tokenizers were rebuilt stands, if its texts get the ids that they got then.
    former = facts | {"model": request.identity(rebuilt=False), "models": evaluation.hashes(rebuilt=False)["models"]}
    if former != facts and (older := hosts.run_on_main(folder_for(former).result)):
        is_former = all(older["identity"].get(key) == former[key] for key in ("model", "models"))
        if is_former and has_same_ids(request, evaluation, older):
            facts = former
    folder = folder_for(facts)
    if stored := hosts.run_on_main(lambda: folder.answer(folder.as_stored(facts, evaluation, of_model), inputs)):
        return hosts.run_on_main(lambda: checked(with_current_intervals(stored)))
    hosts.run_on_main(folder.check_files, evaluation)
    hosts.run_on_main(storage.make_folder, folder.path, "Choose another --workdir.")
    result, rows = evaluation.score(request.load())
    return hosts.run_on_main(lambda: folder.write(evaluation, Scored(checked(result), rows), facts))


def _default_folder(
    request: Request[EvalSettings], evaluation: Evaluation, facts: dict[str, Any], of_model: Choices
) -> Path:
    """It is also named by how the task is executed, which changes its cost, and by a dtype that the device chose."""
    execution = [request.config.eval.batch_size, repr(as_hashed(request.changes))]
    if request.dtype_as_asked() == "auto" and (dtype := precision_on(target()).dtype) != "float32":
        execution.append(dtype)

    def named(facts: dict[str, Any]) -> Path:
        return Path("runs", f"eval-{name_for(evaluation.task.option_name, facts, *execution)}")

    return Path("runs", hosts.run_on_main(fresh_name, named, facts, evaluation, of_model))
