"""LoRA adapters in PEFT's format, read and written."""

import dataclasses
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from jaxformer import storage
from jaxformer.adaptation.arrays import Values
from jaxformer.adaptation.lora import scale_of, updated
from jaxformer.checkpoints import bases
from jaxformer.core.errors import UserError
from jaxformer.core.record import digest
from jaxformer.core.validate import Flat
from jaxformer.data.files import identify
from jaxformer.layers.projection import Projection
from jaxformer.models import heads
from jaxformer.models.config import Head, ModelConfig
from jaxformer.models.fields import model_config
from jaxformer.pretrained.hf.exporting import choose, new_folder
from jaxformer.pretrained.hf.names import WHOLE, Fused, HfTensor
from jaxformer.pretrained.hf.tensors import TensorFiles
from jaxformer.tokenization.files import settings_of
from jaxformer.tokenization.tokenizer import default_template

SETTINGS, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
NOTES = "jaxformer"  # In the weights' metadata: what PEFT has no setting for, such as the base's hash.
HEADS: dict[str, Head] = {
    "CAUSAL_LM": "vocabulary",
    "SEQ_2_SEQ_LM": "vocabulary",
    "SEQ_CLS": "sequence",
    "TOKEN_CLS": "token",
    "QUESTION_ANS": "span",
    "FEATURE_EXTRACTION": "embedding",
}
_ENDINGS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "lora_magnitude": "lora_magnitude_vector"}
# Any other setting must be off. These are read, or show in the stored tensors, or matter only in training.
_UNDERSTOOD = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "alpha_pattern", "bias"),
    *("use_rslora", "use_dora", "rank_pattern", "target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "lora_dropout", "inference_mode", "auto_mapping"),
    *("peft_version", "megatron_core", "qalora_group_size", "runtime_config", "init_lora_weights"),
)


def base_named(spec: str, folder: Path) -> str:
    """Of an adapter that jaxformer exported, the run's copy of the base comes first, since nothing prunes that."""
    if kept := bases.kept_in(folder).get("base"):
        return kept.address
    settings = storage.read_json(folder / SETTINGS) or {}
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
        raise UserError(f"{spec} does not say what its base is. Name that with --config.model.pretrained=MODEL.")
    return f"{name}@{settings['revision']}" if settings.get("revision") else name


class PeftAdapter:
    """The arrays of a PEFT folder by our paths, given what its base is."""

    def __init__(
        self, spec: str, folder: Path, fields: Flat, head: Head, labels: tuple[str, ...], model_type: str | None
    ) -> None:
        self.spec, self.folder, self.settings = spec, folder, _understood(spec, storage.read_json(folder / SETTINGS))
        if fields.get("model.family") == "vit" and "classifier" in (self.settings.get("modules_to_save") or ()):
            head, labels = "sequence", labels if head == "sequence" else ()  # PEFT has no task_type for images.
        self.head = HEADS.get(self.settings.get("task_type") or "", head)
        self.model = model_config(fields, self.head)
        hf_model, hf_config = choose(self.model, 1, model_type)
        if not (folder / WEIGHTS).exists():
            raise UserError(f"{spec} has no {WEIGHTS}. Pickled weights can run code, so jaxformer never opens them.")
        prefix = hf_model.prefix_under(self.head) or f"{hf_model.prefix}."
        self._stored = stored = TensorFiles([folder / WEIGHTS], (PREFIX, prefix))
        self.notes = json.loads(stored.metadata.get(NOTES, "{}"))
        self.chat_template = default_template(settings_of(folder))
        self.quantization = self.notes.get("quantization", "none")

        self._tensors: dict[str, HfTensor] = {}
        names = {}
        places = (hf_model.places(self.model, hf_config, renamed).items() for renamed in (False, True))
        for path, (hf_prefix, tensor) in itertools.chain(*places):
            name, _, ending = tensor.names[0].rpartition(".")
            spellings = [(path, tensor.names[0], tensor), (path, f"{name}.base_layer.{ending}", tensor)]
            for leaf, hf_leaf in _ENDINGS.items() if path.endswith("/kernel") and not tensor.stacked else ():
                # Projections that they keep in one matrix share an A, and each has its part of B.
                how = HfTensor((), transposed=leaf != "lora_magnitude", part=WHOLE if leaf == "lora_a" else tensor.part)
                spellings.append((path.removesuffix("kernel") + leaf, f"{name}.{hf_leaf}", how))
            if f"{name}.{_ENDINGS['lora_a']}" in stored.shapes and path.endswith("/kernel"):
                names[path.removesuffix("kernel")] = hf_prefix + name
            self._tensors |= {at: how._replace(names=(key,)) for at, key, how in spellings if key in stored.shapes}
        self.shapes = {path: stored.shape_of(tensor) for path, tensor in self._tensors.items()}
        self._check()
        self.constants = {f"{path}lora_scale": self._scale(path, names[path]) for path in updated(self.shapes)}

        outputs = self.shapes.get("classifier/kernel", (len(labels) or 1,))[-1]
        named = self.notes.get("labels") or (labels if self.head == head else ())
        has_labels = self.head in ("sequence", "token") and outputs > 1
        numbered = [f"LABEL_{id_}" for id_ in range(outputs)] if has_labels else []
        self.labels = tuple(named if len(named) == len(numbered) else numbered)

    def _check(self) -> None:
        if unknown := self._stored.shapes.keys() - {tensor.names[0] for tensor in self._tensors.values()}:
            raise UserError(f"{self.spec} is for another base, or updates what jaxformer does not: {min(unknown)}.")
        if "embedding" in self.shapes and self.model.tie_embeddings and self.head == "vocabulary":
            raise UserError(
                f"{self.spec} has embeddings of its own, and does not say whether the readout follows them."
            )
        promised = [f"{module}lora_magnitude" for module in updated(self.shapes) if self.settings.get("use_dora")]
        promised += [path[:-1] + "a" for path in self.shapes if path.endswith("/lora_b")]
        if self.settings.get("modules_to_save") and "classifier" in heads.PARTS[self.head]:
            promised.append("classifier/kernel")
        if not updated(self.shapes):
            promised.append("LoRA")
        if lacking := [path for path in promised if path not in self.shapes]:
            raise UserError(f"{self.spec} is damaged: its settings promise {lacking[0]}, and its file has none.")

    def _scale(self, module: str, name: str) -> float:
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
        alpha = next(matching, self.settings.get("lora_alpha", 8))
        return scale_of(alpha, self.shapes[f"{module}lora_a"][-1], bool(self.settings.get("use_rslora")))

    def read(self, shapes: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        return self._stored.on_devices(self._tensors, shapes)

    def identity(self, cache: Path) -> dict[str, str]:
        [file] = identify({self.folder / WEIGHTS: storage.stamp_of(self.folder / WEIGHTS)}, cache)
        return {"sha256": digest([file.sha256, self.settings])}

    def address(self) -> str:
        return str(storage.absolute(self.folder))


def _understood(spec: str, settings: dict[str, Any]) -> dict[str, Any]:
    odd = {key: value for key, value in settings.items() if value and key not in _UNDERSTOOD}
    # The other ways to start change the base itself.
    for key, usual in (
        ("peft_type", ["LORA"]),
        ("init_lora_weights", [None, True, False, "gaussian", "eva", "orthogonal"]),
    ):
        odd |= {} if settings.get(key) in usual else {key: settings.get(key)}
    if odd:
        key = "peft_type" if "peft_type" in odd else min(odd)
        raise UserError(f"{spec} has {key}={odd[key]!r}, which jaxformer does not support. It reads LoRA and DoRA.")
    return settings


def write(
    model: ModelConfig,
    values: Values,
    added: Sequence[str],
    base: str,
    copy_of_base: str,
    model_type: str | None,
    notes: dict[str, Any],
    chat_template: str | None,
    out: Path,
) -> dict[str, Any]:
    """`values` are all the model's variables, and `added` the paths of the plain weights that the base lacks."""
    hf_model, hf_config = choose(dataclasses.replace(model, quantization="none"), 1, model_type)
    places, tensors, saved = hf_model.places(model, hf_config, renamed=True), {}, set()
    for path in added:
        if not heads.is_head(path) or model.head == "vocabulary" or f"{path.rpartition('/')[0]}/lora_a" in values:
            raise UserError(f"PEFT's format has no place for {path}, which was trained too. Leave out --adapter.")
        prefix, tensor = places[path]
        tensors[prefix + tensor.names[0]] = values[path].T if tensor.transposed else values[path]
        saved.add(tensor.names[0].rpartition(".")[0] if prefix else tensor.names[0].partition(".")[0])

    parts, ranks, alphas, moved = defaultdict(list), {}, {}, set(updated(values))
    for path, (prefix, tensor) in sorted(places.items(), key=lambda item: item[1][1].part.part):
        if tensor.stacked and path.removesuffix("kernel") in moved:
            raise UserError(
                "PEFT's format has no updates of single experts. Leave out --adapter to merge them, or train with"
                " adapt.lora.targets=attention."
            )
        if path.endswith("/kernel"):
            parts[prefix + tensor.names[0].removesuffix(".weight")].append(path.removesuffix("kernel"))
    for name, modules in parts.items():
        if moved.intersection(modules):
            if name.endswith(hf_model.peft_refuses):
                raise UserError(
                    f"PEFT takes no update of {name}. Leave out --adapter to merge it, or train with"
                    f" adapt.lora.targets that leave out {modules[0].split('/')[-2]}."
                )
            layout = places[f"{modules[0]}kernel"][1].part
            joined = _side_by_side([Projection.of(values, module) for module in modules], layout)
            arrays = {hf_leaf: getattr(joined, leaf) for leaf, hf_leaf in _ENDINGS.items()}
            tensors |= {f"{name}.{ending}": x.T for ending, x in arrays.items() if x is not None}
            ranks[name] = len(joined.lora_b)
            alphas[name] = float(joined.lora_scale) * ranks[name]

    usual = min(ranks, key=ranks.__getitem__)
    name, _, revision = (base, "", "") if base.startswith("/") else base.partition("@")
    task = next(task for task, head in HEADS.items() if head == model.head)
    if model.head == "vocabulary":
        task = "SEQ_2_SEQ_LM" if model.family.has_source else task if model.family.causal else ""
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": None if model.family.modality else task or None,  # PEFT's tasks all pass on input_ids.
        "base_model_name_or_path": name,
        "revision": revision or None,
    }
    settings |= {"r": ranks[usual], "rank_pattern": {key: x for key, x in ranks.items() if x != ranks[usual]}}
    settings |= {
        "lora_alpha": alphas[usual],
        "alpha_pattern": {key: x for key, x in alphas.items() if x != alphas[usual]},
    }
    settings |= {"target_modules": sorted(ranks), "modules_to_save": sorted(saved) or None}
    settings |= {"use_dora": any("magnitude" in key for key in tensors), "fan_in_fan_out": hf_model.inputs_first}
    with new_folder(out, SETTINGS) as (folder, written):
        contiguous = {PREFIX + key: np.array(x, np.float32, order="C") for key, x in tensors.items()}
        save_file(contiguous, folder / WEIGHTS, {"format": "pt", NOTES: json.dumps(notes)})
        storage.write_json(folder / SETTINGS, settings)
        if copy_of_base != base:
            bases.record(folder, "base", base, [copy_of_base])
        if chat_template:
            (folder / "chat_template.jinja").write_bytes(chat_template.encode())
    return {"folder": str(out), "model_type": hf_model.option_name, "class": "PeftModel", "files": written}


def _side_by_side(parts: Sequence[Projection], layout: Fused) -> Projection:
    """One update for the matrix that holds all these projections, with the sum of their ranks."""
    from scipy.linalg import block_diag

    moved = [part for part in parts if part.lora_a is not None]
    scale, lengths = moved[0].lora_scale, None
    blocks = [
        np.zeros((0, *jax.eval_shape(part.norms).shape))
        if part.lora_a is None
        else part.lora_b * (part.lora_scale / scale)
        for part in parts
    ]
    if moved[0].lora_magnitude is not None:
        each = [part.norms() if part.lora_a is None else part.lora_magnitude for part in parts]
        lengths = layout.in_stored_order(np.concatenate(each))
    a, b = np.hstack([part.lora_a for part in moved]), layout.in_stored_order(block_diag(*blocks))
    return Projection(moved[0].kernel, a, b, scale, lengths)
