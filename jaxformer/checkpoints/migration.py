"""From older stored formats. Format 2 renamed two fields, and format 3 changed defaults.

What is read from an old folder gets the new names in memory. What is hashed gets the old ones, in every release, so
that a trial, a run or an evaluation is found under the name that it was given. An old run or sweep keeps the defaults
that it began with, as its `kept_defaults`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxformer.core.renamed import RENAMED, TEACHER_FORCED
from jaxformer.core.validate import Flat
from jaxformer.models.config import EMBEDDING_DEFAULTS
from jaxformer.tokenization.templates import DATE

# What formats 1 and 2 ran with, for each field whose default has changed or that they did not have.
FORMER_DEFAULTS: Flat = {
    "data.chat_rules": "legacy",
    "data.holdout_copies": "keep",
    "data.label_names": False,
    "data.label_separators": "",
    "data.layout": "flat",
    "data.stratify": False,
    "data.unlabelled": [],
    "model.capacity_factor": 1.25,
    "eval.tag.scheme": "legacy",
    "eval.answer.signs": False,
    "eval.caption.signs": False,
    "eval.transcribe.signs": False,
    "eval.rag.checks": False,
    "eval.rag.signs": False,
    "eval.translate.words": "13a",
    "retain.by_place": True,
    "tokenizer.file.rebuild": False,
}
# Of those, the ones that the first folders of format 3 ran with too.
WITHIN_FORMAT_3 = ("data.chat_rules", "tokenizer.file.rebuild", "data.stratify", "data.label_separators")

# Old and new change places, so an option of the user's called "recurrent" hashes unlike "transformer_xl".
_SWAPPED = RENAMED | {new: old for old, new in RENAMED.items()}
_ADDED = {
    "block": "standard",
    "mlp": "standard",
    "output_head": "auto",
    "layer_scale": None,
    "attention_norm": True,
    "first_token": None,
    "readout_bias": None,
    "classifier_transform": False,
    "multi_label": False,
    "local_rotary_base": None,
    "no_position_every": None,
    "qk_norm_across_heads": False,
    "parallel_residual": False,
    "attention_gate": False,
    "attention_sinks": False,
    "value_residuals": False,
    "shared_expert_dim": None,
    "shared_expert_gate": False,
    "routed_scale": 1.0,
    "router": "softmax",
    "expert_balancing": "loss",
    "expert_bias_rate": 1e-3,
    **EMBEDDING_DEFAULTS,
}
_TEACHER_FORCING = ("seq2seq", "prefix_lm", "span_corruption", "denoise", "caption", "transcribe")
_WITHOUT_CLASSES = ("causal_lm", "masked_lm", "sft", "dpo", "tag", *_TEACHER_FORCING)
_OF_CLASSES = ("data.label_separators", "data.stratify")
# Before it may come a stage's name. A setting of the user's own option, such as model.mine.hidden_dim, does not match.
_OF_MODEL = re.compile(r"((?:\w+\.)?model\.(?:\w+\.encoder\.)?)(.+)")
_IN_COMMAND = re.compile(
    r"(?<=model\.)hidden_dim|(?<=encoder\.)hidden_dim|(?<=[.=,\"'])recurrent\b|(?<=[\"'])hidden_dim"
)
# A stored config has every field. One that a user wrote hardly has these.
_OF_STORED_CONFIG = {"model.router_z_loss", "model.normalize_gates", "data.split_seed", "log.tensorboard"}


def as_hashed(fields: Mapping[str, Any]) -> Flat:
    """Fields by path under their names in format 1, without those that it lacked if they have their defaults."""

    def is_unused(path: str, value: Any) -> bool:
        found = _OF_MODEL.fullmatch(path)
        return found is not None and (found[2], value) in _ADDED.items()

    return _translated({path: x for path, x in fields.items() if not is_unused(path, x)}, _SWAPPED)


def with_effect(fields: Flat) -> Flat:
    """A config or an identity without the fields of `FORMER_DEFAULTS` that cannot matter to it."""

    def has_effect(path: str) -> bool:
        if path in _OF_CLASSES and fields.get("objective.name", "causal_lm") in _WITHOUT_CLASSES:
            return False
        if path in ("data.holdout_copies", "data.stratify"):
            return not fields.get("data.eval")
        if path == "data.chat_rules":
            return fields.get("objective.name") in ("sft", "dpo", "reward", "caption")
        if path == "retain.by_place":
            return bool(fields.get("retain.data"))
        if path == "model.capacity_factor":
            return fields.get("model.num_experts", 1) > 1 or "num_experts" in repr(fields.get("model.layer_overrides"))
        section, *option, _ = path.split(".")  # An option's setting counts if a field of its section names the option.
        return not option or any(x == option[0] for name, x in fields.items() if name.startswith(f"{section}."))

    return {path: value for path, value in fields.items() if path not in FORMER_DEFAULTS or has_effect(path)}


def upgraded_fields(fields: Flat) -> Flat:
    """The fields of a run's config.json, or of a copy, as today's. The file has no format number."""
    if not fields.keys() >= _OF_STORED_CONFIG:
        return fields
    # Today's file also lacks the settings of the options that it did not choose. Those get today's defaults.
    chosen = with_effect(FORMER_DEFAULTS | fields)
    former = {path: value for path, value in FORMER_DEFAULTS.items() if path in chosen or path.count(".") == 1}
    return former | (fields if "model.mlp_dim" in fields else _translated(fields, RENAMED))


REGRESSIONS = ("regress", "reward")  # The objectives whose one score is no logit.


def usage_in(config: Flat) -> dict[str, Any]:
    """What older manifests do not say of a model's `Usage`, from its run's config."""
    usage: dict[str, Any] = {"numbered_labels": bool(config.get("model.labels"))}
    usage["columns"] = [(path.split(".")[2], x) for path, x in config.items() if path.startswith("data.fields.") and x]
    usage["label_names"] = config.get("data.label_names", False)
    objective, has_learnt = config["objective.name"], config["train.steps"] > 0
    usage["regresses"] = objective in REGRESSIONS
    if has_learnt and config.get("model.speech.multilingual"):
        usage["translates"] = config.get(f"objective.{objective}.translate", False)
        usage["language"] = config.get(f"objective.{objective}.language")
    chats = has_learnt and objective in ("sft", "dpo")
    return usage | {"chats": chats, "chat_date": config.get("data.chat_date", DATE) if chats else None}


def upgraded(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """The content of the manifest.json, sweep.json or evaluation.json of that name, as today's format has it."""
    for number, upgrade in ((1, _with_new_names), (2, _with_kept_defaults), (2, _with_former_scoring)):
        if content["jaxformer_format"] <= number:
            content = upgrade(name, content)
    return _with_pairs(name, _with_later_defaults(name, content))


def upgraded_metrics(metrics: dict[str, Any], manifest: Callable[[], dict[str, Any] | None]) -> dict[str, Any]:
    """A run's metrics under today's names. Logs have no format number, and a resumed run's may be of two formats."""
    old = metrics.keys() & {"train/accuracy", "eval/accuracy", "test/accuracy"}
    if not old or any(name.endswith(TEACHER_FORCED) for name in metrics) or not (stored := manifest()):
        return metrics
    if stored["identity"].get("objective.name") not in _TEACHER_FORCING:
        return metrics
    old -= set((stored.get("evaluation") or {}).get("metrics", ()))  # A task's accuracy replaced the objective's.
    return {name.replace("accuracy", TEACHER_FORCED) if name in old else name: x for name, x in metrics.items()}


def _with_new_names(name: str, content: dict[str, Any]) -> dict[str, Any]:
    if name == "manifest.json" and "identity" in content:
        return content | {"identity": _translated(content["identity"], RENAMED)}
    return _upgraded_sweep(content) if name == "sweep.json" else content


def _with_kept_defaults(name: str, content: dict[str, Any]) -> dict[str, Any]:
    if name == "manifest.json" and "identity" in content:
        kept = {path: value for path, value in FORMER_DEFAULTS.items() if path not in content["identity"]}
        return content | {"kept_defaults": kept, "identity": with_effect(content["identity"] | kept)}
    if name == "sweep.json":
        return content | {"kept_defaults": FORMER_DEFAULTS, "base": FORMER_DEFAULTS | content["base"]}
    return content


def _with_later_defaults(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """A folder from before `WITHIN_FORMAT_3` changed is known by its lack of chat rules."""
    former = {path: FORMER_DEFAULTS[path] for path in WITHIN_FORMAT_3}
    kept = {"kept_defaults": former | (content.get("kept_defaults") or {})}
    if name == "sweep.json" and "base" in content and "data.chat_rules" not in content["base"]:
        return content | kept | {"base": former | content["base"]}
    if name == "manifest.json" and "identity" in content and "chat_rules" not in content.get("model", {}):
        return content | kept | {"identity": with_effect(former | content["identity"])}
    return content


def _with_pairs(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """An older manifest tells only by its counts whether a classifier has learnt from pairs."""
    if name != "manifest.json" or content.get("model", {}).get("head") != "sequence":
        return content
    pairs = content.get("data", {}).get("train", {}).get("pairs")
    return content if pairs is None else content | {"model": {"reads_pairs": pairs > 0} | content["model"]}


def _with_former_scoring(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """Scores keep the rules that they were computed by, so that none is compared with one by today's."""

    def rules(scale: dict[str, Any]) -> Flat:
        prefix = f"eval.{scale['fixed'].get('eval.task')}."
        return {
            path: x for path, x in FORMER_DEFAULTS.items() if path.startswith(prefix) and path not in scale["fixed"]
        }

    def with_rules(scale: dict[str, Any]) -> dict[str, Any]:
        return scale | {"fixed": scale["fixed"] | rules(scale)}

    if name == "manifest.json" and (scored := content.get("evaluation")):
        scales = {part: with_rules(scale) for part, scale in scored["scales"].items()}
        return content | {"evaluation": scored | {"scales": scales}}
    if name == "evaluation.json" and (former := rules(content["scale"])):
        warnings = [
            f"This was scored as under {path}={x}. Give another --workdir for today's rules."
            for path, x in former.items()
        ]
        changed = {"settings": content["settings"] | former, "warnings": content["warnings"] + warnings}
        return content | changed | {"scale": with_rules(content["scale"])}
    return content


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
