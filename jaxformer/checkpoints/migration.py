"""From stored format 1 to 2, which renamed `model.hidden_dim` and `model.attention=recurrent`.

What is read from an old folder gets the new names in memory. What is hashed gets the old ones, in every release, so
that a trial, a run or an evaluation is found under the name that it was given.
"""

import re
from collections.abc import Mapping
from typing import Any

from jaxformer.core.renamed import RENAMED
from jaxformer.core.validate import Flat

# Old and new change places, so an option of the user's called "recurrent" hashes unlike "transformer_xl".
_SWAPPED = RENAMED | {new: old for old, new in RENAMED.items()}
_ADDED = {"block": "standard", "mlp": "standard", "output_head": "auto"}
# Before it may come a stage's name. A setting of the user's own option, such as model.mine.hidden_dim, does not match.
_OF_MODEL = re.compile(r"((?:\w+\.)?model\.(?:\w+\.encoder\.)?)(.+)")
_IN_COMMAND = re.compile(
    r"(?<=model\.)hidden_dim|(?<=encoder\.)hidden_dim|(?<=[.=,\"'])recurrent\b|(?<=[\"'])hidden_dim"
)
# A stored config has every field. One that a user wrote hardly has these.
_OF_STORED_CONFIG = {"model.hidden_dim", "model.router_z_loss", "data.split_seed"}


def as_hashed(fields: Mapping[str, Any]) -> Flat:
    """Fields by path under their names in format 1, without those that it lacked if they have their defaults."""

    def is_unused(path: str, value: Any) -> bool:
        found = _OF_MODEL.fullmatch(path)
        return found is not None and (found[2], value) in _ADDED.items()

    return _translated({path: x for path, x in fields.items() if not is_unused(path, x)}, _SWAPPED)


def upgraded_fields(fields: Flat) -> Flat:
    """The fields of a run's config.json, or of a copy, under today's names. The file has no format number."""
    is_old = fields.keys() >= _OF_STORED_CONFIG and "model.mlp_dim" not in fields
    return _translated(fields, RENAMED) if is_old else fields


def upgraded(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """The content of the manifest.json, sweep.json or evaluation.json of that name, as format 2 has it."""
    if content["jaxformer_format"] > 1:
        return content
    if name == "manifest.json" and "identity" in content:
        return content | {"identity": _translated(content["identity"], RENAMED)}
    return _upgraded_sweep(content) if name == "sweep.json" else content


def _upgraded_sweep(index: dict[str, Any]) -> dict[str, Any]:
    def paths(listed: list[str]) -> list[str]:
        return list(_translated(dict.fromkeys(listed), RENAMED))

    matched, origin = index["matched"] | {"fields": paths(index["matched"]["fields"])}, dict(index["origin"])
    if "flops" in matched["gaps"]:  # Format 1 had a formula for FLOPs. Counting anew would choose other steps.
        matched["by_formula"] = True
    if "command" in origin:
        origin["command"] = _IN_COMMAND.sub(lambda found: RENAMED[found[0]], origin["command"])
    return index | {
        "base": _translated(index["base"], RENAMED),
        "arms": [arm | {"overrides": _translated(arm["overrides"], RENAMED)} for arm in index["arms"]],
        "tuned": paths(index["tuned"]),
        "matched": matched,
        "origin": origin,
    }


def _translated(fields: Mapping[str, Any], names: Mapping[str, str]) -> Flat:
    translated = {}
    for path, value in fields.items():
        if found := _OF_MODEL.fullmatch(path):
            name, value = _of_layer(found[2], value, names)
            path = found[1] + name
        translated[path] = value
    return translated


def _of_layer(path: str, value: Any, names: Mapping[str, str]) -> tuple[str, Any]:
    """One field, by its path within the model."""
    if path == "attention" and isinstance(value, str):
        value = names.get(value, value)
    elif path == "layer_overrides" and isinstance(value, Mapping):
        value = {
            layers: dict(_of_layer(*field, names) for field in change.items())
            if isinstance(change, Mapping)
            else change
            for layers, change in value.items()
        }
    elif path == "layer_overrides" and isinstance(value, str):  # As an evaluation records an override.
        value = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), value)
    first, dot, rest = path.partition(".")
    return names.get(first, first) + dot + rest, value
