"""--from=RUN@STEP: starting a run at another run's checkpoint."""

from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.checkpoints import is_complete, locate, stamp
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.config import Config

Origin = dict[str, Any]  # A manifest's "started_from".


def checkpoint_of(origin: Origin) -> Path:
    return RunFolder(storage.path(origin["run"])).checkpoints / str(origin["step"])


def find_origin(
    spec: str, config: Config, opened: OpenedModels, hashes: dict[str, str], recorded: Origin | None = None
) -> Origin:
    """Without a step, `spec` means the run's newest checkpoint. `recorded` is what the branch's folder says so far."""
    if recorded and recorded["as_given"] == spec:
        if not is_complete(checkpoint_of(recorded)):  # The branch has checkpoints of its own by now.
            return recorded
        run, step = RunFolder(storage.path(recorded["run"])), recorded["step"]
    else:
        run, step = locate(spec)
    parent, stored = run.manifest() or {}, run.config() or {}
    if step >= config.train.steps:
        raise UserError(f"--from goes on counting from step {step}, so train.steps={config.train.steps} must be more.")
    if parent["hashes"]["tokenizer"] != hashes["tokenizer"]:
        raise UserError(f"{run.path} has another tokenizer, so its embeddings would stand for other tokens.")
    is_adapter = (parent.get("adaptation") or {}).get("base")
    if is_adapter and parent["pretrained"]["base"] != opened.identities(config.cache).get("base"):
        raise UserError(f"{run.path} holds an adapter for another base: {parent['adaptation']['base']}.")
    same = {key for key, value in hashes.items() if parent["hashes"].get(key) == value}
    if not config.data.eval and "train_text" in same and "eval_data" not in same:
        raise UserError(
            f"{run.path} trained on documents that this config would hold out. Keep its data.eval, data.holdout,"
            " data.holdout_max_bytes and data.split_seed, or name new text in data.eval."
        )
    earlier = parent["started_from"] or {}
    settings = {path: value for path, value in parent["identity"].items() if path != "seed"}
    return {
        "as_given": spec,
        "run": str(storage.absolute(run.path)),
        "step": step,
        "checkpoint": stamp(run.checkpoints / str(step)),
        "row_offset": earlier.get("row_offset", 0) + step * (stored["train.batch_size"] - config.train.batch_size),
        # Equal for the seeds of one arm, each of which has a parent of its own.
        "lineage": record.digest([settings, parent["hashes"], step, earlier.get("lineage")]),
        # If the parent's training text is this run's, the overlap with it has been counted.
        "may_have_seen_held_out": earlier.get("may_have_seen_held_out", False)
        or not ("train_data" in same or {"eval_data", "test_data"} <= same),
    }
