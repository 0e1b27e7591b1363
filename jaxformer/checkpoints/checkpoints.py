"""Checkpoints, written by Orbax in the background. Every host writes its part, and the first keeps the folder tidy.

On a disk, a folder gets its step's name when it is complete. A bucket cannot rename, so there a last file says so.
"""

import hashlib
import logging
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jaxformer import storage
from jaxformer.checkpoints import orbax_buckets, orbax_checksums
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.metrics import read_metrics
from jaxformer.core.errors import LESS_MEMORY, UserError, remedy_for
from jaxformer.core.renamed import logged_name
from jaxformer.models.weights import Tree, by_path, map_by_path
from jaxformer.parallel import hosts, lanes

logger = logging.getLogger(__name__)

COMMITTED = "commit_success.txt"  # Orbax's name.
EXTRA = "extra/"  # The paths of what callbacks keep, which a run without those callbacks leaves unread.


def is_complete(path: Path) -> bool:
    return path.name.isdecimal() and (path / COMMITTED if storage.in_bucket(path) else path).exists()


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in storage.children(folder) if is_complete(path))


def stamp(path: Path) -> str:
    """Tells one save from another at the same path. Orbax's metadata holds its time to the nanosecond."""
    metadata = path / "_CHECKPOINT_METADATA"
    return hashlib.sha256(storage.read_bytes(metadata) if metadata.exists() else b"").hexdigest()


def split_at(spec: str) -> tuple[str, str]:
    """NAME@WHICH in its parts, unless a folder has that whole name."""
    name, at, which = spec.rpartition("@")
    return (name, which) if at and not storage.path(spec).is_dir() else (spec, "")


def locate(spec: str) -> tuple[RunFolder, int]:
    """RUN means the checkpoint that stands for the run, and RUN@best the best by its eval.metric. No other will do."""
    name, which = split_at(spec)
    run = RunFolder(storage.path(name))
    if run.manifest() is None or run.config() is None:
        raise UserError(f"{name} is no run folder.")
    steps = saved_steps(run.checkpoints)
    if which == "best":
        return run, _best_step(run, steps)
    if which and which not in map(str, steps):
        raise UserError(
            f"{name} has no checkpoint at step {which}. It has: {steps}. checkpoint.milestones keeps others."
        )
    return run, int(which) if which else _final_step(run, steps)


def _final_step(run: RunFolder, steps: list[int]) -> int:
    """The step that the run chose or ended at. If it has no result, its newest checkpoint's."""
    if not steps:
        raise UserError(f"{run.path} has no checkpoint. Let it train until it saves one, or restore its checkpoints.")
    result = run.result()
    step = (result.chosen_step or result.step or 0) if result else steps[-1]
    if step not in steps:
        raise UserError(
            f"{run.path} has lost the checkpoint of step {step}, which its result is of. Copy the run again, or name"
            f" one of the steps {steps}, as in {run.path}@{steps[-1]}."
        )
    return step


def _best_step(run: RunFolder, steps: list[int]) -> int:
    metric, higher_is_better = run.required_manifest().ranked_by
    logged = {row["step"]: row.get(logged_name(metric, row)) for row in read_metrics(run.metrics)}
    values = {number: value for number, value in logged.items() if value is not None}
    ranked = sorted(values, key=values.__getitem__, reverse=bool(higher_is_better))
    saved = next((step for step in ranked if step in steps), None)
    if saved is None:
        raise UserError(f"{run.path} has no checkpoint at a step with an {metric}. Name one of the steps {steps}.")
    if values[saved] != values[ranked[0]]:
        raise UserError(
            f"The best {metric} of {run.path} was at step {ranked[0]}, which has no checkpoint. The best that has one"
            f" is {run.path}@{saved}. A run with eval.choose=best keeps its best."
        )
    return saved


def shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """The shapes of a checkpoint's arrays, by path."""
    with _reader(path) as reader:
        stored = reader.metadata(storage.absolute(path)).item_metadata
    if stored is None:
        raise ValueError("its list of arrays cannot be read")
    return {name.replace(".", "/"): tuple(array.shape) for name, array in stored.tree.items()}


def restore(path: Path, like: Tree, partial: bool = False, stored: dict[str, tuple[int, ...]] | None = None) -> Tree:
    """A checkpoint's arrays, read straight into the shapes and shardings of `like`. A host reads only its parts.

    `stored` are its `shapes`, if the caller has them. Finding them opens every array, however few are read.
    """
    import orbax.checkpoint as ocp

    stored, expected = stored or shapes(path), {name: array.shape for name, array in by_path(like).items()}
    surplus = {name for name in stored.keys() - expected.keys() if partial or name.startswith(EXTRA)}
    for name in sorted((stored.keys() | expected.keys()) - surplus):
        there, here = (tree.get(name, "absent") for tree in (stored, expected))
        if there != here:
            raise UserError(f"{path} does not fit this model and optimizer: {name} is {there} there, {here} here.")
    item = _by_name(like)
    layouts = ocp.checkpoint_utils.construct_restore_args(item)
    arguments = ocp.args.PyTreeRestore(item, layouts, partial_restore=bool(surplus))
    with _reader(path) as reader:
        arrays = reader.restore(storage.absolute(path), args=arguments)
    return map_by_path(lambda name, _: arrays[name.replace("/", ".")], like)


def cause_of(error: Exception) -> str:
    """Why a checkpoint could not be read, in a line."""
    return str(error).partition("\n")[0].partition(" See full")[0][:200] or type(error).__name__


def _reader(path: Path) -> Any:
    import orbax.checkpoint as ocp

    # No host waits for another here, so one that meets a damaged part is free to tell the rest.
    alone = ocp.options.MultiprocessingOptions(primary_host=None, active_processes={jax.process_index()})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(), multiprocessing_options=alone, **_options(path))


class Checkpoints:
    """One run's checkpoints. Old ones are deleted only after a newer one is complete."""

    def __init__(self, folder: Path, keep: int, milestones: Collection[int]) -> None:
        self.folder, self.keep, self.milestones = storage.absolute(folder), keep, set(milestones)
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def restore_latest(self, like: Tree) -> Tree | None:
        """The newest checkpoint that every host can read, or None if none was ever saved."""
        hosts.run_on_main(self._remove_leftovers)
        failures = {}
        for step in reversed(hosts.run_on_main(saved_steps, self.folder)):
            state, cause = None, None
            try:
                state = restore(self.folder / str(step), like)
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds.
                if remedy_for(error) == LESS_MEMORY:  # That says nothing against the checkpoint.
                    raise
                cause = cause_of(error)
            if cause := next(filter(None, hosts.gather(cause, "reading a checkpoint")), None):
                failures[step] = cause
                continue
            for damaged, cause in failures.items():
                logger.warning("Checkpoint %d is damaged (%s), so the run goes on from %d.", damaged, cause, step)
                hosts.run_on_main(self._set_aside, damaged)
            return state
        if failures:
            raise UserError(
                f"No checkpoint in {self.folder} can be read ({next(iter(failures.values()))})."
                " Restore one, or delete that folder to start the run again."
            )
        return None

    def save(self, step: int, state: Tree, spared: int | None = None) -> None:
        """Returns once the arrays are copied off the devices. Raises if the save before this one failed.

        The step `spared` is not deleted to make room for this one.
        """
        import orbax.checkpoint as ocp

        logging.getLogger("absl").addFilter(_is_unexplained)
        self.wait()
        if hosts.run_on_main(self._may_save, step):
            writer = ocp.AsyncCheckpointer(orbax_checksums.handler(), **_options(self.folder))
            writer.save(self.folder / str(step), args=ocp.args.PyTreeSave(_by_name(state)))
            self._saving = self._thread.submit(self._finish, writer, spared)

    def params_of(self, step: int, like: Tree) -> Tree:
        self.wait()
        return restore(self.folder / str(step), {"params": like}, partial=True)["params"]

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            with lanes.waiting():
                saving.result()

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def _may_save(self, step: int) -> bool:
        storage.check_owned(self.folder)
        return not is_complete(self.folder / str(step))

    def _remove_leftovers(self) -> None:
        for path in storage.children(self.folder):
            if ".orbax-checkpoint-tmp" in path.name or (path.name.isdecimal() and not is_complete(path)):
                logger.warning("The save of step %s was cut short, so it is not used.", path.name.partition(".")[0])
            elif path.suffix != ".deleting":
                continue
            storage.remove(path)

    def _set_aside(self, step: int) -> None:
        storage.remove(self.folder / f"{step}.damaged")
        storage.move(self.folder / str(step), self.folder / f"{step}.damaged")

    def _finish(self, writer: Any, spared: int | None) -> None:
        writer.close()  # Orbax's own callback would run before the checkpoint is complete.
        if hosts.is_first():
            storage.check_owned(self.folder)
            for step in set(saved_steps(self.folder)[: -self.keep]) - self.milestones - {spared}:
                _delete(self.folder / str(step))


def _is_unexplained(record: logging.LogRecord) -> bool:
    """Orbax logs pages of tracebacks for a full disk, and then raises the error, which the run reports in a line."""
    error = record.exc_info and record.exc_info[1]
    return not (error and remedy_for(error))


def _delete(path: Path) -> None:
    """First it stops being complete, so that a half-deleted folder never passes for a checkpoint."""
    if storage.in_bucket(path):
        (path / COMMITTED).unlink()
    else:
        path = path.rename(path.with_suffix(".deleting"))
    storage.remove(path)


def _options(path: Path) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    if not storage.in_bucket(path):
        return {}
    orbax_buckets.enable(path)
    # On S3 Orbax would otherwise "rename" the folder, one object after another.
    return {"atomicity_options": ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)}


def _by_name(tree: Tree) -> dict[str, jax.Array]:
    # Flat, so that a checkpoint depends on no library's container classes.
    return {path.replace("/", "."): leaf for path, leaf in by_path(tree).items()}
