"""The task `reward` scores an online run as the run scored itself, wherever the user does not say otherwise."""

import os
from dataclasses import replace
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.checkpoints import split_at
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.core import registry
from jaxformer.core.validate import Flat
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel

_DRAWING = ("decode.sampler", "decode.beams")  # Whoever sets one of these has chosen another way to pick tokens.
_SAMPLING = ("decode.temperature", "decode.top_k", "decode.top_p")
_SAMPLES = "eval.reward.samples"


def with_trained_rewards(model: PathLike | LoadedModel, fields: Flat) -> Flat:
    """The fields, over the run's own under reward, prompt, decode and eval.reward."""
    if not model:  # A sweep's benchmark.
        return fields
    path = model.run_folder if isinstance(model, LoadedModel) else storage.path(split_at(os.fspath(model))[0])
    stored = (RunFolder(path).config() if path and path.is_dir() else None) or {}
    if not (path and stored.get("reward.functions")):
        return fields
    sections = ["prompt.", "decode.max_new_tokens", "decode.stop", "eval.reward."]
    if not any(name in fields for name in _DRAWING):
        sections.append("decode.temperature")
    if "reward.functions" not in fields:
        sections.append("reward.")
    kept = {name: value for name, value in stored.items() if name.startswith(tuple(sections))}
    if any(name in fields for name in (*_DRAWING, *_SAMPLING)) or str(fields.get(_SAMPLES, 1)) != "1":
        kept.pop("eval.reward.greedy", None)
    built_in = {name for name, option in registry.options("reward").items() if registry.is_builtin(option)}
    if set(kept.get("reward.functions", ())) - built_in:
        kept["imports"] = RunFolder(path).saved_code().imports(True)
    return kept | fields


def without_repeats(config: Any, given: Flat, models_sampler: str | None) -> Any:
    """With one completion for a prompt, if nothing is sampled and only the run has asked for more."""
    task = config.eval.task
    if _SAMPLES in given or (not task.greedy and config.decode.resolved(models_sampler).sampler.stochastic):
        return config
    return replace(config, eval=replace(config.eval, task=replace(task, samples=1)))
