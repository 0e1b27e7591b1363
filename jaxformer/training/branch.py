"""--from=RUN@STEP: starting a run at another run's checkpoint."""

import dataclasses
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxformer import storage
from jaxformer.checkpoints import checkpoints
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.manifest import Manifest, Origin
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.data.generated import SEEN_ROWS, may_have_seen
from jaxformer.models.weights import by_path, map_by_path, nested
from jaxformer.parallel import hosts
from jaxformer.pretrained.adapted import base_of
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.config import Config
from jaxformer.training.edits import inputs_of
from jaxformer.training.guards import shapes_of_extra
from jaxformer.training.step import TrainState
from jaxformer.training.update import Averaging


def origin_of(
    folder: RunFolder | None, spec: str | None, config: Config, opened: OpenedModels, hashes: dict[str, str]
) -> Origin | None:
    """The checkpoint that `spec` names, or else the one that the folder's run started from. All hosts call it."""

    def find() -> dict[str, Any] | None:
        origin = folder.required_manifest().started_from if folder and folder.holds_run() else None
        origin = _find_origin(spec, config, opened, hashes, origin) if spec else origin
        return dataclasses.asdict(origin) if origin else None

    found: Any = hosts.run_on_main(find)
    return found and Origin.from_json(found)


def read_origin(origin: Origin, like: TrainState) -> TrainState:
    """A branch may turn optim.average_decay on or off. It goes on from the weights that were training."""
    with hosts.together("reading the parent's checkpoint"):
        if not checkpoints.is_complete(source := checkpoint_of(origin)):
            raise UserError(f"This run starts from {source}, which is gone. Choose another --from and --workdir.")
        stored = checkpoints.shapes(source)
        if ("optimizer/averaged_steps" in stored) == _is_averaged(like):
            return checkpoints.restore(source, like)
        if _is_averaged(like):
            state = checkpoints.restore(source, without_average(like))
            weights = by_path(state.params)
            raw = map_by_path(lambda path, _: jnp.copy(weights[path]), like.optimizer.params)
            return state._replace(optimizer=Averaging(state.optimizer, raw, 0 * state.step))
        raw = nested({path: x for path, x in by_path(like.params).items() if f"optimizer/params/{path}" in stored})
        averaged = like._replace(optimizer=Averaging(like.optimizer, raw, like.step))
        return without_average(checkpoints.restore(source, averaged))


def without_average(state: TrainState) -> TrainState:
    """The state that the same run has with optim.average_decay=0."""
    if not _is_averaged(state):
        return state
    params = nested(by_path(state.params) | by_path(state.optimizer.params))
    return state._replace(params=params, optimizer=state.optimizer.inner)


def _is_averaged(state: TrainState) -> bool:
    return isinstance(state.optimizer, Averaging) and state.optimizer.averaged_steps is not None


def with_extra_of(origin: Origin, state: TrainState) -> TrainState:
    """What the callbacks keep goes on from the parent's, under each name that the parent kept too."""
    if not state.extra:
        return state
    source = checkpoint_of(origin)
    names = {path.split("/")[1] for path in checkpoints.shapes(source) if path.startswith(checkpoints.EXTRA)}
    like = shapes_of_extra({name: tree for name, tree in state.extra.items() if name in names})
    inherited = checkpoints.restore(source, {"extra": like}, partial=True)["extra"] if like else {}
    return state._replace(extra=state.extra | inherited)


def checkpoint_of(origin: Origin) -> Path:
    return RunFolder(storage.path(origin.run)).checkpoints / str(origin.step)


def held_out_leak(parent: dict[str, str], hashes: dict[str, str], config: Config) -> str | None:
    """What to say of a parent that, by their hashes, trained on what its branch would hold out."""
    same = {key for key, value in hashes.items() if parent.get(key) == value}
    seen_rows = may_have_seen(parent, hashes)
    if seen_rows and "train_text" in same:
        return SEEN_ROWS
    if seen_rows is None and not config.data.eval and "train_text" in same and "train_data" not in same:
        return (
            "trained on documents that this config would hold out. Keep its data.eval, data.holdout,"
            " data.holdout_max_bytes, data.stratify and data.split_seed, or name new text in data.eval."
        )
    return None


def lineage_of(run: RunFolder, parent: Manifest, step: int, ignored: tuple[str, ...] = ("seed",)) -> str:
    """The same for the checkpoints of parents that differ only in the `ignored` fields."""
    settings = {path: value for path, value in parent.hashed_identity.items() if path not in ignored}
    return record.digest([settings, inputs_of(run, parent), step, parent.started_from and parent.started_from.lineage])


def _find_origin(
    spec: str, config: Config, opened: OpenedModels, hashes: dict[str, str], recorded: Origin | None
) -> Origin:
    """Without a step, `spec` means the run's newest checkpoint. `recorded` is what the branch's folder says so far."""
    if recorded and recorded.as_given == spec:
        if not checkpoints.is_complete(checkpoint_of(recorded)):  # The branch has checkpoints of its own by now.
            return recorded
        run, step = RunFolder(storage.path(recorded.run)), recorded.step
    else:
        run, step = checkpoints.locate(spec)
    parent, batch_size = run.required_manifest(), (run.config() or {})["train.batch_size"]
    if step >= config.train.steps:
        raise UserError(f"--from goes on counting from step {step}, so train.steps={config.train.steps} must be more.")
    if parent.hashes["tokenizer"] != hashes["tokenizer"]:
        raise UserError(f"{run.path} has another tokenizer, so its embeddings would stand for other tokens.")
    base = parent.adaptation and parent.adaptation["base"]
    if base and parent.pretrained["base"] != opened.identities(config.cache).get("base"):
        raise UserError(
            f"{run.path} holds an adapter for another base. Set model.pretrained={base_of(parent, run.path)}."
        )
    if leak := held_out_leak(parent.hashes, hashes, config):
        raise UserError(f"{run.path} {leak}")
    earlier = parent.started_from
    same = {key for key, value in hashes.items() if parent.hashes.get(key) == value}
    seen_rows = may_have_seen(parent.hashes, hashes)
    # If the parent's training text is this run's, the overlap with it has been counted.
    is_checked = seen_rows is False or "train_data" in same or {"eval_data", "test_data"} <= same
    return Origin(
        as_given=spec,
        run=str(storage.absolute(run.path)),
        step=step,
        checkpoint=checkpoints.stamp(run.checkpoints / str(step)),
        row_offset=parent.first_row(step, batch_size) - step * config.train.batch_size,
        lineage=lineage_of(run, parent, step),
        may_have_seen_held_out=not is_checked or bool(earlier and earlier.may_have_seen_held_out),
    )
