"""The batch of one of a run's steps, with each row's loss."""

from typing import Any

import jax
import numpy as np

from jaxformer.checkpoints import checkpoints
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.saved_code import where_started
from jaxformer.core.errors import UserError
from jaxformer.inference.loading import load
from jaxformer.objectives.model import Features, Model
from jaxformer.objectives.online import is_online
from jaxformer.reporting.inspection.data import described, training_features
from jaxformer.reporting.inspection.weights import stored_fields
from jaxformer.training.corpus import Corpus, prepare
from jaxformer.training.load import load_config
from jaxformer.training.resolve import validate


def batch_of(spec: str, step: int) -> dict[str, Any]:
    """Without a step in `spec`, the weights are the last that were saved before this batch, or else the first."""
    run, saved = checkpoints.locate(spec)
    corpus, manifest = _corpus_of(run), run.required_manifest()
    config = corpus.task.config
    if is_online(config):
        raise UserError(f"The batches of {run.path} were sampled from its weights. Some are saved in {run.samples}.")
    if config.train.callbacks:
        raise UserError(f"The batches of {run.path} went through its train.callbacks, so they cannot be rebuilt.")
    if not (first := manifest.first_step + 1) <= step <= config.train.steps:
        raise UserError(f"{run.path} takes the steps {first} to {config.train.steps}, not {step}.")
    if not checkpoints.split_at(spec)[1]:
        steps = checkpoints.saved_steps(run.checkpoints)
        saved = max((each for each in steps if each < step), default=steps[0])
    features = training_features(corpus, manifest.first_row(step - 1, config.train.batch_size))
    losses = _row_losses(corpus, load(f"{run.path}@{saved}", {"model.dtype": corpus.task.model.dtype}), features)
    rows = [row | {"loss": loss} for row, loss in zip(described(features, corpus.task), losses, strict=True)]
    return {"step": step, "weights_of_step": saved, "rows": rows}


def _corpus_of(run: RunFolder) -> Corpus:
    manifest = run.required_manifest()
    fields = stored_fields(run)
    if manifest.data.get("label_counts"):  # A pretrained model may have decided their order, and may be gone.
        fields["model.labels"] = manifest.model["labels"]
    tokenizer_model = run.tokenizer_model()
    with where_started(manifest.directory, fields["cache_dir"]) as cache:
        corpus = prepare(validate(load_config(fields | {"cache_dir": cache})), tokenizer_model=tokenizer_model)
    if corpus.hashes["train_data"] != manifest.hashes["train_data"]:
        raise UserError(
            f"The data of {run.path} has changed since it was trained on, so its batches cannot be rebuilt."
        )
    return corpus


def _row_losses(corpus: Corpus, loaded: Any, features: Features) -> list[float | None]:
    """The task's own loss, with no dropout. None if that takes weights beside the model's."""
    objective, size = corpus.task.config.objective.name, len(next(iter(features.values())))

    if (
        objective.other_models(corpus.task.config).keys() - {"teacher"}
        or objective.extra_head(loaded.config) is not None
    ):
        return [None] * size

    @jax.jit
    def loss(params: Any, features: Features, shares: jax.Array) -> jax.Array:
        if objective.couples_examples:  # The other rows must be there, and count for next to nothing.
            features = features | {"weights": features["weights"] * shares[:, None]}
        term = objective(Model.of(loaded.config, params), features).losses["loss"]
        return term.sum / term.weight

    def of_row(place: int) -> float:
        shown = features if objective.couples_examples else {name: x[place : place + 1] for name, x in features.items()}
        return float(loss(loaded.params, shown, np.where(np.arange(size) == place, 1, 1e-20).astype(np.float32)))

    with loaded.tracing():
        return [None if np.isnan(value) else value for value in map(of_row, range(size))]
