"""The task `reward` scores an online run as the run scored itself, wherever the user does not say otherwise."""

import os

from jaxformer import storage
from jaxformer.checkpoints.checkpoints import split_at
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.core import registry
from jaxformer.core.validate import Flat
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel

_DRAWING = ("decode.sampler", "decode.beams")  # Whoever sets one of these has chosen another way to pick tokens.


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
    if fields.get("eval.reward.greedy") or fields.get("decode.temperature") == 0:
        kept.pop("eval.reward.samples", None)
    built_in = {name for name, option in registry.options("reward").items() if registry.is_builtin(option)}
    if set(kept.get("reward.functions", ())) - built_in:
        kept["imports"] = RunFolder(path).saved_code().imports(True)
    return kept | fields
